"""Run passes, point by point, and keep the record of what each did and declined to do."""

import re
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path

from torch.fx import GraphModule, Node

from qpipe.facts import Decline, Repair
from qpipe.fixes import Context, Declined, Repaired
from qpipe.worker.ir import origins, rewrite
from qpipe.worker.passes.changes import Snapshot
from qpipe.worker.passes.loading import Pass
from qpipe.worker.process import usercode

_ONLY_ANNOTATED = ("calibrated", "partitioned")
"""The points at which the nodes have to stay as they are."""


class PassManager:
    """With `dumps`, it writes the graph into that folder as it reaches each point, and after each pass."""

    def __init__(self, passes: Iterable[Pass], context: Context, dumps: Path | None = None) -> None:
        self.passes = [x for x in passes if not x.fix.targets or context.traits.intersection(x.fix.targets)]
        self.context, self.dumps = context, dumps
        self.repairs: list[Repair] = []
        self.declines: list[Decline] = []
        self.idle: list[str] = []
        """The passes that have neither changed nor declined anything."""

    def run(self, point: str, module: GraphModule) -> bool:
        """Whether the graph may have changed."""
        return bool(list(self.each(point, module)))

    def each(self, point: str, module: GraphModule) -> Iterator[Pass]:
        """Run a point's passes, and yield after each one that may have changed what the graph computes."""
        self._dump(point, module)
        snapshot = None
        for step in self.passes:
            if step.fix.point != point:
                continue
            if not snapshot or step.source:
                snapshot = Snapshot(module, self.context.weights, thorough=step.source is not None)
            repairs = self._apply(step, module, snapshot)
            if repairs or step.source:  # or else the graph has just been seen to be the same
                snapshot = None
            self.repairs += repairs
            if not (repairs or any(decline.fix == step.name for decline in self.declines)):
                self.idle.append(step.name)
            # A pass from elsewhere may change what no snapshot holds, such as a module's plain attribute.
            acted = bool(repairs or step.source) and point not in _ONLY_ANNOTATED
            if acted:
                _tidy(module, point)
            self._dump(f"{point}-{step.name}", module)
            if acted:
                yield step

    def _apply(self, step: Pass, module: GraphModule, before: Snapshot) -> list[Repair]:
        repairs = []
        with usercode.running(step.source) if step.source else nullcontext():
            # Each result is recorded at once, since a pass may erase a node as soon as it has yielded it.
            for result in step.fix.apply(module, self.context) or ():
                if isinstance(result, Declined):
                    self._decline(step, result)
                else:
                    repairs.append(_repair(step, result))
        return repairs or [_repair(step, node) for node in before.changed()]

    def _decline(self, step: Pass, declined: Declined) -> None:
        node = declined.node
        decline = Decline(fix=step.name, op=origins.op_name(node), origin=origins.nearest(node), why=declined.why)
        if decline not in self.declines:
            self.declines.append(decline)

    def _dump(self, title: str, module: GraphModule) -> None:
        if self.dumps:
            self.dumps.mkdir(exist_ok=True)
            number, name = len(list(self.dumps.iterdir())), re.sub(r"[^\w.-]+", "_", title)[:100]
            (self.dumps / f"{number:04d}-{name}").write_text(module.print_readable(print_output=False), "utf-8")


def _repair(step: Pass, result: Node | Repaired) -> Repair:
    node, note = (result.node, result.note) if isinstance(result, Repaired) else (result, None)
    origin = origins.nearest(node)
    return Repair(fix=step.name, node=origin.node if origin else node.name, origin=origin, note=note)


def _tidy(module: GraphModule, point: str) -> None:
    module.graph.eliminate_dead_code()
    module.graph.lint()
    if point != "tosa":  # Arm's next pass traces the graph again
        rewrite.fill_values(module)
    module.recompile()

"""Runs passes point by point, and records what each changed and what it declined to change."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path

from torch.fx import GraphModule

from qpipe.facts import Decline, Repair
from qpipe.fixes import Context, Declined, Repaired
from qpipe.fixes.declarations import suits
from qpipe.worker.ir import origins
from qpipe.worker.passes.graph import FxGraph, PassGraph
from qpipe.worker.passes.loading import LoadedPass
from qpipe.worker.process import usercode

VERIFY = "QPIPE_VERIFY_PASSES"
"""With this variable set, as it is in tests, the graph's invariants are checked after each pass that changes it."""


class PassManager:
    """With `dumps`, it writes the graph into that folder as it reaches each point, and after each pass."""

    def __init__(self, passes: Iterable[LoadedPass], context: Context, dumps: Path | None = None) -> None:
        self.passes = [x for x in passes if suits(x.fix, context.traits, context.target)]
        self.context, self.dumps = context, dumps
        self.repairs: list[Repair] = []
        self.declines: list[Decline] = []

    def run(self, point: str, graph: GraphModule | PassGraph) -> bool:
        """Runs a point's passes, and tells whether the graph may have changed."""
        return bool(list(self.each(point, graph)))

    def each(self, point: str, graph: GraphModule | PassGraph) -> Iterator[LoadedPass]:
        """Runs a point's passes, and yields each one that may have changed the graph."""
        if isinstance(graph, GraphModule):
            graph = FxGraph(graph, point, self.context.weights)
        self._dump(point, graph)
        for loaded in (x for x in self.passes if x.fix.point == point):
            graph.begin(is_foreign=bool(loaded.source))
            self.repairs += (repairs := self._apply(loaded, graph))
            # A foreign pass may change what no snapshot holds, such as a module's plain attribute.
            if has_acted := bool(repairs or loaded.source):
                graph.tidy()
                if os.environ.get(VERIFY):
                    graph.verify()
            self._dump(f"{point}-{loaded.name}", graph)
            if has_acted:
                yield loaded

    def _apply(self, loaded: LoadedPass, graph: PassGraph) -> list[Repair]:
        def repair(place: object, note: str | None = None) -> Repair:
            name, origin = graph.locate(place)
            return Repair(fix=loaded.name, node=origin.node if origin else name, origin=origin, note=note)

        repairs = []
        with usercode.running(loaded.source) if loaded.source else nullcontext():
            # Each result is recorded at once, since a pass may erase a node as soon as it has yielded it.
            for result in loaded.fix.apply(graph.subject, self.context) or ():
                if isinstance(result, Declined):
                    op, origin = origins.op_name(result.node), origins.nearest(result.node)
                    if (decline := Decline(fix=loaded.name, op=op, origin=origin, why=result.why)) not in self.declines:
                        self.declines.append(decline)
                else:
                    repairs.append(repair(result.node, result.note) if isinstance(result, Repaired) else repair(result))
        return repairs or list(map(repair, graph.changed()))

    def _dump(self, title: str, graph: PassGraph) -> None:
        if self.dumps:
            self.dumps.mkdir(exist_ok=True)
            number, name = len(list(self.dumps.iterdir())), re.sub(r"[^\w.-]+", "_", title)[:100]
            (self.dumps / f"{number:04d}-{name}").write_text(str(graph), "utf-8")

"""Measures each layer's share of the quantization error."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from qpipe.facts import Origin
from qpipe.worker.analysis import scoring
from qpipe.worker.ir import eager, graphs, origins, patterns, qdq, sizes


def call_ids(module: GraphModule) -> dict[Node, str]:
    """Maps each node to its call in the exported graph. Inputs go by position, since passes rename them."""
    inputs = {node: f"input {index}" for index, node in enumerate(graphs.inputs(module))}
    work = (node for node in graphs.calls(module) if not qdq.is_conversion(node))
    return inputs | {node: origin.node for node in work if (origin := origins.of(node))}


def results_by_call(quantized: GraphModule) -> dict[str, Node]:
    """Maps each call whose result is quantized to its Q. A decomposed call has several, and the last counts."""
    ids = call_ids(quantized)
    return {ids[graphs.source(x)]: x for x in eager.activation_quantizers(quantized) if graphs.source(x) in ids}


class _Recorder(Interpreter):
    """Runs the float graph, keeping every result, and perhaps putting another tensor in the place of one."""

    def __init__(self, module: GraphModule, replace: tuple[Node, Tensor] | None = None) -> None:
        super().__init__(module)
        self.replace, self.results = replace, dict[Node, Tensor]()

    def run_node(self, n: Node) -> Any:
        result = super().run_node(n)
        if self.replace:
            return self.replace[1].clone() if n is self.replace[0] else result
        if isinstance(result, Tensor):
            self.results[n] = result.clone()
        return result


class _Teacher(Interpreter):
    """Runs the quantized graph, noting what each layer gives. With `floats`, each layer gets exact inputs."""

    def __init__(self, module: GraphModule, watched: dict[Node, str], floats: dict[str, Tensor] | None) -> None:
        super().__init__(module)
        self.watched, self.floats = watched, floats
        self.before_rounding: dict[str, Tensor] = {}
        self.results: dict[str, Tensor] = {}

    def run_node(self, n: Node) -> Any:
        if self.floats and qdq.is_dequantize(n) and graphs.source(n) in self.watched:
            return self.floats[self.watched[graphs.source(n)]].clone()
        result = super().run_node(n)
        if n in self.watched:
            self.before_rounding[self.watched[n]] = self.env[graphs.source(n)].clone()
            self.results[self.watched[n]] = qdq.encoding(n).decode(result)
        return result


@dataclass
class LayerErrors:
    accumulated: scoring.Sqnr = field(default_factory=scoring.Sqnr)
    alone: list[scoring.Sqnr] = field(default_factory=list)

    @property
    def alone_db(self) -> float:
        return min(meter.db for meter in self.alone)


class Attribution:
    def __init__(self, exported: GraphModule, quantized: GraphModule) -> None:
        self.exported, self.quantized = exported, quantized
        ids = call_ids(exported)
        self.nodes = {name: node for node, name in ids.items()}
        self.watched: dict[Node, str] = {}
        surviving = set(call_ids(quantized).values())
        for name, node in results_by_call(quantized).items():
            if name not in self.nodes:
                continue
            # A layer that has taken in its batch norm gives the norm's result.
            norms = [user for user in self.nodes[name].users if graphs.is_call(user, "batch_norm")]
            result = next((ids[norm] for norm in norms if ids[norm] not in surviving), name)
            exact = graphs.value(self.nodes[result])
            if isinstance(exact, Tensor) and sizes.greatest(exact) == sizes.greatest(graphs.value(node)):
                self.watched[node] = result
        everything = -graphs.INFINITY, graphs.INFINITY
        self._bounds = {x: patterns.bounds_that_matter(self.nodes[x]) or everything for x in self.watched.values()}

    def origin(self, name: str) -> Origin:
        node = self.nodes[name]
        return (node.op != "placeholder" and origins.of(node)) or Origin(node=name, op="input")

    @staticmethod
    def _run(interpreter: Interpreter, sample: eager.Sample) -> eager.Sample:
        (outputs,) = eager.run(interpreter.module, [sample], interpreter.run)
        return outputs

    def measure(self, samples: list[eager.Sample], only_weights_of: list[str] | None = None) -> dict[str, LayerErrors]:
        """Measures each layer's own error at the model's outputs, since what it loses may matter only further on."""
        errors = {name: LayerErrors() for name in only_weights_of or self.watched.values()}
        for sample in samples:
            exact = self._run(recorder := _Recorder(self.exported), sample)
            floats = {name: recorder.results[self.nodes[name]] for name in self.watched.values()}
            self._run(free := _Teacher(self.quantized, self.watched, None), sample)
            self._run(taught := _Teacher(self.quantized, self.watched, floats), sample)
            for name, meters in errors.items():
                bounds = self._bounds[name]  # a range may leave out what a later clamp drops
                meters.accumulated.add(floats[name].clamp(*bounds), free.results[name].clamp(*bounds))
                local = (taught.before_rounding if only_weights_of else taught.results)[name]
                outputs = exact
                if not torch.equal(local, floats[name]):
                    outputs = self._run(_Recorder(self.exported, (self.nodes[name], local)), sample)
                meters.alone = meters.alone or [scoring.Sqnr() for _ in exact]
                for meter, *pair in zip(meters.alone, exact, outputs, strict=True):
                    meter.add(*pair)
        return errors

"""Makes any backend's quantizer use the spec's observer, and quantize the inputs and outputs that it asks for."""

import dataclasses
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import HistogramObserver, MinMaxObserver
from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation, QuantizationSpec, Quantizer

from qpipe.facts.interface import Ports
from qpipe.spec.quantizer_section import QuantizerSpec
from qpipe.worker.ir import eager, floats, graphs, handovers, iterations, origins, rewrite, state
from qpipe.worker.quantize import tables

_ANNOTATION = "quantization_annotation"
_TAIL = 1e-4


class PercentileObserver(HistogramObserver):  # type: ignore[misc]
    """Drops a fixed share of the values at each end."""

    def _non_linear_param_search(self) -> tuple[Tensor, Tensor]:  # private: where the histogram becomes a range
        share = self.histogram.double().cumsum(0) / self.histogram.sum()
        edges = torch.linspace(float(self.min_val), float(self.max_val), self.bins + 1)
        return edges[int((share <= _TAIL).sum())], edges[min(self.bins, int((share < 1 - _TAIL).sum()) + 1)]


_OBSERVERS = {"minmax": MinMaxObserver, "percentile": PercentileObserver}


def with_observers(
    module: GraphModule, quantizer: Any, settings: QuantizerSpec, ports: Ports | None = None
) -> GraphModule:
    """Places the observers. `ports` are given only if they are not all of the type that `settings` has."""
    hidden = tables.hide(module)
    prepared: GraphModule = prepare_pt2e(module, Adapted(quantizer, settings, ports))
    rewrite.fill_values(prepared)
    if hidden:
        tables.reveal(prepared, hidden)
    return prepared


class Adapted(Quantizer):  # type: ignore[misc]
    def __init__(self, inner: Any, settings: QuantizerSpec, ports: Ports | None) -> None:
        super().__init__()
        self.inner, self.settings, self.ports = inner, settings, ports
        self._specs: dict[int, Any] = {}

    def transform_for_annotation(self, model: GraphModule) -> Any:
        lineage, restore, mark = origins.lineage(model), eager.remembered(model), floats.remembered(model)
        origins.restore(model := self.inner.transform_for_annotation(model), lineage)
        mark(model)
        restore()  # tracing really carries out a write that depends on no input
        if handovers.calls(model):  # an iteration cannot do without what `state-read` repairs
            for write in filter(graphs.mutates, graphs.calls(model)):
                state.rejoin(model, write)
            model.graph.eliminate_dead_code()
        return model

    def validate(self, model: GraphModule) -> None:
        self.inner.validate(model)

    def annotate(self, model: GraphModule) -> GraphModule:
        self.inner.annotate(model)
        edges = [*graphs.inputs(model), *graphs.outputs(model)]
        if self.ports:
            ports = zip(edges, (*self.ports.inputs, *self.ports.outputs), strict=True)
            _annotate_io(model, [node for node, port in ports if port.dtype in ("int8", "uint8")])
        elif self.settings.io == "int8":
            _annotate_io(model, edges)
        for node in iterations.own_tensors(model):
            node.meta.pop(_ANNOTATION, None)
        if self.settings.observer in _OBSERVERS:
            for annotation in _annotations(model):
                annotation.output_qspec = self._observed(annotation.output_qspec)
                annotation.input_qspec_map = {x: self._observed(spec) for x, spec in annotation.input_qspec_map.items()}
        return model

    def _observed(self, spec: Any) -> Any:
        """Equal specs have to stay equal, or neighbours would stop sharing their observers."""
        if not isinstance(spec, QuantizationSpec):
            return spec
        if id(spec) not in self._specs and isinstance(old := spec.observer_or_fake_quant_ctr(), HistogramObserver):
            observer = _OBSERVERS[self.settings.observer].with_args(eps=float(old.eps))
            self._specs[id(spec)] = spec, dataclasses.replace(spec, observer_or_fake_quant_ctr=observer)
        return self._specs.get(id(spec), (spec, spec))[1]


def is_annotated(node: Node) -> bool:
    return bool(_ANNOTATION in node.meta and node.meta[_ANNOTATION]._annotated)


def _annotations(model: GraphModule) -> list[Any]:
    return [node.meta[_ANNOTATION] for node in model.graph.nodes if _ANNOTATION in node.meta]


def _annotate_io(model: GraphModule, edges: list[Node]) -> None:
    """Some quantizers leave an input or output in float when the operator beside it is."""
    specs = (annotation.output_qspec for annotation in _annotations(model))
    default = QuantizationSpec(torch.int8, HistogramObserver, -128, 127, torch.per_tensor_affine)
    spec = next((spec for spec in specs if isinstance(spec, QuantizationSpec) and spec.dtype == torch.int8), default)
    for node in filter(graphs.is_float, edges):
        annotation = node.meta.setdefault(_ANNOTATION, QuantizationAnnotation(_annotated=True))
        annotation.output_qspec = annotation.output_qspec or spec

"""Float outputs whose one scale is spent on an offset, or on their largest columns."""

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Fix, Repaired
from qpipe.worker.analysis import batches
from qpipe.worker.analysis.errors import Errors
from qpipe.worker.analysis.sources import Sources
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.ir import eager, floats, graphs, patterns, pointwise, products
from qpipe.worker.ir.rewrite import Builder, Constants
from qpipe.worker.quantize import observers

aten = torch.ops.aten

_HIDDEN_DB = 10
"""How far the output's plain SQNR lies above its worst figure, where an offset or a large column is to blame."""
_WORTHWHILE_DB = 10
_FINER = 4
"""How many times finer some channel's steps have to get, for a layer to be standardized."""
_STEEPEST = 16
"""How much more than the usual channel's weights one that hardly varies may have its own enlarged."""
_STEPS = {"a8w8": 255, "a8w4": 255, "a16w8": 65534}


class OutputScales(Fix):
    """Takes the offset out of a float output, and gives columns of unlike size their own scales.

    A tensor has one scale, and its range holds zero. A pressure around 101,325 then moves in steps of 400, and a
    confidence beside pixel coordinates rounds to nothing. So the last layer is made to give each channel with a mean
    of 0 and a deviation of 1, and the CPU multiplies and adds in float to undo that. Whatever the model does element by
    element after that layer, and any concatenation, runs in float too. It costs a few operations for each element of
    the output, and acts only where it gains 10 dB on the calibration samples.

    An integer output has one scale by its nature, so `quantization-error` refuses it.
    """

    name = "output-scales"
    point = "float"
    satisfies = "quantization-error"

    below_db: float = 25
    """It acts if rounding would leave an output or a column with less than this SQNR, about its mean."""

    def apply(self, module: GraphModule, context: Context) -> Iterator[Repaired]:
        sources, ends = Sources.of_outputs(module), _ends(module, context)
        ends = [x for x in ends if any(sources[at].parts or not sources[at].are_probabilities for at in x.outputs)]
        first = [node for end in ends for node in (*end.layers.values(), *end.tail)]
        if not first:
            return
        rest, inputs = eager.from_here_on(module, first, context.samples())
        with batches.spooled(inputs) as samples:
            trials = [(end, _Trial(rest, samples, end, sources, context)) for end in ends]
            repairs = [(end, trial.standardized) for end, trial in trials if self._gains(trial)]
        for end, standardized in repairs:
            note = "it ends in float on the CPU, so that its columns have their own scales and offsets"
            yield Repaired(graphs.outputs(module)[end.outputs[0]], note)
            floats.keep(end.tail)
            for result, (mean, deviation) in standardized.items():
                _standardize(module, result, mean, deviation)

    def _gains(self, trial: "_Trial") -> bool:
        poor = {
            at: worst
            for at, errors in trial.as_it_is().items()
            if (worst := self._worst_db(errors)) < min(self.below_db, errors.sqnr_db - _HIDDEN_DB)
        }
        repaired = trial.repaired() if poor else {}
        return any(self._worst_db(repaired[at]) >= worst + _WORTHWHILE_DB for at, worst in poor.items())

    def _worst_db(self, errors: Errors) -> float:
        """A column among class scores counts only once it has become a constant."""
        parts = [part.sqnr_db for part in (*errors.parts(), errors.worst_column()) if part]
        score = errors.worst_column(of_scores=True)
        return min([errors.variation_db, *parts, *([score.sqnr_db + self.below_db] if score else [])])


@dataclass
class _End:
    """The last calls towards some outputs, which share none with the other outputs'."""

    module: GraphModule
    outputs: list[int]
    tail: list[Node]
    """Those that work element by element, or only move data."""
    sources: list[Node]
    """The computed tensors that the tail or the outputs take."""
    layers: dict[Node, Node]
    """The sources that can be standardized, each with its convolution or linear layer."""


def _ends(module: GraphModule, context: Context) -> list[_End]:
    fixed, results, float_results = (
        graphs.constants(module),
        graphs.outputs(module),
        observers.float_ports(module).outputs,
    )
    tail: set[Node] = set()

    def is_last(node: Node) -> bool:
        """Whether only the tail and float outputs read it."""
        readers = (x for x in node.users if not graphs.is_call(x, "assert_tensor_metadata"))
        return all(x in tail or (x.op == "output" and node in float_results) for x in readers)

    for node in reversed(graphs.calls(module)):
        if node.users and node not in fixed and is_last(node) and _is_elementwise(node):
            tail.add(node)

    def neighbours(node: Node) -> list[Node]:
        inputs = [x for x in node.all_input_nodes if x not in fixed] if node in tail else []
        return [*inputs, *(x for x in node.users if x in tail)]

    ends: list[_End] = []
    for result in float_results:
        if not any(results.index(result) in end.outputs for end in ends):
            nodes = sorted(graphs.reachable(result, neighbours))
            sources = [x for x in nodes if x not in tail and isinstance(graphs.value(x), Tensor) and graphs.is_float(x)]
            layers = {x: layer for x in sources if is_last(x) and (layer := _layer(x, fixed, context))}
            outputs = [at for at, x in enumerate(results) if x in nodes and x in float_results]
            ends.append(_End(module, outputs, [x for x in nodes if x in tail], sources, layers))
    return [end for end in ends if end.tail or end.layers]


def _is_elementwise(node: Node) -> bool:
    if not graphs.is_float(node) or not all(map(graphs.is_float, node.all_input_nodes)):
        return False
    if graphs.mutates(node) and graphs.storage(node).op != "call_function":
        return False
    if graphs.is_call(node, "getitem"):
        return graphs.moves_data(graphs.source(node))
    return graphs.moves_data(node) or pointwise.is_pointwise(node, ())


def _layer(result: Node, fixed: Container[Node], context: Context) -> Node | None:
    """The one that gives a tensor, by itself or through a batch norm that will be folded into it."""
    is_normed = result.target is aten.batch_norm.default and len(graphs.source(result).users) == 1
    layer = graphs.source(result) if is_normed else result
    if not graphs.is_call(layer, *products.NAMES) or not _steps(layer, context):
        return None
    return layer if all(x in fixed for node in {layer, result} for x in node.all_input_nodes[1:]) else None


def _steps(node: Node, context: Context) -> int | None:
    """How many the range of a call's result is divided into. None if it is not rounded."""
    choice = context.choice(node)
    return _STEPS.get(choice.scheme) if choice else None


def _channel_axis(result: Node) -> int:
    """Counted from the last, since a convolution may have no batch axis."""
    layer = graphs.source(result) if patterns.is_norm(result) else result
    return -1 if graphs.is_call(layer, "linear") else 1 - len(graphs.shape(graphs.arguments(layer)["weight"]))


class _Range:
    """What passes one place on all samples, by channel if there is an axis."""

    def __init__(self, axis: int | None) -> None:
        self._axis, self._count = axis, 0
        self.low, self.high = torch.tensor(math.inf), torch.tensor(-math.inf)
        self._sums = torch.zeros(())

    def add(self, x: Tensor) -> Tensor:
        if not x.numel():
            return x
        rows = x.reshape(-1, 1) if self._axis is None else x.movedim(self._axis, -1).reshape(-1, x.shape[self._axis])
        self.low, self.high = self.low.minimum(rows.amin(0)), self.high.maximum(rows.amax(0))
        if self._axis is not None:
            self._sums = self._sums + torch.stack([rows.double(), rows.double().square()]).sum(1)
            self._count += len(rows)
        return x

    def moments(self) -> tuple[Tensor, Tensor]:
        mean, power = self._sums / self._count
        return mean.float(), (power - mean.square()).clamp(min=0).sqrt().float()

    def step(self, steps: int, mean: Tensor | float = 0, deviation: Tensor | float = 1) -> float:
        """Of one scale for all channels, once they are standardized so. A 16-bit range is symmetric."""
        below, above = (
            max(float(((x - mean) * sign / deviation).max()), 0) for x, sign in ((self.low, -1), (self.high, 1))
        )
        return max((below + above if steps == _STEPS["a8w8"] else 2 * max(below, above)) / steps, 1e-30)


class _Trial:
    """Rounds the last tensors of the float graph, as they would be rounded with and without the repair."""

    def __init__(self, rest: GraphModule, samples: Series, end: _End, sources: list[Sources], context: Context) -> None:
        self._rest, self._samples, self._end, self._sources = rest, samples, end, sources
        inputs = {graphs.source(layer): layer for layer in end.layers.values()}
        rounded = {node: _steps(inputs.get(node, node), context) for node in (*inputs, *end.sources, *end.tail)}
        self._steps = {x: steps for x, steps in rounded.items() if steps and isinstance(graphs.value(x), Tensor)}
        self._ranges = {x: _Range(_channel_axis(x) if x in end.layers else None) for x in self._steps}
        for _ in eager.run(eager.with_results_tapped(rest, {x: own.add for x, own in self._ranges.items()}), samples):
            pass
        constants = Constants(end.module)
        found = {x: self._standardized(x, constants) for x in end.layers if x in self._steps}
        self.standardized = {x: moments for x, moments in found.items() if moments}
        """The mean and the deviation of each channel, for the layers that gain by it."""

    def _standardized(self, result: Node, constants: Constants) -> tuple[Tensor, Tensor] | None:
        own, steps = self._ranges[result], self._steps[result]
        mean, deviation = own.moments()
        sizes = _weight_sizes(result, constants)
        usual = (deviation / sizes)[sizes > 0].nanmedian().nan_to_num()
        deviation = deviation.maximum(sizes * usual / _STEEPEST)
        if not (deviation.isfinite().all() and deviation.any()):
            return None
        deviation = deviation.where(deviation > 0, deviation[deviation > 0].min())
        is_finer = own.step(steps) > _FINER * own.step(steps, mean, deviation) * deviation.min()
        return (mean, deviation) if is_finer else None

    def as_it_is(self) -> dict[int, Errors]:
        return self._errors(
            {node: eager.rounding(self._ranges[node].step(steps)) for node, steps in self._steps.items()}
        )

    def repaired(self) -> dict[int, Errors]:
        taps = {
            x: eager.rounding(self._ranges[x].step(steps))
            for x, steps in self._steps.items()
            if x not in self._end.tail
        }
        for result, (mean, deviation) in self.standardized.items():
            step = self._ranges[result].step(self._steps[result], mean, deviation) * deviation
            taps[result] = eager.rounding(_by_channel(step, result), _by_channel(mean, result))
        return self._errors(taps)

    def _errors(self, taps: dict[Node, eager.Tap]) -> dict[int, Errors]:
        runs = (eager.run(x, self._samples) for x in (self._rest, eager.with_results_tapped(self._rest, taps)))
        with batches.spooled(next(runs)) as expected, batches.spooled(next(runs)) as actual:
            return {at: Errors.between(expected, actual, at, self._sources[at]) for at in self._end.outputs}


def _by_channel(values: Tensor, result: Node) -> Tensor:
    return values.reshape(-1, *[1] * (-_channel_axis(result) - 1))


def _weight_sizes(result: Node, constants: Constants) -> Tensor:
    """The norm of each channel's weights."""
    layer = graphs.source(result) if patterns.is_norm(result) else result
    sizes: Tensor = products.as_matrices(layer, constants[graphs.arguments(layer)["weight"]]).flatten(0, 1).norm(dim=1)
    frozen = patterns.frozen_norm(result, constants) if layer is not result else None
    return sizes * frozen[0].abs() if frozen else sizes


def _standardize(module: GraphModule, result: Node, mean: Tensor, deviation: Tensor) -> None:
    """Have a layer or its batch norm give `(x - mean) / deviation`, and float operators make `x` of that."""
    constants, given, build = Constants(module), graphs.arguments(result), Builder(result)
    bias = constants[given["bias"]] if given["bias"] else torch.zeros_like(mean)
    weight = constants[given["weight"]] if given["weight"] else torch.ones_like(mean)
    if patterns.is_norm(result):
        weight = weight / deviation
    else:
        matrices = products.as_matrices(result, weight)
        weight = products.as_weight(result, matrices / deviation.view(len(matrices), -1, 1), weight)
    changes = {"weight": build.parameter(weight), "bias": build.parameter((bias - mean) / deviation)}
    scaled = build(result.target, *(given | changes).values())
    product = build(aten.mul.Tensor, scaled, build.constant(_by_channel(deviation, result)))
    total = build(aten.add.Tensor, product, build.constant(_by_channel(mean, result)))
    floats.keep([product, total])
    build.replace(total)

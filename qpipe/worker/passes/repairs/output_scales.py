import functools
import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Fix, Repaired
from qpipe.worker.analysis import batches
from qpipe.worker.analysis.errors import Errors
from qpipe.worker.analysis.output_sources import Sources
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.ir import eager, floats, graphs, patterns, products
from qpipe.worker.ir.rewrite import Builder, Constants
from qpipe.worker.passes.repairs import _tails
from qpipe.worker.passes.repairs._tails import OutputTail

aten = torch.ops.aten

_HIDDEN_DB = 10
"""Where an offset or a large column is to blame, an output's plain SQNR lies so far above its worst figure."""
_WORTHWHILE_DB = 10
_FINER = 4
"""A layer is standardized only if some channel's quantization step gets so many times finer."""
_STEEPEST = 16
"""The weights of a channel that hardly varies may grow so many times more than those of the usual channel."""
_Moments = tuple[Tensor, Tensor]
"""These are each channel's mean and standard deviation."""
_STEPS = {"a8w8": 255, "a8w4": 255, "a16w8": 65534}
"""Each scheme divides a range into so many steps. The others leave activations in float."""


class OutputScales(Fix):
    """Takes the offset out of a float output, and gives columns of unlike size their own scales.

    A tensor has one scale, and its range holds zero. A pressure around 101,325 then moves in steps of 400, and a
    confidence beside pixel coordinates rounds to nothing. So the last layer is made to give each channel with a mean
    of 0 and a deviation of 1, and the CPU multiplies and adds in float to undo that. Whatever the model does element by
    element after that layer, and any concatenation, runs in float too. It costs a few operations for each element of
    the output, and acts only where it gains 10 dB on the calibration samples. If that is not enough, a pool, a resize
    or a softmax after the last layer runs in float as well. A last layer that other layers read is computed twice.

    An integer output has one scale by its nature, so `quantization-error` refuses it.
    """

    name = "output-scales"
    satisfies = "quantization-error"
    after = ("batch-norm", "tensor-select")  # the last layers have to be those that will be quantized

    below_db: float = 25
    """It acts if rounding would leave an output or a column with less than this SQNR, about its mean."""

    def apply(self, module: GraphModule, context: Context) -> Iterator[Repaired]:
        for wide in (False, True):  # a pool in float costs more, so it comes second
            yield from self._repair(module, context, _tails.find(module, wide=wide))

    def _repair(self, module: GraphModule, context: Context, found: list[OutputTail]) -> Iterator[Repaired]:
        sources = Sources.of_outputs(module) if found else []
        may_vary = {at for at, own in enumerate(sources) if own.parts or not own.are_probabilities}
        if not (tails := [tail for tail in found if may_vary.intersection(tail.outputs)]):
            return
        first = [node for tail in tails for node in (*tail.layers.values(), *tail.calls)]
        rest, inputs = eager.from_here_on(module, first, context.samples())
        constants = Constants(module)
        with batches.spooled(inputs) as samples:
            trial = _Trial(rest, samples, tails, sources, context, constants)
            gaining = self._gaining(trial, tails)
        for tail in (tail for tail in tails if gaining.intersection(tail.outputs)):
            note = "it ends in float on the CPU, so that its columns have their own scales and offsets"
            yield Repaired(graphs.outputs(module)[tail.outputs[0]], note)
            floats.keep(tail.calls)
            for result in (x for x in tail.layers if x in trial.standardized):
                _standardize(result, *trial.standardized[result], tail, constants)

    def _gaining(self, trial: "_Trial", tails: list[OutputTail]) -> set[int]:
        """Finds the outputs that need the repair, and that it helps."""
        repaired, given = functools.cache(trial.repaired), trial.as_it_is()
        # The large columns may have been split off as another output.
        plain = {at: max(given[x].sqnr_db for x in tail.outputs) for tail in tails for at in tail.outputs}

        def gains(at: int, errors: Errors) -> bool:
            if errors.lost_to_the_scale(lambda: repaired()[at]):
                return True
            worst = _worst_db(errors)
            is_poor = worst < min(self.below_db, plain[at] - _HIDDEN_DB)
            # What stays mostly noise is no better for having less of it.
            return is_poor and _worst_db(repaired()[at]) >= max(worst, 0) + _WORTHWHILE_DB

        return {at for at, errors in given.items() if gains(at, errors)}


def _worst_db(errors: Errors) -> float:
    parts = filter(None, (*errors.parts(), errors.worst_column()))
    return min([errors.variation_db, *(part.sqnr_db for part in parts)])


class _Range:
    """Collects the range of one tensor over all samples, by channel if there is an axis."""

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

    def moments(self) -> _Moments:
        mean, power = self._sums / self._count
        return mean.float(), (power - mean.square()).clamp(min=0).sqrt().float()

    def step(self, steps: int, mean: Tensor | float = 0, deviation: Tensor | float = 1) -> float:
        """Gives the step of one scale for all channels, once they are standardized. A 16-bit range is symmetric."""
        below, above = (
            max(float(((x - mean) * sign / deviation).max()), 0) for x, sign in ((self.low, -1), (self.high, 1))
        )
        return max((below + above if steps == _STEPS["a8w8"] else 2 * max(below, above)) / steps, 1e-30)


class _Trial:
    """Rounds the last tensors of the float graph, as they would be rounded with and without the repair."""

    def __init__(
        self,
        rest: GraphModule,
        samples: Series,
        tails: list[OutputTail],
        sources: list[Sources],
        context: Context,
        constants: Constants,
    ) -> None:
        self._rest, self._samples = rest, samples
        self._sources = {at: sources[at] for tail in tails for at in tail.outputs}
        self._calls = {call for tail in tails for call in tail.calls}
        layers = {result: layer for tail in tails for result, layer in tail.layers.items()}
        # The call whose scheme decides each tensor's steps.
        deciding = {x: x for tail in tails for x in (*tail.sources, *tail.calls) if isinstance(graphs.value(x), Tensor)}
        deciding = {graphs.source(layer): layer for layer in layers.values()} | deciding | layers
        schemes = {x: choice.scheme for x, call in deciding.items() if (choice := context.choice(call))}
        self._steps = {x: _STEPS[scheme] for x, scheme in schemes.items() if scheme in _STEPS}
        self._ranges = {x: _Range(_tails.channel_axis(x) if x in layers else None) for x in self._steps}
        for _ in eager.run(eager.with_results_tapped(rest, {x: own.add for x, own in self._ranges.items()}), samples):
            pass
        found = {x: self._standardized(x, constants) for x in layers if x in self._steps}
        self.standardized = {x: moments for x, moments in found.items() if moments}
        """This has the moments of the layers' results that gain by being standardized."""

    def _standardized(self, result: Node, constants: Constants) -> _Moments | None:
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
        return self._errors(self._roundings())

    def repaired(self) -> dict[int, Errors]:
        taps = {node: tap for node, tap in self._roundings().items() if node not in self._calls}
        for result, (mean, deviation) in self.standardized.items():
            step = self._ranges[result].step(self._steps[result], mean, deviation) * deviation
            taps[result] = eager.rounding(_tails.by_channel(step, result), _tails.by_channel(mean, result))
        return self._errors(taps)

    def _roundings(self) -> dict[Node, eager.Tap]:
        return {node: eager.rounding(self._ranges[node].step(steps)) for node, steps in self._steps.items()}

    def _errors(self, taps: dict[Node, eager.Tap]) -> dict[int, Errors]:
        exact, rounded = (
            eager.run(x, self._samples) for x in (self._rest, eager.with_results_tapped(self._rest, taps))
        )
        with batches.spooled(exact) as expected, batches.spooled(rounded) as actual:
            return {at: Errors.between(expected, actual, at, own) for at, own in self._sources.items()}


def _weight_sizes(result: Node, constants: Constants) -> Tensor:
    """Gives the norm of each channel's weights."""
    layer = graphs.source(result) if patterns.is_norm(result) else result
    sizes: Tensor = products.as_matrices(layer, constants[graphs.arguments(layer)["weight"]]).flatten(0, 1).norm(dim=1)
    frozen = patterns.frozen_norm(result, constants) if layer is not result else None
    return sizes * frozen[0].abs() if frozen else sizes


def _standardize(result: Node, mean: Tensor, deviation: Tensor, tail: OutputTail, constants: Constants) -> None:
    """Makes a layer or its batch norm give `(x - mean) / deviation`, and float operators turn that into `x`."""
    given, build = graphs.arguments(result), Builder(result)
    bias = constants[given["bias"]] if given["bias"] else torch.zeros_like(mean)
    weight = constants[given["weight"]] if given["weight"] else torch.ones_like(mean)
    if patterns.is_norm(result):
        weight = weight / deviation
    else:
        matrices = products.as_matrices(result, weight)
        weight = products.as_weight(result, matrices / deviation.view(len(matrices), -1, 1), weight)
    changes = {"weight": build.parameter(weight), "bias": build.parameter((bias - mean) / deviation)}
    scaled = build(result.target, *(given | changes).values())
    product = build(aten.mul.Tensor, scaled, build.constant(_tails.by_channel(deviation, result)))
    total = build(aten.add.Tensor, product, build.constant(_tails.by_channel(mean, result)))
    floats.keep([product, total])
    for user in [
        x for x in result.users if x in tail.calls or x.op == "output"
    ]:  # other layers go on reading it as it was
        user.replace_input_with(result, total)
    graphs.erase_unread([result])

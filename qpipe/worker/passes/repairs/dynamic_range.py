import math
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qpipe.facts.operators import LOGARITHMS, MATRIX_PRODUCTS
from qpipe.fixes import Context, Fix, Repaired
from qpipe.worker.analysis import scoring
from qpipe.worker.ir import eager, floats, graphs, pointwise, spectra
from qpipe.worker.ir.rewrite import Constants

_ARITHMETIC = """
    abs add amax amin atan2 clamp clamp_max clamp_min clip div hypot linalg_vector_norm max maximum mean min minimum mul
    neg norm pow reciprocal rsqrt rsub sqrt square std sub sum to type_as var
""".split()  # noqa: SIM905 (a list would take a line a name)
_OF_LEVELS = ("avg_pool1d", "avg_pool2d", "max_pool1d", "max_pool2d", "exp", "sigmoid", "softmax")
"""These may also come between a layer and a logarithm."""
_MOST_TAPS = 8
"""A filter of one channel up to this length is a pre-emphasis, and no learned layer."""
_STEPS, _WIDE_STEPS = 255, 4096
"""The logarithm of a 16-bit code comes from an interpolated table, which is good for about 12 bits."""
_HARMLESS_DB = 10
"""A layer stays in integers if its own rounding leaves so much more than `below_db`."""


class DynamicRange(Fix):
    """Keeps in float the tensors that span more than an integer type can hold, and quantizes after their logarithm.

    The powers in a spectrum span 100 dB, and 8 bits hold 24 dB of power. So an FFT stays in float on the CPU, with the
    pre-emphasis and the window before it, and the magnitudes, the mel bank, the logarithm, the normalization and the
    DCT after it. Any other logarithm does too if the calibration samples show that the target's widest integers would
    lose it, with as much of what leads to it as has to.
    """

    name = "dynamic-range"
    satisfies = "quantization-error"
    after = ("dft-layer",)

    below_db: float = 20
    """It acts on a logarithm that rounding its argument would leave with less than this SQNR, about its mean."""

    def apply(self, module: GraphModule, context: Context) -> Iterator[Repaired]:
        graph, kept = _Graph(module), set[Node]()
        for node in graphs.calls(module):
            if node in kept or node in graph.constants:
                continue
            if node.target is spectra.rfft:
                stretch = graph.upstream([node], graph.conditions)
            elif graphs.is_call(node, *LOGARITHMS) and not context.stays_float(node):
                stretch = self._lost(node, graph, context)
            else:
                continue
            if stretch:
                kept |= graph.downstream(stretch, node)
                yield Repaired(node, "it stays in float on the CPU, since its values span more than integers can hold")
        for node in sorted(kept, reverse=True):  # moves at the end are cheaper on codes
            if graphs.moves_data(node) and kept.isdisjoint(node.users):
                kept.remove(node)
        floats.keep(x for node in kept for x in graphs.reachable(node, _moves_of_pcm) if x.op == "call_function")

    def _lost(self, logarithm: Node, graph: "_Graph", context: Context) -> set[Node]:
        """Finds what has to be in float for a logarithm. A table computes any function of one tensor in one step."""
        steps = _WIDE_STEPS if "tosa-delegate" in context.target.features else _STEPS
        tables = pointwise.functions(graph.module, lambda x: x <= logarithm, graph.constants)
        argument = next((x.argument for x in tables if x.calls[-1] is logarithm), graphs.source(logarithm))
        if _rounded_db(graph.module, argument, logarithm, steps, context) >= self.below_db:
            return set()

        def is_needed(node: Node) -> bool:
            if graphs.is_call(node, *MATRIX_PRODUCTS, "einsum"):
                return _rounded_db(graph.module, node, logarithm, _STEPS, context) < self.below_db + _HARMLESS_DB
            return graph.conditions(node) or graphs.is_call(node, *_OF_LEVELS)

        return graph.upstream([logarithm], is_needed)


class _Graph:
    def __init__(self, module: GraphModule) -> None:
        self.module, self.constants = module, Constants(module)

    def upstream(self, ends: Iterable[Node], is_needed: Callable[[Node], bool]) -> set[Node]:
        found = set(ends)
        for node in reversed(graphs.calls(self.module)):
            is_read = node not in self.constants and not found.isdisjoint(node.users)
            if is_read and graphs.is_float(node) and not graphs.writes_state(node) and is_needed(node):
                found.add(node)
        return found

    def downstream(self, stretch: set[Node], start: Node) -> set[Node]:
        """Follows what is computed from a node's values, as far as a front end goes."""
        found = {start}
        for node in (x for x in graphs.calls(self.module) if x > start and graphs.is_float(x)):
            operands = [x for x in node.all_input_nodes if x not in self.constants and graphs.is_float(x)]
            is_from_them = operands and all(x in found or x.target is spectra.rfft for x in operands)
            if is_from_them and not graphs.writes_state(node) and self._is_of_a_front_end(node):
                found.add(node)
        return stretch | found

    def conditions(self, node: Node) -> bool:
        """Tells whether a call is arithmetic, a move or a short filter, and so no layer of a network."""
        if graphs.is_call(node, "conv1d"):
            return math.prod(graphs.shape(graphs.arguments(node)["weight"])) <= _MOST_TAPS
        return graphs.moves_data(node) or graphs.is_call(node, *_ARITHMETIC)

    def _is_of_a_front_end(self, node: Node) -> bool:
        if not graphs.is_call(node, *MATRIX_PRODUCTS, "einsum"):
            return self.conditions(node) or graphs.is_call(node, *LOGARITHMS)
        fixed = [self.constants[x].squeeze() for x in node.all_input_nodes if x in self.constants]
        return len(fixed) == 1 and fixed[0].dim() <= 2 and (bool((fixed[0] >= 0).all()) or _is_dct(fixed[0]))


def _moves_of_pcm(node: Node) -> list[Node]:
    """An NPU would take these, as it takes no float ones, and would have to be started for them alone."""
    moves = (x for x in (*node.all_input_nodes, *node.users) if graphs.moves_data(x) or x.op != "call_function")
    return [x for x in moves if getattr(graphs.value(x), "dtype", None) == torch.int16]


def _is_dct(matrix: Tensor) -> bool:
    """Tells whether the rows or the columns are multiples of the first cosines of a DCT-II, perhaps but for the 0th."""

    def fits(rows: Tensor, first: int) -> bool:
        orders, size = torch.arange(first, first + len(rows)), rows.shape[1]
        cosines = torch.cos(torch.outer(orders, torch.arange(size) + 0.5) * torch.pi / size)
        return bool(torch.cosine_similarity(rows, cosines).abs().min() > 0.999)

    return matrix.dim() == 2 and any(fits(rows, first) for rows in (matrix, matrix.T) for first in (0, 1))


def _rounded_db(module: GraphModule, rounded: Node, result: Node, steps: int, context: Context) -> float:
    """Gives a result's SQNR about its mean, when one tensor before it is rounded to so many steps."""
    low = high = 0.0
    for (values,) in eager.run(eager.computing_only(module, [rounded]), context.samples()):
        ends = values.nan_to_num(0, 0, 0).aminmax() if values.numel() else (0, 0)
        low, high = min(low, float(ends[0])), max(high, float(ends[1]))
    if low == high:
        return scoring.EXACT_DB
    exact = eager.computing_only(module, [result])
    coarse = eager.with_results_tapped(exact, {rounded: eager.rounding((high - low) / steps)})
    sums, lowest = torch.zeros(4, dtype=torch.float64), math.inf
    for (wanted,), (got,) in zip(*(eager.run(x, context.samples()) for x in (exact, coarse)), strict=True):
        wanted = wanted.double().nan_to_num(0, 0, 0).flatten()
        lowest = min(lowest, float(wanted.min())) if len(wanted) else lowest
        noise = got.flatten().nan_to_num(lowest).clamp(min=lowest) - wanted  # as the result's own range would
        sums += torch.stack([torch.ones_like(wanted), wanted, wanted.square(), noise.square()]).sum(1)
    count, total, power, noise_power = sums.tolist()
    return scoring.decibels(max(power - total**2 / count, 0), noise_power)

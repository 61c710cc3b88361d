import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from qpipe.facts.lifetimes import aligned
from qpipe.facts.program import element_bytes
from qpipe.fixes import Context
from qpipe.worker.backends.tosa.builder import TosaBuilder
from qpipe.worker.backends.tosa.graph import Block, Operator
from qpipe.worker.backends.tosa.rewriting import TosaModule, TosaPass
from qpipe.worker.passes import tiling
from qpipe.worker.passes.tiling import RowWindow, TiledLayer

Run = dict[str, TiledLayer[str]]

_ELEMENTWISE = ("RESCALE", "CLAMP", "TABLE", "ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM")
_BRICK = 16
"""Inside a partition, Vela stores so many channels at a time."""
_MOST_CUTS = 8
_MOST_BANDS = 8
_MOST_WORK = 1.4
"""In bands, a run may compute so many times the bytes that it computes without them."""


class RowBands(TosaPass):
    """Runs the layers with the largest results over one band of rows after another.

    Vela does that itself only along a plain chain. Bands overlap by the layers' windows, so some rows are computed
    twice, and each band fetches the weights again.
    """

    name = "row-bands"
    targets = ("ethos-u",)
    searched = True
    after = ("exchanged-axes", "operand-order")  # bands multiply the operators that those would change

    def apply(self, module: TosaModule, context: Context) -> Iterator[str]:
        block, operators = module.block, module.block.computations
        live = block.dataflow(operators, block.outputs).live_sets()
        needs = [
            sum(_bytes(block, x) for x in {*before, call.output}) for before, call in zip(live, operators, strict=False)
        ]
        cuts = [at for at, names in enumerate(live) if len(names) == 1 and _is_stored(block, *names)]
        best: tuple[int, int, Run] = max(needs), 1, {}
        for first, last in itertools.combinations(range(len(cuts)), 2):
            start, stop = cuts[first], cuts[last]
            outside = max([0, *needs[:start], *needs[stop:]])
            if last - first > _MOST_CUTS or outside >= max(needs) or not (run := _run(block, operators[start:stop])):
                continue
            for count in range(2, min(_MOST_BANDS, _height(block, list(run)[-1])) + 1):
                if (inside := _peak(block, run, count)) and (max(outside, inside), count) < best[:2]:
                    best = max(outside, inside), count, run
        _, count, run = best
        if run:
            build = TosaBuilder(block, end := list(run)[-1])
            parts = [_band(build, run, band) for band in tiling.bands(_height(block, end), count)]
            module.block = build.replacing(block.producers[end], build.concat(parts, 1))
            yield end


def _variables(block: Block, operator: Operator) -> list[str]:
    return [name for name in dict.fromkeys(operator.inputs) if not block.is_constant(name)]


def _is_stored(block: Block, name: str) -> bool:
    """Vela fuses wider tensors away, and those before an activation."""
    is_activated = [reader.op for reader in block.readers(name)] in (["CLAMP"], ["TABLE"])
    return block.holds_codes(name) and not is_activated


def _height(block: Block, name: str) -> int:
    return block.tensors[name].shape[1]


def _bytes(block: Block, name: str) -> int:
    """A wider tensor stands for the codes that it is made from, or that will be made of it."""
    tensor = block.tensors[name]
    *outer, channels = tensor.shape or (1,)
    if name not in (*block.inputs, *block.outputs):
        channels = aligned(channels, _BRICK)
    return math.prod(outer) * channels * (element_bytes(tensor.dtype) if block.holds_codes(name) else 1)


def _window(block: Block, operator: Operator) -> RowWindow | None:
    shape, given = block.tensors[operator.output].shape, operator.attributes
    if len(shape) != 4 or shape[0] != 1:
        return None
    if operator.op in _ELEMENTWISE:
        others = (block.tensors[x].shape for x in operator.inputs if block.is_constant(x))
        is_plain = all(len(x) < 4 or x[1] == 1 for x in others)
        return (
            RowWindow()
            if is_plain and all(block.tensors[x].shape == shape for x in _variables(block, operator))
            else None
        )
    if operator.op in ("CONV2D", "DEPTHWISE_CONV2D") and _variables(block, operator) == [operator.inputs[0]]:
        taps = block.tensors[operator.inputs[1]].shape[1 if operator.op == "CONV2D" else 0]
        span = (taps - 1) * given["dilation"][0] + 1
    elif operator.op in ("MAX_POOL2D", "AVG_POOL2D"):
        span = given["kernel"][0]
    else:
        return None
    return RowWindow(given["stride"][0], span, given["pad"][0]) if max(given["pad"][:2]) < span else None


def _run(block: Block, operators: Sequence[Operator]) -> Run | None:
    run: Run = {}
    for operator in operators:
        operands = _variables(block, operator)
        if not (operands and (window := _window(block, operator))):
            return None
        run[operator.output] = TiledLayer(window, operands, _height(block, operands[0]))
    return run


def _peak(block: Block, run: Run, count: int) -> int | None:
    """Counts the run's input and its result as whole throughout. It gives None if the bands are too much more work."""
    *inner, end = run
    (source,), most, work = next(iter(run.values())).operands, 0, 0
    live = block.dataflow([block.producers[name] for name in run], [end]).live_sets()
    for band in tiling.bands(_height(block, end), count):
        sizes = _sizes(block, tiling.needed(run, band), inner)
        most = max(
            [most, *(sum(sizes.get(x, 0) for x in {*before, name}) for before, name in zip(live, run, strict=False))]
        )
        work += sum(sizes.values())
    whole = sum(_bytes(block, name) for name in inner)
    return _bytes(block, source) + _bytes(block, end) + most if work <= _MOST_WORK * whole else None


def _sizes(block: Block, rows: Mapping[str, range], names: Sequence[str]) -> dict[str, int]:
    return {name: _bytes(block, name) * len(rows[name]) // _height(block, name) for name in names}


def _band(build: TosaBuilder, run: Run, band: range) -> str:
    rows, made, stem = tiling.needed(run, band), dict[str, str](), build.stem
    for name, layer in run.items():
        operator, inside, reach = build.block.producers[name], layer.reads(rows[name]), layer.window.reach(rows[name])
        build.stem, parts = name, {}
        for operand in layer.operands:
            whole, has = (made[operand], rows[operand]) if operand in made else (operand, range(layer.height))
            _, _, width, channels = build.shape(whole)
            start = [0, inside.start - has.start, 0, 0]
            parts[operand] = whole if has == inside else build.slice(whole, start, [1, len(inside), width, channels])
        own = operator.attributes.get("pad")
        padding = {"pad": [inside.start - reach.start, reach.stop - inside.stop, *own[2:]]} if own else {}
        shape = 1, len(rows[name]), *build.shape(name)[2:]
        made[name] = build.again(operator, [parts.get(x, x) for x in operator.inputs], shape, **padding)
    build.stem = stem
    return made[list(run)[-1]]

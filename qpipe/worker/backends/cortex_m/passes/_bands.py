"""Plans how a run of kernels would go over an image in bands of rows. Images are NHWC here."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from torch.fx import Node

from qpipe.facts.lifetimes import aligned
from qpipe.worker.backends.cortex_m.passes import _padding as padding
from qpipe.worker.ir import graphs
from qpipe.worker.passes import tiling
from qpipe.worker.passes.tiling import RowWindow, TiledLayer

_POOLS = ("quantized_avg_pool2d_nhwc", "quantized_max_pool2d_nhwc")
_ELEMENTWISE = ("quantized_add", "quantized_mul", "quantized_activation")


@dataclass(frozen=True, eq=False)
class BandPiece:
    """Stands for some rows of a node's result, and the call that makes them."""

    kind: Literal["given", "crop", "pad", "kernel", "join"]
    node: Node
    rows: range
    reads: tuple["BandPiece", ...] = ()
    amounts: tuple[int, ...] = ()
    """These are the amounts that a pad adds, or a convolution's `padding` argument."""

    @property
    def size(self) -> int:
        batch, _, width, channels = graphs.shape(self.node)
        return aligned(
            batch * len(self.rows) * (width + sum(self.amounts[1::2] if self.kind == "pad" else ())) * channels
        )


def images(node: Node, held: Mapping[Node, int]) -> list[Node]:
    """Lists the operands that are neither weights nor scratch."""
    return [x for x in node.all_input_nodes if x in held]


def has_bands(node: Node, held: Mapping[Node, int]) -> bool:
    if graphs.is_call(node, *_POOLS):
        given = graphs.arguments(node)
        return not given["padding"][0] and not given.get("ceil_mode")
    if graphs.is_call(node, *_ELEMENTWISE):
        operands = node.all_input_nodes[: 1 if graphs.is_call(node, "quantized_activation") else 2]
        return len(graphs.shape(node)) == 4 and all(
            x in held and graphs.shape(x) == graphs.shape(node) for x in operands
        )
    return graphs.is_call(node, *padding.CONVOLUTIONS) and max(padding.of(node)[::2]) < _window(node).span


def _window(node: Node) -> RowWindow:
    if graphs.is_call(node, *_ELEMENTWISE):
        return RowWindow()
    given = graphs.arguments(node)
    taps = given["kernel_size"][0] if "kernel_size" in given else graphs.shape(given["weight"])[1]
    return RowWindow(given["stride"][0], (taps - 1) * (given.get("dilation") or [1])[0] + 1, given["padding"][0])


def plan(source: Node, run: Sequence[Node], count: int, held: Mapping[Node, int], uneven: bool) -> list[BandPiece]:
    """Lists the pieces in running order. The run reads only `source`, and only its last result is read later."""
    layers = {x: TiledLayer(_window(x), images(x, held), graphs.shape(graphs.source(x))[1]) for x in run}
    given, height = BandPiece("given", source, range(graphs.shape(source)[1])), graphs.shape(run[-1])[1]
    pieces, ends = [given], []
    for band in tiling.bands(height, count):
        pieces += _band(given, layers, tiling.needed(layers, band), uneven)
        ends.append(pieces[-1])
    return [*pieces, BandPiece("join", run[-1], range(height), tuple(ends))]


def _band(
    given: BandPiece, layers: Mapping[Node, TiledLayer[Node]], needed: Mapping[Node, range], uneven: bool
) -> list[BandPiece]:
    made, pieces = {given.node: given}, list[BandPiece]()

    def add(piece: BandPiece) -> BandPiece:
        pieces.append(piece)
        return piece

    for node, layer in layers.items():
        reach, inside, argument = layer.window.reach(needed[node]), layer.reads(needed[node]), list[int]()
        reads = [
            made[x] if made[x].rows == inside else add(BandPiece("crop", x, inside, (made[x],))) for x in layer.operands
        ]
        if graphs.is_call(node, *padding.CONVOLUTIONS):
            (_, left, _, right), (source,) = padding.of(node), reads
            amounts = [inside.start - reach.start, left, reach.stop - inside.stop, right]
            argument = padding.argument(node, (len(inside), graphs.shape(source.node)[2]), amounts, uneven) or []
            if not argument:
                reads, argument = [add(BandPiece("pad", source.node, reach, (source,), tuple(amounts)))], [0, 0]
        made[node] = add(BandPiece("kernel", node, needed[node], tuple(reads), tuple(argument)))
    return pieces


def peak(pieces: Sequence[BandPiece], scratch: Mapping[Node, int]) -> int:
    last_read = {read: piece for piece in pieces for read in piece.reads}
    live = most = 0
    for piece in pieces:
        live += piece.size
        most = max(most, live + (scratch[piece.node] if piece.kind == "kernel" else 0))
        live -= sum(read.size for read in set(piece.reads) if last_read[read] is piece)
    return most


def work(pieces: Sequence[BandPiece]) -> int:
    """Counts the multiplications of the convolutions."""
    calls = (x for x in pieces if x.kind == "kernel" and graphs.is_call(x.node, *padding.CONVOLUTIONS))
    return sum(len(x.rows) * work_per_row(x.node) for x in calls)


def work_per_row(convolution: Node) -> int:
    return math.prod(graphs.shape(graphs.arguments(convolution)["weight"])) * graphs.shape(convolution)[2]

from collections.abc import Iterator

from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Declined
from qpipe.worker.backends.cortex_m.passes import _calls as calls
from qpipe.worker.backends.cortex_m.passes import _padding as padding
from qpipe.worker.ir import graphs
from qpipe.worker.ir.rewrite import Builder

_TO_NHWC = [0, 2, 3, 1]


class KernelPadding(calls.KernelOptimization):
    """Folds zero padding into the convolution after it, also where a transpose lies between them.

    It saves a copy of the image, which at the input is often the largest tensor of all.
    """

    name = "kernel-padding"

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node | Declined]:
        uneven = padding.may_be_uneven(context)
        same = 'or as "same" does, ' if uneven else ""
        for convolution in graphs.calls(module, *padding.CONVOLUTIONS):
            source = graphs.source(convolution)
            turn = source if _turns(source) and len(source.users) == 1 else None
            pad = graphs.source(turn) if turn else source
            if not graphs.is_call(pad, "pad") or len(pad.users) > 1 or len(graphs.shape(pad)) != 4:
                continue
            unpadded, _, _, value = graphs.arguments(pad).values()
            order = _TO_NHWC if turn else range(4)
            shape, (before, after) = [graphs.shape(unpadded)[axis] for axis in order], padding.added_by(pad)
            before, after = ([amounts[axis] for axis in order] for amounts in (before, after))
            if value != -graphs.arguments(convolution)["input_offset"] or any((*before[::3], *after[::3])):
                continue
            total = [sum(pair) for pair in zip(padding.of(convolution), (*before[1:3], *after[1:3]), strict=True)]
            if (argument := padding.argument(convolution, shape[1:3], total, uneven)) is None:
                yield Declined(pad, f"the kernel pads both ends alike, {same}and not a single row")
                continue
            yield pad
            if turn and graphs.is_call(turn, "view"):
                unpadded = calls.viewed(Builder(turn), unpadded, shape)
            elif turn:
                unpadded = Builder(turn)(turn.target, unpadded, _TO_NHWC)
            convolution.update_arg(0, unpadded)
            convolution.update_arg(4, argument)


def _turns(node: Node) -> bool:
    """Tells whether a node turns NCHW into NHWC. For one channel that is a view."""
    if graphs.is_call(node, "transpose"):
        return list(graphs.arguments(node)["perm"]) == _TO_NHWC
    before = graphs.shape(graphs.source(node)) if graphs.is_call(node, "view") else []
    return len(before) == 4 and before[1] == 1 and graphs.shape(node) == [before[axis] for axis in _TO_NHWC]

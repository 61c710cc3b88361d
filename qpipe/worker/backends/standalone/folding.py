"""Folds pads and slices into the convolutions and pools after them, which then read the original tensor."""

from dataclasses import replace

import numpy as np

from qpipe.worker.backends.tosa.graph import Array, Block, Operator, TosaTensor, numpy_type

_WINDOWS = ("CONV2D", "DEPTHWISE_CONV2D", "MAX_POOL2D")


def folded(block: Block) -> Block:
    """The tensors that remain keep their names, so the result can be compared with the original graph."""
    tensors, operators = dict(block.tensors), list[Operator]()
    for operator in block.operators:
        operators += _fold(block, operator, tensors) if operator.op in _WINDOWS else [operator]
    whole = replace(block, operators=tuple(operators), tensors=tensors)
    return replace(whole.giving([*block.outputs, *block.inputs]), outputs=block.outputs)


def _fold(block: Block, window: Operator, tensors: dict[str, TosaTensor]) -> list[Operator]:
    """Gives the operators that take the place of a window, and adds their tensors."""
    source, shape = window.inputs[0], list(block.tensors[window.inputs[0]].shape)
    axes, pad = [axis for axis, size in enumerate(shape) if size > 1], np.reshape(window.attributes["pad"], (2, 2))
    # `axes` has the window's axis for each axis of `source` that is longer than 1.
    while (producer := block.producers.get(source)) and producer.op in ("PAD", "SLICE", "RESHAPE", "TRANSPOSE"):
        before, after = (block.tensors[name].shape for name in (producer.inputs[0], source))
        if producer.op == "TRANSPOSE":
            moved = [axis for axis in producer.attributes["perms"] if before[axis] > 1]
            axes = [axis for _, axis in sorted(zip(moved, axes, strict=True))]
        elif producer.op == "RESHAPE":
            if [size for size in before if size > 1] != [size for size in after if size > 1]:
                break
        elif (more := _padding(block, producer, window, axes, pad)) is None:
            break
        else:
            pad = pad + more
            for axis, size in zip(axes, (size for size in before if size > 1), strict=True):
                shape[axis] = size
        source = producer.inputs[0]
    if tuple(shape) == block.tensors[window.inputs[0]].shape:
        return [window]
    order = [*axes, *(axis for axis in range(4) if axis not in axes)]
    turned, view, dtype = f"{window.output}_turned", f"{window.output}_operand", block.tensors[source].dtype
    tensors[turned] = TosaTensor(turned, tuple(shape[axis] for axis in order), dtype)
    tensors[view] = TosaTensor(view, tuple(shape), dtype)
    return [
        Operator("RESHAPE", (source,), (turned,)),
        Operator("TRANSPOSE", (turned,), (view,), {"perms": [order.index(axis) for axis in range(4)]}),
        replace(
            window, inputs=(view, *window.inputs[1:]), attributes={**window.attributes, "pad": pad.ravel().tolist()}
        ),
    ]


def _padding(block: Block, edit: Operator, window: Operator, axes: list[int], pad: Array) -> Array | None:
    """Gives what a PAD or a SLICE adds to the window's padding, or None if the window cannot do its work."""
    before, after = (np.array(block.tensors[name].shape) for name in (edit.inputs[0], edit.output))
    if not np.array_equal(before > 1, after > 1):
        return None
    changes = np.zeros((4, 2), int)
    if edit.op == "PAD":
        lowest = window.op == "MAX_POOL2D"
        filling, dtype = block.array(edit.inputs[2]).item(), numpy_type(block.tensors[edit.output].dtype)
        if dtype.kind == "f" and lowest:
            return None
        is_foldable = filling == (np.iinfo(dtype).min if lowest else block.array(window.inputs[3]).item())
        changes[axes] = np.reshape(block.values(edit.inputs[1]), (-1, 2))[after > 1]
    else:
        # The windows end within the slice, unless they are padded there.
        changes[axes, 1] = (before - after)[after > 1]
        is_foldable = not any(block.values(edit.inputs[1])) and not (changes[1:3] * pad).any()
    if not is_foldable or changes[[0, 3]].any():
        return None
    return changes[1:3] if edit.op == "PAD" else np.zeros_like(pad)

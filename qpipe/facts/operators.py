"""Classifies operators by name, for graphs and for serialized programs alike."""

import functools
import re

DATA_MOVEMENT = frozenset(
    """
    adjoint alias as_strided atleast_1d atleast_2d atleast_3d broadcast_tensors broadcast_to cat channel_shuffle chunk
    clone clone_dim_order column_stack concat concatenate constant_pad_nd contiguous copy detach diag diagonal dropout
    dsplit dstack et_view expand expand_as feature_dropout flatten flip fliplr flipud gather getitem hsplit hstack index
    index_select linalg_diagonal mH mT matrix_H moveaxis movedim narrow native_channel_shuffle numpy_T pad permute
    pixel_shuffle pixel_unshuffle ravel reflection_pad1d reflection_pad2d repeat repeat_interleave replication_pad1d
    replication_pad2d reshape reshape_as roll rot90 row_stack select select_scatter slice slice_scatter split
    split_with_sizes squeeze stack swapaxes swapdims t take_along_dim tensor_split tile transpose unbind unflatten
    unfold unsafe_chunk unsafe_split unsafe_view unsqueeze view view_as vsplit vstack
    """.split()  # noqa: SIM905 (a list would take a line a name)
)

COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
LOGARITHMS = ("log", "log2", "log10", "log1p")
CODED_EMBEDDINGS = ("embedding_byte", "embedding_4bit")
"""These look up rows of codes, and return them in float."""
CHOICES = ("argmax", "argmin", "topk", "index_select", *COMPARISONS)
"""These only compare or pick values, so they can work on codes."""
PICKS = ("where", "index", "gather", "index_put", "index_copy")
"""These pick values too, by a mask or by indices. Only an NPU that cannot select leaves them to the CPU."""

_SAME_WORK = (
    {"convolution", "conv", "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d"},
    {"linear", "addmm"},
    {"matmul", "bmm", "mm"},
    {"max_pool2d", "max_pool2d_with_indices"},
    {"layer_norm", "native_layer_norm"},
    {"group_norm", "native_group_norm"},
    {"batch_norm", "native_batch_norm_legit_no_training"},
)
MATRIX_PRODUCTS = frozenset().union(*_SAME_WORK[:3])


@functools.cache
def plain_name(op: str) -> str:
    """Strips the namespace and variant, so `aten::_softmax.out` is `softmax`, and `view_copy` is `view`."""
    name = re.sub(r"^(torch\.ops\.)?(\w+::|aten\.)", "", op).partition(".")[0].strip("_")
    return name if name == "index_copy" else name.removesuffix("_copy")


def quantizes(name: str) -> bool:
    """Tells from an operator's plain name whether it is a Q, which turns real values into codes."""
    return name.startswith("quantize_per_")


def dequantizes(name: str) -> bool:
    return name.startswith("dequantize_per_")


def same_operator(first: str, second: str) -> bool:
    """Tells whether two names mean one operator, as the model or the edge graph spells it."""
    names = {plain_name(first).lower(), plain_name(second).lower()}
    generic = names & {"convolution", "conv"} or not names & _SAME_WORK[0]  # conv1d is not conv2d
    return len(names) == 1 or (bool(generic) and any(names <= group for group in _SAME_WORK))

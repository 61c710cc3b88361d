"""Lets a kernel see an NHWC tensor as the channels-last NCHW tensor that has the same bytes.

An alias is a further value of the method, and costs no instruction. Its name says which tensor it stands for, since
with equal sizes nothing else tells it from a view that lacks a copy.
"""

import copy
import re
from typing import Any

from executorch.exir import schema

_CHANNELS_LAST = [0, 2, 3, 1]


def can_have(tensor: Any) -> bool:
    """Tells whether the file says where a tensor's bytes are."""
    is_static = tensor.shape_dynamism == schema.TensorShapeDynamism.STATIC
    is_placed = tensor.allocation_info or tensor.data_buffer_idx
    return bool(is_static and is_placed and list(tensor.dim_order) == [0, 1, 2, 3])


def add(plan: Any, index: int) -> int:
    """Gives the index of a tensor's alias, which is made unless there is one."""
    alias = schema.EValue(_alias(plan.values[index].val, index))
    if alias not in plan.values:
        plan.values.append(alias)
    return int(plan.values.index(alias))


def of(plan: Any) -> dict[int, int]:
    """Maps the index of each alias to that of its tensor. A name alone does not make an alias."""
    found = {}
    for index, value in enumerate(plan.values):
        extra = getattr(value.val, "extra_tensor_info", None)
        named = re.fullmatch("nchw([0-9]+)", extra.fully_qualified_name or "") if extra else None
        if named and (original := int(named[1])) < index:
            tensor = plan.values[original].val
            if isinstance(tensor, schema.Tensor) and can_have(tensor) and value.val == _alias(tensor, original):
                found[index] = original
    return found


def _alias(tensor: Any, index: int) -> Any:
    alias = copy.deepcopy(tensor)
    batch, height, width, channels = tensor.sizes
    alias.sizes, alias.dim_order = [batch, channels, height, width], list(_CHANNELS_LAST)
    alias.extra_tensor_info = schema.ExtraTensorInfo(fully_qualified_name=f"nchw{index}")
    if alias.allocation_info:  # the tensor itself brings the initial value of state
        alias.data_buffer_idx = 0
    return alias

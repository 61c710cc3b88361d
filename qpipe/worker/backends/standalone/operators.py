"""Defines the operators that have kernels of their own, and no form in TOSA. PyTorch is their reference."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from qpipe.worker.backends.tosa.graph import Operator
from qpipe.worker.ir import custom, spectra

CUSTOM = "CUSTOM"


def custom_attributes(name: str, tensors: Sequence[str], options: Mapping[str, Any]) -> dict[str, Any]:
    """Describes a call as TOSA does. `tensors` names the arguments that its operands are."""
    text = json.dumps({"tensors": list(tensors), "options": options})
    return {"operator_name": name, "domain_name": "qpipe", "implementation_attrs": list(text.encode())}


def custom_name(operator: Operator) -> str:
    return str(operator.attributes["operator_name"])


def custom_arguments(operator: Operator, operands: Sequence[Any]) -> dict[str, Any]:
    described = json.loads(bytes(operator.attributes["implementation_attrs"]))
    return dict(described["options"], **dict(zip(described["tensors"], operands, strict=True)))


def bounds(operator: Operator, operands: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Gives the least and the greatest value that each element of a call's result may have."""
    name, arguments = custom_name(operator), custom_arguments(operator, operands)
    if name == "spectrogram":
        return spectra.spectrogram_bounds(**arguments)
    result = getattr(torch.ops.qpipe, name)(**arguments)
    return result, result


@custom.operator(like=lambda rows, count, is_largest: rows.new_empty(len(rows), count, dtype=torch.int32))
def top_indices(rows: Tensor, count: int, is_largest: bool) -> Tensor:
    """Gives the places of each row's greatest or least values, in order. Of equal values, the earlier comes first."""
    return rows.argsort(dim=1, descending=is_largest, stable=True)[:, :count].int()

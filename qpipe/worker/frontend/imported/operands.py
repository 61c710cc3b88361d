"""Defines what the function for an operator of a file gets, and how it refuses.

Such a function is plain PyTorch. It takes the operator's inputs by position and its attributes by name.
"""

from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from qpipe.worker.ir.decompositions import Refused

Function = Callable[..., Any]


def known(tensor: Tensor) -> Tensor:
    """Marks a constant, so that its values can be read while a function is traced."""
    vars(marked := tensor.detach())["array"] = tensor.numpy()
    return marked


def is_known(x: object) -> bool:
    return hasattr(x, "array")


def array_of(x: Tensor) -> NDArray[Any]:
    array: NDArray[Any] = vars(x)["array"]
    return array


def numbers(x: Tensor | Sequence[Any], name: str) -> list[Any]:
    """Reads an input that has to be constant. An older version of the operator may have it as an attribute."""
    if not isinstance(x, Tensor):
        return list(x)
    if not is_known(x):
        raise Refused(f"its input {name} is computed at run time")
    return list(array_of(x).ravel().tolist())


def number(x: Tensor | float, name: str) -> Any:
    (only,) = numbers(x, name) if isinstance(x, Tensor) else [x]
    return only


def require(**attributes: object) -> None:
    """Refuses the operator by the name of the first attribute whose value here is false."""
    for name, holds in attributes.items():
        if not holds:
            raise Refused(f"its {name} is not supported")

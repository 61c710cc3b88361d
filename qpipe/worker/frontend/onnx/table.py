"""Lists the functions for ONNX's operators. A parameter named `opset` gets the file's version of ONNX."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from qpipe.worker.frontend.imported.operands import Function, require

OPERATORS: dict[str, Function] = {}


def operator(*names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        OPERATORS.update(dict.fromkeys(names, function))
        return function

    return register


def bound(function: Function, attributes: Mapping[str, Any], **context: int) -> Function:
    """Gives a function of the inputs alone, which refuses an attribute that it has no parameter for."""
    parameters = inspect.signature(function).parameters

    def call(*inputs: Any) -> Any:
        require(**{name: name in parameters for name in attributes})
        return function(*inputs, **attributes, **{name: x for name, x in context.items() if name in parameters})

    return call

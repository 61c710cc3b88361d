"""Turns a tree into a data model, or into one error that points at the text to change."""

import re
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from qpipe.errors import Invalid, Key, UsageError, suggest
from qpipe.spec.fields import UnknownKey
from qpipe.spec.tree import Node

M = TypeVar("M", bound=BaseModel)


class UnknownKeyError(UsageError):
    """Reports a key that no value could make valid, so that a sweep stops instead of skipping the point."""


def validate(model: type[M], node: Node, prefix: Key = ()) -> M:
    try:
        return model.model_validate(node.plain())
    except ValidationError as failure:
        errors = failure.errors()
    # A mistyped key explains other errors, and of a union's branches the deepest came closest.
    first = errors[0]["loc"][:1]
    error = max(
        errors,
        key=lambda error: (isinstance(_cause(error), UnknownKey), error["loc"][:1] == first and len(error["loc"])),
    )
    raise _located(error, node, prefix)


def _cause(error: Any) -> object:
    return error.get("ctx", {}).get("error")


def _located(error: Any, node: Node, prefix: Key) -> UsageError:
    cause = _cause(error)
    key = list(prefix)
    # Pydantic's path also holds the names of union branches, which the text does not have.
    for part in (*error["loc"], *(cause.key if isinstance(cause, Invalid) else ())):
        if child := node.child(part):
            node = child
            key.append(part)
    dotted = ".".join(map(str, key))
    if isinstance(cause, UnknownKey):
        return UnknownKeyError(str(cause), hint=cause.hint, location=node.key_location or node.location, key=tuple(key))
    hint, location = None, node.location
    if isinstance(cause, Invalid):
        message, hint = str(cause), cause.hint
    elif error["type"] == "missing":
        message = f'{dotted or "the spec"} needs the key "{error["loc"][-1]}"'
        hint, location = "`qpipe init` writes a complete starter spec", node.key_location or node.location
    elif error["type"] == "literal_error":
        message = f'{dotted} cannot be "{error["input"]}"'
        hint = suggest(error["input"], re.findall(r"(?!or\b)\b[\w-]+", error["ctx"]["expected"]))
    elif error["type"] in ("model_type", "dict_type", "model_attributes_type"):
        message = f"{dotted} should be a map of keys and values"
    else:
        message = f"{dotted} {error['msg'].removeprefix('Input ').removeprefix('String ')}"
    return UsageError(message, hint=hint, location=location, key=tuple(key))

"""Flattens settings to dotted keys, for comparing them."""

from collections.abc import Iterator
from typing import Any


def flatten(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, child in value.items():
            yield from flatten(child, f"{name}.{key}".lstrip("."))
    else:
        yield name, value

"""Flattens settings to one line each, for comparing them."""

import json
from collections.abc import Iterator
from typing import Any


def flatten(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, child in value.items():
            yield from flatten(child, f"{name}.{key}".lstrip("."))
    else:
        yield name, json.dumps(value, ensure_ascii=False)

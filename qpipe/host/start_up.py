"""What shortens the imports of both the driver and the worker."""

import dataclasses
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def speed_ups_are_wanted() -> bool:
    return os.environ.get("QPIPE_SPEED_UPS") != "0"


@contextmanager
def dataclass_methods_on_first_use() -> Iterator[None]:
    """Python before 3.13 compiles each method of each dataclass by itself, and most are never called."""
    names = vars(dataclasses)
    if not (speed_ups_are_wanted() and (create := names.get("_create_fn"))):
        yield
        return

    def create_later(name: str, *arguments: Any, **keywords: Any) -> Any:
        if name == "__init__":  # its signature is the class's
            return create(name, *arguments, **keywords)
        created: Any = None

        def method(*given: object) -> Any:
            nonlocal created
            created = created or create(name, *arguments, **keywords)
            return created(*given)

        method.__name__ = name
        return method

    names["_create_fn"] = create_later
    try:
        yield
    finally:
        names["_create_fn"] = create

"""Defines the interpreter's one error."""

from collections.abc import Iterator
from contextlib import contextmanager


class StreamError(Exception):
    """The blob is broken, or asks for something that the interpreter does not know."""


@contextmanager
def blaming(culprit: object) -> Iterator[None]:
    """Puts the culprit in front of any error in the block, which says only what is wrong."""
    try:
        yield
    except StreamError as error:
        raise StreamError(f"{culprit} {error}") from None

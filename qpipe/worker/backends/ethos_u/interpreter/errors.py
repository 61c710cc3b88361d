"""The interpreter's one error."""

from collections.abc import Iterator
from contextlib import contextmanager


class StreamError(Exception):
    """The blob is broken, or asks for something that the interpreter does not know."""


@contextmanager
def blaming(culprit: object) -> Iterator[None]:
    """Errors in the block say what is wrong, and this puts the command in front."""
    try:
        yield
    except StreamError as error:
        raise StreamError(f"{culprit} {error}") from None

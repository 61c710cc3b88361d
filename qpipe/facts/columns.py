"""Compares the names of the columns, or of the arrays, that were read from two files."""

from collections.abc import Sequence


def are_reordered(first: Sequence[str], second: Sequence[str]) -> bool:
    """Tells whether a shared name is in different positions. Numeric names count only if all names are shared."""
    ours, theirs = ([name.casefold() for name in names] for names in (first, second))
    if len(ours) != len(theirs):
        return False
    shared = set(ours) & set(theirs)
    telling = shared if shared == set(ours) else {name for name in shared if not name.isdecimal()}
    return any(one != other and {one, other} & telling for one, other in zip(ours, theirs, strict=True))

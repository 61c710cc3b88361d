"""Records the initial values of the inputs that outputs feed."""

from qpipe.facts import Facts


class FeedFacts(Facts):
    starts: dict[int, str]
    """Each input's index maps to the bytes that verification began with, in hexadecimal. They repeat to fill it."""

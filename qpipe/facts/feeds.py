"""Where the inputs start that outputs feed."""

from qpipe.facts import Facts


class FeedFacts(Facts):
    starts: dict[int, str]
    """By the place of the input: the bytes that verification began with, in hexadecimal. They repeat to fill it."""

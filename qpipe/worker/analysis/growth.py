"""Measures how the error of a model with state grows along a sequence."""

from qpipe.facts.numerics import Stretch
from qpipe.worker.analysis import scoring
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.ir import eager


def stretches(samples: Series, expected: Series, actual: Series) -> list[Stretch]:
    """Measures positions 1 to 10, 11 to 100 and so on, over all sequences together."""
    rows: dict[int, list[int]] = {}
    position = longest = 0
    for row in range(len(actual)):
        position = 1 if samples.event(row) == eager.RESTART else position + 1
        longest = max(longest, position)
        rows.setdefault(len(str(position - 1)), []).append(row)
    return [
        Stretch(
            first=1 if digits == 1 else 10 ** (digits - 1) + 1,
            last=min(10**digits, longest),
            sqnr_db=min(scoring.sqnr_per_output(expected.select(some), actual.select(some))),
        )
        for digits, some in sorted(rows.items())
    ]

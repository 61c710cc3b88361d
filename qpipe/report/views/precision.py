"""Shows what the search for a precision tried and chose, in words and as a plot."""

from collections.abc import Iterator

from qpipe.errors import listing
from qpipe.facts.precision import Attempt, PrecisionFacts
from qpipe.report.views import axes, overrides


def draw(search: PrecisionFacts) -> axes.Plot | None:
    if not search.curve:
        return None
    tried = [(x.pte_bytes, x.fidelity.sqnr_db) for x in search.attempts]
    across = axes.across("bytes of the program", [size for size, _ in (*tried, *search.curve)])
    up = axes.up("SQNR in dB, on calibration samples", [db for _, db in (*tried, *search.curve)])
    dots = [(across.at(size), up.at(db), attempt) for (size, db), attempt in zip(tried, search.attempts, strict=True)]
    return axes.Plot(across, up, dots, " ".join(f"{across.at(size)},{up.at(db)}" for size, db in search.curve))


def as_yaml(search: PrecisionFacts) -> str:
    return overrides.block(search.chosen.model_dump()["overrides"], search.chosen.scheme)


def rows(search: PrecisionFacts, passed: bool) -> Iterator[tuple[str, str]]:
    if not search.best:
        yield "precision", "as the lock file says" if search.is_locked else "the only one that the target has"
        return
    judged = f"; the evaluation data judged {search.consultations} of them" if search.consultations else ""
    if search.by_need:
        yield from _widening(search, search.best, judged)
    else:
        yield "precision", f"{search.best}, the best of {len(search.attempts)}{judged}"
    for label, miss in (("too large", search.too_large), ("too coarse", search.too_coarse)):
        if miss and not passed:  # a goal's search may have closed the gap
            yield label, f"{miss}: {figures(miss)}"


def _widening(search: PrecisionFacts, best: Attempt, judged: str) -> Iterator[tuple[str, str]]:
    if not best.widths:
        yield "precision", f"8 bits, since 16 {'do not fit' if search.too_large else 'did not help'}"
        return
    places = [x.module or x.call or "" for x in search.chosen.overrides if x.scheme == "a16w8"]
    where = "" if best.is_uniform else f", at {listing(places, 3)}"
    yield "precision", f"{best.widths}{where} (the best of {len(search.attempts)}{judged})"
    yield "with 8 bits", search.attempts[0].problem or ""


def figures(attempt: Attempt) -> str:
    parts = [f"{'' if attempt.figures else 'about '}{attempt.pte_bytes:,} bytes"]
    parts += [f"{attempt.over_budget:.1%} over budget"] if attempt.over_budget else []
    parts += [f"{attempt.fidelity.sqnr_db:.1f} dB on calibration samples"]
    parts += [f"a score of {attempt.score:.4f}"] if attempt.score is not None else []
    return ", ".join(parts)

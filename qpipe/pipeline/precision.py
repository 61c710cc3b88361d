"""`scheme: auto`: find the rung of the ladder that serves the spec best.

Each search guesses from the ranking, measures its guess, and corrects the next by the difference. Evaluation data can
only turn a choice down, which is counted.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

from qpipe.cache import keys
from qpipe.checks.accuracy import Accuracy
from qpipe.checks.budget import Budget
from qpipe.checks.quantization_error import QuantizationError
from qpipe.facts.precision import Precision, PrecisionFacts
from qpipe.facts.search import Figures
from qpipe.pipeline import search, steps
from qpipe.pipeline.attempts import Attempts
from qpipe.pipeline.ladder import Ladder, Rung
from qpipe.pipeline.project import Project
from qpipe.pipeline.search import Variant

_MOST_APPRAISALS = 4
_MOST_SKETCHES = 6
_MOST_GUESSES = 3
_RETREATS_DB = (1.5, 3, 6, 12)
"""How much more is demanded, at least, after each time that the evaluation data has turned a choice down."""
_SAFETY_DB = 1
_SAFE_SHARE = 0.5
"""Of the drop in top-1 that is allowed. The rest is for the luck of the samples."""
_CLOSE_DB = 0.5
_CLOSE_IN_SIZE = 0.003
_LEAST_SAVING = 0.01
"""Of cycles or RAM, for which weights get fewer bits."""
_CURVE_POINTS = 40


def question(project: Project) -> str:
    """Changes whenever the same model and samples might get another precision."""
    asked = project.spec.model_dump(mode="json", include={"quantizer", "verify"})
    return keys.digest([search.question(project), asked, [check.model_dump() for check in project.checks]])


def choose(project: Project, variant: Callable[[Precision], Variant], say: Callable[[str], None]) -> PrecisionFacts:
    if not project.spec.target.kind.has_precisions:
        return PrecisionFacts(chosen=Precision.plain(project.spec))
    return _Search(project, variant, say).run()


class _Search:
    def __init__(self, project: Project, variant: Callable[[Precision], Variant], say: Callable[[str], None]) -> None:
        self._spec, self._budget = project.spec, project.check(Budget)
        plain = variant(Precision.plain(project.spec))
        self._ladder = Ladder(plain.need(steps.rank), project.spec)
        self._attempts = Attempts(project, self._ladder, variant, say)
        self._least_db = project.check(QuantizationError).least_db
        self._least_column_db = project.check(QuantizationError).error_db
        self._allowed_drop = project.check(Accuracy).allowed_drop(plain.need(steps.baseline))
        if self._least_db is None and self._allowed_drop is None and self._spec.verify.metric:
            self._least_db = QuantizationError().least_db  # somewhere to start, since only evaluation can tell

    def run(self) -> PrecisionFacts:
        by_size = self._ladder.by_size
        chosen = self._choose()
        known = self._attempts.sketch(chosen)
        too_large, too_coarse = self._nearest_misses(chosen) or (None, None)
        record, offset = self._attempts.record, known.fidelity.sqnr_db - self._ladder.db(chosen)
        some = dict.fromkeys([*by_size[:: len(by_size) // _CURVE_POINTS + 1], by_size[-1]])
        return PrecisionFacts(
            chosen=self._ladder.precision(chosen),
            attempts=list(map(record, self._attempts.known)),
            best=record(chosen),
            consultations=sum(x.is_judged for x in self._attempts.known.values()) if self._spec.data.evaluation else 0,
            too_large=too_large and record(too_large),
            too_coarse=too_coarse and record(too_coarse),
            curve=[(self._attempts.size(x), round(self._ladder.db(x) + offset, 2)) for x in some],
        )

    def _choose(self) -> Rung:
        cheapest = None
        if self._spec.goal == "flash":
            cheapest = self._cheapest(None)
            # Within the budget a warning will do. Failing that, the goal's own search may yet close the gap.
            if cheapest and not self._attempts.known[cheapest].fits and self._fitting:
                return cheapest if self._attempts.judge(self._fitting).is_refused else self._fitting
        elif self._spec.goal or not self._fitting:
            cheapest = self._cheapest(self._fitting)
        return cheapest or self._most_accurate(self._fitting or self._ladder.by_size[-1])

    @cached_property
    def _fitting(self) -> Rung | None:
        """The most accurate that is within the budget, with 8-bit activations."""
        return self._last_that_fits(self._ladder.by_size) if self._budget.is_set else self._ladder.by_size[-1]

    def _nearest_misses(self, chosen: Rung) -> tuple[Rung, Rung] | None:
        """If nothing is both within the budget and accurate enough: the one that is too large, and the other."""
        known, ladder = self._attempts.known[chosen], self._ladder
        if known.over_budget:
            misses = chosen, self._fitting or ladder.by_size[0]
        elif self._budget.is_set and known.is_refused:
            path = self._path(ladder.by_size[-1])
            beyond = [x for x in path if ladder.db(x) >= ladder.db(chosen) + _RETREATS_DB[0]]
            misses = self._first_promising(beyond) or path[-1], chosen
        else:
            return None
        too_large, _ = (self._attempts.sketch(rung) for rung in misses)
        return misses if too_large.over_budget else None

    def _path(self, base: Rung) -> list[Rung]:
        """Ever more accurate: up the sizes as far as `base`, and from there by 16-bit tensors."""
        return self._ladder.by_size[: self._ladder.by_size.index(base)] + self._ladder.widenings(base)

    def _most_accurate(self, base: Rung) -> Rung:
        widenings = self._ladder.widenings(base)
        widest = self._last_that_fits(widenings[1:]) if widenings[1:] else None
        if widest and self._is_better(widest, base) and self._attempts.judge(widest).fits:
            return widest
        self._attempts.judge(base)
        return base

    def _is_better(self, one: Rung, other: Rung) -> bool:
        return self._attempts.appraise(one).fidelity.sqnr_db > self._attempts.appraise(other).fidelity.sqnr_db

    def _cheapest(self, fitting: Rung | None) -> Rung | None:
        """Of those that are accurate enough. Unless some rung is known to fit, it may be over the budget."""
        base = fitting or self._ladder.by_size[-1]
        plain, too_large = self._path(base), None
        saves_flash = self._spec.goal in ("flash", None)
        for path in [self._ladder.with_wide_tensors(plain), plain] if saves_flash else [plain]:
            if rung := self._first_accurate(path, None if saves_flash else base):
                if (known := self._attempts.known[rung]).fits:
                    return rung
                too_large = too_large or (None if known.problem else rung)
                if not rung.widened:
                    break
        return None if fitting else too_large

    def _first_accurate(self, path: Sequence[Rung], usual: Rung | None) -> Rung | None:
        """Weights get fewer bits than the usual ones only if that serves the goal."""
        for retreat in _RETREATS_DB:
            if not (rung := self._first_promising(path)):
                return None
            if usual and usual in path and not rung.widened and not self._saves(rung, usual):
                rung = usual
            if not (known := self._attempts.judge(rung)).inaccuracy:
                return rung
            needed = self._ladder.db(rung) + max(retreat, (self._least_db or 0) + _SAFETY_DB - known.judged_db)
            path = [x for x in path if self._ladder.db(x) >= needed] or [x for x in path[-1:] if x != rung]
        return None

    def _saves(self, rung: Rung, other: Rung) -> bool:
        """Fewer bits save cycles or RAM only where fetching the weights is what limits."""
        one, two = (self._attempts.sketch(x).program for x in (rung, other))
        goal = self._spec.goal or "flash"
        if not (one and two):
            return bool(one)
        return Figures.of(one)[goal] < (1 - _LEAST_SAVING) * Figures.of(two)[goal]

    def _first_promising(self, path: Sequence[Rung]) -> Rung | None:
        """The first that calibration samples show to be accurate enough."""
        if not path:
            return None
        for _ in range(_MOST_APPRAISALS):
            rung = next((x for x in path if self._margin(x) >= 0), path[-1])
            if rung in self._attempts.known:
                break
            self._attempts.appraise(rung)
            if 0 <= self._margin(rung) < _CLOSE_DB:
                return rung
        return next((x for x in path if self._margin(x) >= 0), None)

    def _margin(self, rung: Rung) -> float:
        """In dB, over what the checks demand. Of a rung that is not measured, a little less than its neighbours say."""
        db, known = self._ladder.db, self._attempts.known
        if not (nearest := min(known, key=lambda x: (x != rung, abs(db(x) - db(rung))), default=None)):
            return db(rung) - (self._least_db or 0) - _SAFETY_DB
        fidelity, margins = known[nearest].fidelity, [math.inf]
        if self._least_db is not None:
            margins.append(fidelity.sqnr_db - self._least_db - _SAFETY_DB)
        if self._least_db is not None and fidelity.column_db is not None:
            margins.append(fidelity.column_db - min(self._least_column_db, self._least_db) - _SAFETY_DB)
        if self._allowed_drop is not None and fidelity.top1_loss:  # which grows with the noise's power
            margins.append(10 * math.log10(max(_SAFE_SHARE * self._allowed_drop, 1e-9) / fidelity.top1_loss))
        return min(margins) + (db(rung) - db(nearest) - _CLOSE_DB / 2 if nearest != rung else 0)

    def _last_that_fits(self, path: Sequence[Rung]) -> Rung | None:
        """By the estimate of size as long as that is what misses, and otherwise by halving."""
        fits, misses, wrong_guesses = -1, len(path), 0
        limit = (self._budget.pte if self._budget.is_set else None) or math.inf
        for _ in range(_MOST_SKETCHES):
            between = range(fits + 1, misses)
            likely = [at for at in between if self._attempts.size(path[at]) <= (1 - _CLOSE_IN_SIZE) * limit]
            gain = self._ladder.db(path[likely[-1]]) - self._ladder.db(path[fits]) if likely else 0
            if not between or (fits >= 0 and gain < _CLOSE_DB / 2) or (not likely and path[0].widened):
                break
            halfway = between[len(between) // 2] if fits >= 0 else 0
            at = likely[-1] if likely and wrong_guesses < _MOST_GUESSES else halfway
            if (known := self._attempts.sketch(path[at])).fits:
                fits = at
            else:
                is_too_large = known.program and known.program.bytes > limit
                misses, wrong_guesses = at, wrong_guesses + 1 if is_too_large else _MOST_GUESSES
        return path[fits] if fits >= 0 else None

"""Searches for the bit widths that serve a spec with `scheme: auto` best.

The search guesses from the ranking, measures its guess, and corrects the next guess by the difference. The evaluation
data can only reject a candidate, and the report counts how often it was consulted.
"""

import math
from collections.abc import Sequence
from functools import cached_property

from qpipe.checks.accuracy import Accuracy
from qpipe.checks.budget import Budget
from qpipe.checks.quantization_error import QuantizationError
from qpipe.facts.precision import Attempt, PrecisionFacts
from qpipe.pipeline import steps
from qpipe.pipeline.tuner.candidates import Candidate
from qpipe.pipeline.tuner.precision_trials import PrecisionTrials

_MOST_MEASUREMENTS = 4
_MOST_ESTIMATES = 6
_MOST_GUESSES = 3
BACKOFFS_DB = (1.5, 3, 6, 12)
"""After each rejection by the evaluation data, the next candidate has to be at least this much better."""
SAFETY_DB = 1
_SAFE_SHARE = 0.5
"""A candidate may use this share of the allowed drop in top-1. The rest is a margin for sampling error."""
_CLOSE_DB = 0.5
_CLOSE_IN_SIZE = 0.003
_LEAST_SAVING = 0.01
"""Weights get fewer bits only if that saves this share of the cycles or RAM."""
_CURVE_POINTS = 40


class PrecisionSearch:
    def __init__(self, trials: PrecisionTrials) -> None:
        project, self._trials, self._candidates = trials.project, trials, trials.candidates
        self._spec, self._budget = project.spec, project.check(Budget)
        self._least_db = project.check(QuantizationError).least_db
        self._least_column_db = project.check(QuantizationError).error_db
        self._allowed_drop = project.check(Accuracy).allowed_drop(trials.base.need(steps.baseline))
        if self._least_db is None and self._allowed_drop is None and self._spec.verify.metric:
            self._least_db = QuantizationError().least_db  # somewhere to start, since only evaluation can tell

    def run(self) -> PrecisionFacts:
        by_size = self._candidates.by_size
        chosen = self._unless_uniform_is_faster(self._choose())
        offset = self._trials.estimate(chosen).fidelity.sqnr_db - self._candidates.db(chosen)
        misses = [*map(self._trials.record, self._nearest_misses(chosen) or ())] or (None, None)
        some = dict.fromkeys([*by_size[:: len(by_size) // _CURVE_POINTS + 1], by_size[-1]])
        curve = [(self._trials.size(x), round(self._candidates.db(x) + offset, 2)) for x in some]
        return self._facts(chosen, *misses).model_copy(update={"curve": curve})

    def _facts(self, chosen: Candidate, too_large: Attempt | None, too_coarse: Attempt | None) -> PrecisionFacts:
        tried = self._trials.tried
        return PrecisionFacts(
            chosen=self._candidates.precision(chosen),
            attempts=list(map(self._trials.record, tried)),
            best=self._trials.record(chosen),
            consultations=sum(x.is_screened for x in tried.values()) if self._spec.data.evaluation else 0,
            too_large=too_large,
            too_coarse=too_coarse,
        )

    def _choose(self) -> Candidate:
        cheapest = None
        if self._spec.goal == "flash":
            cheapest = self._cheapest(None)
            # Within the budget a warning will do. Failing that, the goal's own search may yet close the gap.
            if cheapest and not self._trials.tried[cheapest].fits and self._fitting:
                return cheapest if self._trials.judge(self._fitting).is_too_inaccurate else self._fitting
        elif self._spec.goal or not self._fitting:
            cheapest = self._cheapest(self._fitting)
        return cheapest or self._most_accurate(self._fitting or self._candidates.by_size[-1])

    def _unless_uniform_is_faster(self, mixture: Candidate) -> Candidate:
        """Conversions can cost more than 16 bits do, as where fetching the weights is the bottleneck."""
        if not mixture.widened or self._candidates.is_uniform(mixture):
            return mixture
        own, other = self._trials.estimate(mixture), self._trials.estimate(uniform := self._candidates.uniform(mixture))
        if not (own.figures and other.figures and other.fits and other.figures.cycles < own.figures.cycles):
            return mixture
        if (goal := self._spec.goal) and other.figures[goal] > own.figures[goal]:
            return mixture
        is_as_good = not self._trials.judge(uniform).inaccuracy or (own.inaccuracy and other.judged_db >= own.judged_db)
        return uniform if is_as_good and other.fits else mixture

    @cached_property
    def _fitting(self) -> Candidate | None:
        """Finds the most accurate candidate with 8-bit activations that is within the budget."""
        return self._last_that_fits(self._candidates.by_size) if self._budget.is_set else self._candidates.by_size[-1]

    def _nearest_misses(self, chosen: Candidate) -> tuple[Candidate, Candidate] | None:
        """Finds the candidates that are just too large and just too coarse, if none is small and accurate enough."""
        trial, candidates = self._trials.tried[chosen], self._candidates
        if trial.over_budget:
            misses = chosen, self._fitting or candidates.by_size[0]
        elif self._budget.is_set and trial.is_too_inaccurate:
            path = self._path(candidates.by_size[-1])
            beyond = [x for x in path if candidates.db(x) >= candidates.db(chosen) + BACKOFFS_DB[0]]
            misses = self._first_promising(beyond) or path[-1], chosen
        else:
            return None
        too_large, _ = (self._trials.estimate(candidate) for candidate in misses)
        return misses if too_large.over_budget else None

    def _path(self, base: Candidate) -> list[Candidate]:
        """Lists ever more accurate candidates: by size as far as `base`, and from there by 16-bit tensors."""
        return self._candidates.by_size[: self._candidates.by_size.index(base)] + self._candidates.widenings(base)

    def _most_accurate(self, base: Candidate) -> Candidate:
        widenings = self._candidates.widenings(base)
        widest = self._last_that_fits(widenings[1:]) if widenings[1:] else None
        if widest and self._measured_db(widest) > self._measured_db(base) and self._trials.judge(widest).fits:
            return widest
        self._trials.judge(base)
        return base

    def _measured_db(self, candidate: Candidate) -> float:
        return self._trials.measure(candidate).fidelity.sqnr_db

    def _cheapest(self, fitting: Candidate | None) -> Candidate | None:
        """Finds the cheapest candidate that is accurate enough. Without `fitting`, it may exceed the budget."""
        base = fitting or self._candidates.by_size[-1]
        plain, too_large = self._path(base), None
        saves_flash = self._spec.goal in ("flash", None)
        for path in [self._candidates.with_wide_tensors(plain), plain] if saves_flash else [plain]:
            if candidate := self._first_accurate(path, None if saves_flash else base):
                if (trial := self._trials.tried[candidate]).fits:
                    return candidate
                too_large = too_large or (None if trial.problem else candidate)
                if not candidate.widened:
                    break
        return None if fitting else too_large

    def _first_accurate(self, path: Sequence[Candidate], usual: Candidate | None) -> Candidate | None:
        """Finds the first candidate that passes, with fewer bits than `usual` only if that serves the goal."""
        for backoff in BACKOFFS_DB:
            if not (candidate := self._first_promising(path)):
                return None
            if usual and usual in path and not candidate.widened and not self._saves(candidate, usual):
                candidate = usual
            if not (trial := self._trials.judge(candidate)).inaccuracy:
                return candidate
            needed = self._candidates.db(candidate) + max(backoff, (self._least_db or 0) + SAFETY_DB - trial.judged_db)
            path = [x for x in path if self._candidates.db(x) >= needed] or [x for x in path[-1:] if x != candidate]
        return None

    def _saves(self, candidate: Candidate, other: Candidate) -> bool:
        """Compares estimates, since fewer bits save cycles or RAM only where fetching weights is the bottleneck."""
        one, two = (self._trials.estimate(x).figures for x in (candidate, other))
        goal = self._spec.goal or "flash"
        return one[goal] < (1 - _LEAST_SAVING) * two[goal] if one and two else bool(one)

    def _first_promising(self, path: Sequence[Candidate]) -> Candidate | None:
        """Finds the first candidate that is accurate enough on calibration samples."""
        if not path:
            return None
        for _ in range(_MOST_MEASUREMENTS):
            candidate = next((x for x in path if self._margin(x) >= 0), path[-1])
            if candidate in self._trials.tried:
                break
            self._trials.measure(candidate)
            if 0 <= self._margin(candidate) < _CLOSE_DB:
                return candidate
        return next((x for x in path if self._margin(x) >= 0), None)

    def _margin(self, candidate: Candidate) -> float:
        """Returns the dB above what the checks demand. An unmeasured candidate gets a cautious prediction."""
        db, tried = self._candidates.db, self._trials.tried
        if not (nearest := min(tried, key=lambda x: (x != candidate, abs(db(x) - db(candidate))), default=None)):
            return db(candidate) - (self._least_db or 0) - SAFETY_DB
        correction = db(candidate) - db(nearest) - _CLOSE_DB / 2 if nearest != candidate else 0
        return self._measured_margin(nearest) + correction

    def _measured_margin(self, candidate: Candidate) -> float:
        fidelity, margins = self._trials.measure(candidate).fidelity, [math.inf]
        if self._least_db is not None:
            margins.append(fidelity.sqnr_db - self._least_db - SAFETY_DB)
        if self._least_db is not None and fidelity.column_db is not None:
            margins.append(fidelity.column_db - min(self._least_column_db, self._least_db) - SAFETY_DB)
        if self._allowed_drop is not None and fidelity.top1_loss:  # which grows with the noise's power
            margins.append(10 * math.log10(max(_SAFE_SHARE * self._allowed_drop, 1e-9) / fidelity.top1_loss))
        return min(margins)

    def _most_bytes(self) -> float:
        built = (trial.program for trial in self._trials.tried.values() if trial.program)
        return self._budget.most_bytes(next(built, None), self._spec.target)

    def _last_that_fits(self, path: Sequence[Candidate]) -> Candidate | None:
        """Follows the predicted sizes as long as size is what exceeds the budget, and otherwise bisects."""
        fits, misses, wrong_guesses = -1, len(path), 0
        for _ in range(_MOST_ESTIMATES):
            limit = self._most_bytes()
            between = range(fits + 1, misses)
            likely = [at for at in between if self._trials.size(path[at]) <= (1 - _CLOSE_IN_SIZE) * limit]
            gain = self._candidates.db(path[likely[-1]]) - self._candidates.db(path[fits]) if likely else 0
            if not between or (fits >= 0 and gain < _CLOSE_DB / 2) or (not likely and path[0].widened):
                break
            halfway = between[len(between) // 2] if fits >= 0 else 0
            at = likely[-1] if likely and wrong_guesses < _MOST_GUESSES else halfway
            if (trial := self._trials.estimate(path[at])).fits:
                fits = at
            else:
                is_too_large = trial.program and trial.program.bytes > self._most_bytes()
                misses, wrong_guesses = at, wrong_guesses + 1 if is_too_large else _MOST_GUESSES
        return path[fits] if fits >= 0 else None

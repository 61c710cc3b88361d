"""Searches for the cheapest widening that clears a finding about accuracy, for a spec that names no scheme.

Noises add, so a candidate's is that of `a16w8` plus a multiple of what the ranking says that it leaves. Each
measurement corrects that multiple. Few are made, since each takes a third of a build's time.
"""

from collections.abc import Sequence
from dataclasses import replace

from qpipe.checks.quantization_error import QuantizationError
from qpipe.facts.precision import PrecisionFacts
from qpipe.pipeline import steps
from qpipe.pipeline.tuner.candidates import Candidate
from qpipe.pipeline.tuner.precision import BACKOFFS_DB, SAFETY_DB, PrecisionSearch
from qpipe.pipeline.tuner.precision_trials import PrecisionTrials

_MOST_MEASUREMENTS = 2
_CAUTION_DB = 1
"""A guess allows for so much more noise than is predicted, since a second one costs more than a few wide tensors."""
_SHORT_DB, _SPARE_DB = 0.75, 3
"""A guess stands if it measures between so much under and so much over what is aimed for."""
_LINEAR_DB = 8
"""A model with less SQNR than this is ruined, and its noises no longer add."""
_WORTHWHILE_DB = 3
"""If 16 bits leave a finding of the same severity, they have to gain this much."""


class WideningSearch(PrecisionSearch):
    def __init__(self, trials: PrecisionTrials) -> None:
        super().__init__(trials)
        self._plain = self._candidates.by_size[-1]
        self._uniform = self._candidates.uniform(self._plain)
        check, build = trials.project.check(QuantizationError), trials.judge(self._plain).build
        outputs = zip(build.need(steps.measure).outputs, build.need(steps.export).outputs, strict=True)
        if self._least_db is not None:
            self._least_db -= min(check.spared_db(*pair) for pair in outputs)

    def run(self) -> PrecisionFacts:
        chosen = wide = self._choose()
        plain, trial = self._trials.tried[self._plain], self._trials.tried[wide]
        # A warning is better than a program that does not fit. With an error, what stands in the way has to be seen.
        if (trial.problem or trial.over_budget) and not (trial.program and plain.is_too_inaccurate):
            chosen = self._plain
        misses = map(self._trials.record, (wide, self._plain)) if trial.over_budget else (None, None)
        return self._facts(chosen, *misses).model_copy(update={"by_need": True})

    def _choose(self) -> Candidate:
        plain, uniform = self._trials.tried[self._plain], self._trials.screen(self._uniform)
        if uniform.inaccuracy:
            is_milder = plain.is_too_inaccurate and not uniform.is_too_inaccurate
            if not is_milder and uniform.judged_db < plain.judged_db + _WORTHWHILE_DB:
                return self._plain
            if not uniform.is_too_inaccurate:
                self._trials.estimate(self._uniform)
            return self._uniform
        with uniform.build.running(steps.estimate):  # which a mixture has to beat
            mixture = self._first_that_clears()
        if mixture and not self._trials.tried[mixture].problem:
            return self._unless_uniform_is_faster(mixture)
        # A mixture may meet a limit of the target's that `a16w8` does not.
        return self._uniform if self._trials.judge(self._uniform).fits else mixture or self._uniform

    def _first_that_clears(self) -> Candidate | None:
        path, rejected = [replace(self._plain, widened=x) for x in range(self._uniform.widened)], self._plain
        # Noises are in units of what the checks allow. Where even `a16w8` has little to spare, it sets the aim.
        aim = max(1, self._noise(self._uniform) * _ratio(SAFETY_DB))
        for backoff in BACKOFFS_DB[:-1]:
            if (trial := self._trials.tried[rejected]).fidelity.sqnr_db > _LINEAR_DB:
                missing = (self._least_db or 0) + SAFETY_DB - trial.judged_db
                aim = min(aim, self._noise(rejected) / _ratio(max(backoff, missing)))
            path = path[path.index(rejected) + 1 :]
            if not (guess := self._first_within(path, aim)):
                break
            if not self._trials.judge(guess).inaccuracy:
                return guess
            path, rejected = path[path.index(guess) :], guess
        return None

    def _first_within(self, path: Sequence[Candidate], aim: float) -> Candidate | None:
        """Gives the cheapest candidate that measures near enough to the aim, or else the best guess at one."""
        best = None
        for _ in range(_MOST_MEASUREMENTS):
            if not (guess := self._guess(path, aim)):
                break
            if (noise := self._noise(guess)) > aim * _ratio(_SHORT_DB):
                path = path[path.index(guess) + 1 :]
            elif noise >= aim / _ratio(_SPARE_DB):
                return guess
            else:
                best, path = guess, path[: path.index(guess)]
        return best or self._guess(path, aim)

    def _guess(self, path: Sequence[Candidate], aim: float) -> Candidate | None:
        return next((x for x in path if self._predicted_noise(x) <= aim), path[-1] if path else None)

    def _noise(self, candidate: Candidate) -> float:
        return _ratio(-min(self._measured_margin(candidate), 200))

    def _predicted_noise(self, candidate: Candidate) -> float:
        left, floor = self._candidates.removable_noise, self._noise(self._uniform)
        known = [x for x, trial in self._trials.tried.items() if left(x) and trial.fidelity.sqnr_db > _LINEAR_DB]
        if not known:
            return floor + left(candidate) * _ratio((self._least_db or 0) + SAFETY_DB + _CAUTION_DB)
        nearest = min(known, key=lambda x: abs(self._candidates.db(x) - self._candidates.db(candidate)))
        return floor + left(candidate) * max(self._noise(nearest) - floor, 0) / left(nearest) * _ratio(_CAUTION_DB)


def _ratio(db: float) -> float:
    return float(10 ** (db / 10))

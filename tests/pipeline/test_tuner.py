"""Checks what the searches for a goal and for a precision have in common."""

from pathlib import Path
from unittest.mock import Mock

import pytest

import qpipe
from qpipe import StageError
from qpipe.facts.precision import Precision, PrecisionFacts
from qpipe.facts.search import GoalChoice, SearchFacts
from qpipe.host.disk import Full
from qpipe.pipeline import project, steps
from qpipe.pipeline.builder import Build
from qpipe.pipeline.reruns import TimeLimit
from qpipe.pipeline.session import Session
from qpipe.pipeline.tuner import Tuner
from qpipe.pipeline.tuner.trials import TrialBuild


def failing(error):
    return TrialBuild(Mock(need=Mock(side_effect=error)))


def test_a_failed_step_counts_against_the_candidate():
    trial = failing(StageError("it does not compile"))
    assert (trial.compile(steps.serialize), trial.problem) == (None, "it does not compile")


@pytest.mark.parametrize("error", [Full, TimeLimit])
def test_a_full_disk_or_a_time_limit_ends_the_search(error):
    with pytest.raises(error):
        failing(error("stop")).compile(steps.serialize)


def test_the_winner_is_another_build_with_the_locked_choices(spec):
    loaded = project.load(spec("cases:quiet_linear", quantizer="auto", goal="ram"))
    precision, goal = Precision(), GoalChoice(disabled=("few-pixels",))
    with Session() as session:
        winner = Tuner(build := Build(loaded, session), precision, goal).tune()
    assert (build.spec, steps.quantize in build.results) == (loaded.spec, False)
    assert (winner.spec.schemes, winner.spec.fixes.disable) == ({"a8w8"}, ["few-pixels"])
    assert (winner.evidence[PrecisionFacts].chosen, winner.evidence[SearchFacts].chosen) == (precision, goal)
    assert winner.results[steps.export] is build.results[steps.export]


def test_a_killed_trial_fails_the_build_and_decides_nothing(build):
    Path("passes.py").write_text(
        "import os, pathlib, signal\n"
        "from qpipe.fixes import Fix\n"
        "class Once(Fix):\n"
        "    name, point = 'once', 'edge'\n"
        "    def apply(self, module, context):\n"
        "        if not (mark := pathlib.Path('killed')).exists():\n"
        "            mark.touch()\n"
        "            os.kill(os.getpid(), signal.SIGKILL)\n"
    )
    with pytest.raises(qpipe.StageError, match="SIGKILL"):
        build(goal="ram", fixes={"enable": ["passes.py:Once"]})

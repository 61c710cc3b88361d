"""Builds, records and announces the trials of a search."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

from qpipe.checks import Check, Finding
from qpipe.checks.budget import Budget
from qpipe.errors import Interruption, StageError
from qpipe.facts import Facts
from qpipe.facts.precision import PrecisionFacts
from qpipe.facts.program import ProgramFacts
from qpipe.facts.search import Figures, SearchFacts
from qpipe.pipeline.builder import Build, SpecChoice
from qpipe.pipeline.graph import Step


@dataclass
class TrialBuild:
    """Holds the build of one candidate, and what it has shown so far."""

    build: Build
    program: ProgramFacts | None = None
    figures: Figures | None = None
    over_budget: float = 0
    problem: str | None = None

    def compile(self, step: Step[ProgramFacts]) -> ProgramFacts | None:
        """Runs a step that makes the program. If the candidate makes it fail, that becomes its problem."""
        try:
            self.program = program = self.build.need(step)
        except Interruption:
            raise  # or chance would decide the search
        except StageError as error:
            self.problem = error.message
            return None
        self.figures = Figures.of(program, self.build.project.spec.target)
        self.over_budget = self.build.project.check(Budget).excess(program, self.build.project.spec.target)
        return program

    def first_error(self, *ignored: type[Check]) -> str | None:
        errors = (x for x in self.build.verdict().findings if x.severity == "error")
        return next((describe(x) for x in errors if all(x.check != check.name for check in ignored)), None)


def describe(finding: Finding) -> str:
    return f"{finding.check}: {finding.message}"


C = TypeVar("C")
T = TypeVar("T", bound=TrialBuild)


class SearchTrials(Generic[C, T]):
    """Keeps a trial for each candidate, in the order tried. Every trial continues from `base`."""

    label: ClassVar[str]
    judges_model: ClassVar[bool]
    """If this is false, a trial's verdict covers its program alone."""

    def __init__(self, base: Build) -> None:
        self.base, self.project, self.spec = base, base.project, base.project.spec
        self.tried: dict[C, T] = {}
        self._builds: dict[str, Build] = {}

    def build(self, choice: SpecChoice) -> Build:
        return self._builds.setdefault(choice.model_dump_json(), self.base.trial(choice, self.judges_model))

    def announce(self, candidate: C, news: str) -> None:
        self.base.session.progress.say(f"{self.label} {list(self.tried).index(candidate) + 1}: {news}")

    def winner(self, found: PrecisionFacts | SearchFacts, goals: Iterable[Step[Facts]]) -> Build:
        return self.base.successor(self.build(found.chosen), found, goals)

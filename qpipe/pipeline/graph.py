"""Defines a step of the pipeline, and works out the order in which steps can run."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar, get_args

from qpipe.checks.budget import Budget
from qpipe.facts import Facts
from qpipe.jobs import Artifact, Job
from qpipe.spec.sections import Spec

F = TypeVar("F", bound=Facts, covariant=True)
Stage = Literal["export", "quantize", "lower", "serialize", "verify"]
STAGES: tuple[Stage, ...] = get_args(Stage)


@dataclass(frozen=True)
class Request:
    """Holds everything that a job is made from, besides its parents' artifacts."""

    spec: Spec
    shim: Artifact
    budget: Budget
    runner_folder: str = ""
    """`verify.command` starts in this folder."""
    dump: bool = False


@dataclass(frozen=True, eq=False)
class Step(Generic[F]):
    name: str
    stage: Stage
    facts: type[F]
    choices: Mapping[str, tuple["Step[Facts]", ...]]
    """This lists the steps that may give each of the job's inputs. The first that is wanted does."""
    wanted: Callable[[Spec], object]
    cached: bool
    make: Callable[..., Job]

    def parents(self, spec: Spec) -> dict[str, "Step[Facts]"]:
        """Maps each of the job's inputs to the step that gives it."""
        first = {name: next((x for x in steps if x.wanted(spec)), None) for name, steps in self.choices.items()}
        return {name: parent for name, parent in first.items() if parent}

    def job(self, request: Request, done: Mapping["Step[Facts]", Artifact]) -> Job:
        """Makes the job, with None for any input whose steps are all unwanted."""
        given = {name: done[parent] for name, parent in self.parents(request.spec).items()}
        return self.make(request, **dict.fromkeys(self.choices) | given)


def step(
    stage: Stage,
    facts: type[F],
    *,
    wanted: Callable[[Spec], object] = lambda _: True,
    cached: bool = True,
    **parents: Step[Any] | tuple[Step[Any], ...],
) -> Callable[[Callable[..., Job]], Step[F]]:
    """Declares a step, on the function that makes its job from a request and from its parents' artifacts."""
    choices = {name: given if isinstance(given, tuple) else (given,) for name, given in parents.items()}
    return lambda make: Step(make.__name__, stage, facts, choices, wanted, cached, make)


def waves(goals: Iterable[Step[Facts]], spec: Spec) -> list[list[Step[Facts]]]:
    """Orders the wanted goals and their ancestors into groups that can run side by side."""
    found: list[list[Step[Facts]]] = []

    def add(step: Step[Facts]) -> None:
        if any(step in wave for wave in found):
            return
        parents = step.parents(spec).values()
        for parent in parents:
            add(parent)
        if not found or any(parent in found[-1] for parent in parents):
            found.append([])
        found[-1].append(step)

    for goal in goals:
        if goal.wanted(spec):
            add(goal)
    return found

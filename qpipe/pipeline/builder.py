"""Take a project through its steps, judging as soon as there is something to judge."""

import dataclasses
import json
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from pathlib import Path

from qpipe.cache import keys, observations
from qpipe.cache.observations import Observation
from qpipe.checks import Evidence, Verdict, judge
from qpipe.errors import Location, QpipeError, UsageError
from qpipe.facts import Facts, Lines, interface
from qpipe.facts.model import ExportFacts, LowerFacts, QuantizeFacts
from qpipe.facts.precision import Precision, PrecisionFacts
from qpipe.facts.search import GoalChoice, SearchFacts
from qpipe.host.client import SERVER
from qpipe.jobs import DUMPS, LINES, LOG, Artifact, Job
from qpipe.pipeline import graph, plan, precision, reruns, search, steps
from qpipe.pipeline.failures import TimeLimit
from qpipe.pipeline.graph import F, Request, Step
from qpipe.pipeline.project import Project
from qpipe.pipeline.session import Cancelled, Result, Session
from qpipe.spec.inputs import FIXED_SIZES_HINT
from qpipe.spec.sections import Spec


class Build:
    """One project on its way to a verdict. With `dump`, its steps keep the graph after each pass."""

    def __init__(
        self,
        project: Project,
        session: Session,
        *,
        strict: bool = False,
        timeout: float | None = None,
        dump: bool = False,
    ) -> None:
        self.project, self.session, self.strict, self.timeout = project, session, strict, timeout
        runner_folder = str(project.tree.nearest(("verify", "command")).folder)
        self.request = Request(project.spec, session.promised_shim, runner_folder, dump)
        self.results: dict[Step[Facts], Result] = {}
        self.evidence = Evidence(self.spec.target, self.spec)
        self.trace_error: QpipeError | None = None
        self.pinned: GoalChoice | None = None
        """What a lock file has chosen for the spec's goal."""
        self.pinned_precision: Precision | None = None
        """And for `scheme: auto`."""
        self.supplied: dict[Step[Facts], Result] = {}
        """The steps that another machine has run for it."""
        self._stopped = threading.Event()
        self._failed: list[tuple[Job, Path]] = []
        self._known_lines: Lines = {}
        self._worked: dict[Step[Facts], float] = {}
        self._first_results: dict[tuple[Step[Facts], Path], Result] = {}
        """Shared with its variants, so that what one of them has just made does not count as cached."""

    @property
    def spec(self) -> Spec:
        """The project's, with all that a lock file or a search has settled so far."""
        return self.request.spec

    def amend(self, spec: Spec) -> None:
        """Before any step has run that the difference would reach."""
        self.request = dataclasses.replace(self.request, spec=spec)

    def run(self) -> Verdict:
        """Reach a verdict, and then make what the spec's `outputs` need."""
        verdict = self.verify()
        if verdict.passed and "bundled" in self.spec.outputs:
            self.need(steps.bundle)
        if verdict.passed and "c-api" in self.spec.outputs and (reason := self.need(steps.self_test).cannot_run):
            self.session.progress.say(f"warning: the C interface has no self-test, because {reason}")
        if steps.serialize in self.results and "html" in self.spec.outputs:
            try:
                self.need(steps.trace)
            except QpipeError as error:  # it only describes the program, so the verdict stands
                self.trace_error = error
                self.session.progress.say(f"warning: report.html has no layers, because {error.message}")
        return verdict

    def verify(self, *, stop_early: bool = True) -> Verdict:
        """A doomed build stops short of the slow lowering. Past it, going on is cheap and gives more evidence."""
        if self.strict and not self.spec.verify.enabled:
            where = self.project.tree.nearest(("verify",)).location
            hint = "a program that has not been run cannot be held to everything; remove one of the two"
            raise UsageError("--strict and `verify: off` exclude each other", hint=hint, location=where)
        try:
            is_settled = self._choose_precision(stop_early) and self._choose_for_goal(stop_early)
            if is_settled and self._run_all(steps.JUDGED, stop_early):
                self.evidence.why_missing = "verification is off"
            else:
                self.evidence.why_missing = "the build stopped at an earlier error"
        finally:
            inputs = {step.name: result.inputs for step, result in self.results.items()}
            if found := self.evidence.get(SearchFacts):
                inputs["search"] = {"question": search.question(self.project), "chosen": found.chosen.model_dump_json()}
            if chosen := self.evidence.get(PrecisionFacts):
                question = precision.question(self.project)
                inputs["precision"] = {"question": question, "chosen": chosen.chosen.model_dump_json()}
            self.session.store.remember(str(self.project.path), inputs)
        return self.verdict()

    def verdict(self) -> Verdict:
        return judge(self.project.checks, self.evidence, self.strict)

    def need(self, step: Step[F]) -> F:
        """A step's facts, running it and its ancestors unless they have run."""
        if step not in self.results:
            for parent in step.parents(self.spec).values():
                self.need(parent)
            self._record(step, self._execute(step))
        return self.results[step].artifact.facts(step.facts, self._lines())

    def job(self, step: Step[Facts]) -> Job:
        done: dict[Step[Facts], Artifact] = {x: self.results[x].artifact for x in step.parents(self.spec).values()}
        return step.job(self.request, done)

    def folder(self, step: Step[Facts]) -> Path:
        """Of a step that has run."""
        return self.results[step].artifact.folder

    def entries(self) -> set[Path]:
        """The folders of all the steps that it has used, in the trials of its searches too."""
        return {folder for _, folder in self._first_results}

    def modules(self) -> Iterator[tuple[Observation, list[Path]]]:
        """The local modules that its steps imported, failed steps too, with the folders that they are named from."""
        for job, folder in (*((self.job(step), self.folder(step)) for step in self.results), *self._failed):
            code_folders = keys.code_folders(job)
            yield from ((seen, code_folders) for seen in observations.load(folder) if seen.kind == "module")

    def _run_all(self, goals: Iterable[Step[Facts]], stop_early: bool) -> bool:
        waves = ([step for step in wave if step not in self.results] for wave in graph.waves(goals, self.spec))
        return all(self._run_wave(wave, stop_early) for wave in waves if wave)

    def _choose_precision(self, stop_early: bool) -> bool:
        """Settle what `scheme: auto` leaves open. Gives whether to go on."""
        if "auto" not in self.spec.schemes:
            return True
        if not self._run_all(steps.BEFORE_QUANTIZING, stop_early):
            return False
        variants: dict[str, Build] = {}

        def variant(choice: Precision) -> Build:
            return variants.setdefault(
                choice.model_dump_json(), self._variant(choice.applied_to(self.spec), informed=True)
            )

        if self.pinned_precision:
            found = PrecisionFacts(chosen=self.pinned_precision, is_locked=True)
        else:
            found = precision.choose(self.project, variant, self.session.progress.say)
        self.evidence.add(found)
        # The search for a goal goes on from the quantized graph.
        self._become(variant(found.chosen), steps.BEFORE_LOWERING if self.spec.goal else steps.JUDGED)
        return not (stop_early and self.spec.goal) or self.verdict().passed

    def _choose_for_goal(self, stop_early: bool) -> bool:
        """Settle what the goal leaves open, once the model is known to be worth it. Gives whether to go on."""
        if not (goal := self.spec.goal):
            return True
        if not self._run_all(steps.BEFORE_LOWERING, stop_early):
            return False
        variants: dict[GoalChoice, Build] = {}

        def variant(choice: GoalChoice) -> Build:
            return variants.setdefault(choice, self._variant(choice.applied_to(self.spec), informed=False))

        if self.pinned:
            found = SearchFacts(goal=goal, chosen=self.pinned)
        else:
            found = search.GoalSearch(self.project, goal, variant, self.session.progress.say).run()
        self.evidence.add(found)
        self._become(variant(found.chosen), steps.JUDGED)
        return True

    def _variant(self, spec: Spec, *, informed: bool) -> "Build":
        """It has this build's results. Unless it is informed of their facts, its verdict is of the program alone."""
        other = Build(self.project, self.session, timeout=self.timeout)
        other.request, other.results = dataclasses.replace(self.request, spec=spec), dict(self.results)
        other._first_results = self._first_results
        if informed:
            for step in self.results:
                other.evidence.add(self.evidence[step.facts])
        return other

    def _become(self, variant: "Build", goals: Iterable[Step[Facts]]) -> None:
        """Take over its spec, and what it has done towards these goals."""
        self.amend(variant.spec)
        for step in chain.from_iterable(graph.waves(goals, self.spec)):
            if step in variant.results and step not in self.results:
                self._record(step, variant.results[step])

    def _run_wave(self, wave: list[Step[Facts]], stop_early: bool) -> bool:
        """Whether to go on. The first step runs here, and the others start beside it."""

        def is_doomed() -> bool:
            return stop_early and steps.lower not in self.results and not self.verdict().passed

        first, *others = wave
        with ThreadPoolExecutor() as threads:
            beside = {step: threads.submit(self._execute, step) for step in others}
            try:
                self.need(first)
                if is_doomed():
                    return False
                for step, future in beside.items():
                    self._record(step, future.result())
            finally:
                self._stopped.set()
                for future in beside.values():
                    with suppress(Cancelled, QpipeError):
                        future.result()
                self._stopped.clear()
        return not (others and is_doomed())

    def _execute(self, step: Step[Facts]) -> Result:
        def watch(seconds: float) -> None:
            self._worked[step] = seconds
            if self._stopped.is_set():
                raise Cancelled
            if self.timeout and sum(list(self._worked.values())) > self.timeout:
                raise TimeLimit(f"it passed the time limit of {self.timeout:g} s")

        if step in self.supplied:
            return self.supplied[step]
        job, files = self.job(step), reruns.declared(self.spec)
        try:
            result = self.session.run(
                job, step.stage, name=step.name, keep=step.cached, watch=watch, before=self._get_ready, declared=files
            )
        except QpipeError as error:
            if error.folder:
                self._failed.append((job, error.folder))
            if error.call and (place := self._lines().get(error.call)) and place[0]:
                error.location = Location(str(place[0]), int(place[1]))
            self.project.locate(error)
            raise
        return self._first_results.setdefault((step, result.artifact.folder), result)

    def _get_ready(self, job: reruns.Keyed) -> None:
        """Start on what the later steps need, unless they may all be cached."""
        if job.always_runs and self._may_be_idle():
            return
        if self.spec.verify.enabled and self.spec.target.family.needs_shim:
            self.session.shim()  # before any work, which a missing compiler would waste
        SERVER.start(target=self.spec.target.kind)

    def _may_be_idle(self) -> bool:
        if self.session.may_be_idle is None:
            SERVER.start(backends=False)  # which loads torch meanwhile
            self.session.may_be_idle = self.session.has_remote or plan.is_up_to_date(self.project, self.session.store)
        return self.session.may_be_idle

    def _lines(self) -> Lines:
        """Those of the model as it is now, whichever edit of it the later steps ran on."""
        if not self._known_lines and steps.export in self.results:
            self._known_lines = json.loads((self.folder(steps.export) / LINES).read_bytes())
        return self._known_lines

    def _record(self, step: Step[Facts], result: Result) -> None:
        self.results[step] = result
        self.evidence.add(facts := result.artifact.facts(step.facts, self._lines()))
        if isinstance(facts, QuantizeFacts | LowerFacts):
            self.session.progress.log(_declines(facts))
        if isinstance(facts, ExportFacts):
            self._require_fit(facts)

    def _require_fit(self, model: ExportFacts) -> None:
        """What the spec could not be held to before the model was known."""
        if self.spec.needs_calibration and not (model.quantized or self.spec.data.calibration):
            hint = "the exported program is float; add `data: {calibration: samples.npz}`"
            raise UsageError("quantizing needs calibration data", hint=hint, location=self.project.tree.location)
        try:
            if model.quantized and "auto" in self.spec.schemes:
                hint = "say what it was quantized with, such as a8w8"
                raise UsageError("the model is quantized already", hint=hint, key=("quantizer", "scheme"))
            if model.varies and not self.spec.target.kind.sizes_may_vary:
                message = f"{self.spec.model.source} has dynamic shapes, and {self.spec.target.name} has fixed sizes"
                raise UsageError(message, hint=f"under model.inputs, {FIXED_SIZES_HINT}", key=("model", "source"))
            interface.wanted(model, self.spec.ports)
        except UsageError as error:
            self.project.locate(error)
            raise

    def log(self, error: QpipeError | None = None) -> str:
        """Each step's output, and that of the step that failed."""
        parts = []
        for step in self.results:
            if (log := self.folder(step) / LOG).exists():
                parts += [f"== {step.name}\n", log.read_text(errors="replace"), _declines(self.evidence[step.facts])]
        if error := error or self.trace_error:
            parts.append(f"== {error.stage}\n{error.log}")
        return "".join(parts)

    def dumps(self, error: QpipeError | None = None) -> list[Path]:
        """The graph after each pass, in order, as far as the build got."""
        folders = [*map(self.folder, self.results), *([error.folder] if error and error.folder else [])]
        return [file for folder in folders for file in sorted(folder.glob(f"{DUMPS}/*"))]


def _declines(facts: Facts) -> str:
    return (
        "".join(f"{decline}\n" for decline in facts.declines) if isinstance(facts, QuantizeFacts | LowerFacts) else ""
    )

"""Takes one spec through its steps, and judges it as soon as there are facts to judge."""

import functools
import json
import threading
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import KW_ONLY, dataclass, field, replace
from itertools import chain
from pathlib import Path

from qpipe.cache import keys, observations
from qpipe.cache.observations import Observation
from qpipe.checks import Evidence, Verdict, is_about_precision, judge
from qpipe.checks.budget import Budget
from qpipe.errors import Location, QpipeError, UsageError
from qpipe.facts import Facts, Lines, interface
from qpipe.facts.model import ExportFacts, LowerFacts, QuantizeFacts
from qpipe.facts.precision import Precision, PrecisionFacts
from qpipe.facts.program import ProgramFacts
from qpipe.facts.search import GoalChoice
from qpipe.host.client import SERVER
from qpipe.jobs import DUMPS, LINES, LOG, Artifact, Job
from qpipe.pipeline import graph, plan, reruns, steps
from qpipe.pipeline.graph import F, Request, Step
from qpipe.pipeline.project import Project
from qpipe.pipeline.session import Cancelled, Result, Session
from qpipe.spec.inputs import FIXED_SIZES_HINT
from qpipe.spec.sections import Spec

SpecChoice = Precision | GoalChoice


@dataclass(eq=False)
class Build:
    """Runs the steps of one spec, which never changes. The tuner tries a choice by making another build."""

    project: Project
    session: Session
    _: KW_ONLY
    strict: bool = False
    stop_early: bool = True
    """A failed check then stops the build before the slow lowering. After that, more evidence comes cheaply."""
    timeout: float | None = None
    dump: bool = False
    """If this is set, the steps keep the graph after each pass."""
    supplied: Mapping[Step[Facts], Result] = field(default_factory=dict)
    """Another machine has run these steps."""
    choices: tuple[SpecChoice, ...] = ()
    """These settle what the project's spec leaves open."""
    _shared_results: dict[tuple[Step[Facts], Path], Result] = field(default_factory=dict)
    """All builds of one tuning get the first result of a job, so work that a trial did never counts as cached."""
    _shared_jobs: dict[Path, Job] = field(default_factory=dict)
    """This holds every job of the tuning by its folder, failed ones too."""

    def __post_init__(self) -> None:
        spec = functools.reduce(lambda spec, choice: choice.applied_to(spec), self.choices, self.project.spec)
        runner_folder = str(self.project.tree.nearest(("verify", "command")).folder)
        self._request = Request(spec, self.session.promised_shim, self.project.check(Budget), runner_folder, self.dump)
        self.results: dict[Step[Facts], Result] = {}
        self.evidence = Evidence(self.project.spec.target, self.project.spec)
        self.trace_error: QpipeError | None = None
        self._has_stopped = False
        self._cancelled = threading.Event()
        self._known_lines: Lines = {}
        self._seconds: dict[Step[Facts], float] = {}

    @property
    def spec(self) -> Spec:
        return self._request.spec

    def trial(self, choice: SpecChoice, with_evidence: bool) -> "Build":
        """Makes a build that goes on from this one's results with one more choice, and has a time limit of its own."""
        trial = replace(self, choices=(*self.choices, choice), strict=False)
        trial._inherit(self, with_evidence)
        return trial

    def successor(self, trial: "Build", found: Facts, goals: Iterable[Step[Facts]]) -> "Build":
        """Makes the build that takes this one's place, with the winning trial's spec and its work towards `goals`."""
        winner = replace(self, choices=trial.choices)
        winner._inherit(self, with_evidence=True)
        winner._seconds |= self._seconds
        winner.evidence.add(found)
        for step in chain.from_iterable(graph.waves(goals, winner.spec)):
            if step in trial.results and step not in winner.results:
                winner._record(step, trial.results[step])
        winner._has_stopped = winner._is_doomed()
        return winner

    def back_at(self, goals: Iterable[Step[Facts]]) -> "Build":
        """Makes a copy that has run only these goals and their ancestors."""
        earlier = replace(self)
        for step in chain.from_iterable(graph.waves(goals, self.spec)):
            earlier._record(step, self.results[step])
        return earlier

    def _inherit(self, base: "Build", with_evidence: bool) -> None:
        self.results |= base.results
        kinds: list[type[Facts]] = [*(step.facts for step in base.results), PrecisionFacts]
        for kind in kinds:
            if with_evidence and (facts := base.evidence.get(kind)):
                self.evidence.add(facts)

    def run(self) -> Verdict:
        """Reaches a verdict, and then makes what the spec's `outputs` need."""
        verdict = self._explained(self.verify())
        if verdict.passed and "bundled" in self.spec.outputs:
            self.need(steps.bundle)
        if verdict.passed and self.spec.has_c_api and (reason := self.need(steps.self_test).cannot_run):
            self.session.progress.say(f"warning: the C interface has no self-test, because {reason}")
        if steps.serialize in self.results and "html" in self.spec.outputs:
            try:
                self.need(steps.trace)
            except QpipeError as error:  # it only describes the program, so the verdict stands
                self.trace_error = error
                self.session.progress.say(f"warning: report.html has no layers, because {error.message}")
        return verdict

    def _explained(self, verdict: Verdict) -> Verdict:
        """Gathers what explains the findings. Neither a healthy build nor the trial of a search pays for that."""
        wanted: list[Step[Facts]] = []
        is_inaccurate = any(map(is_about_precision, verdict.findings))
        if is_inaccurate and self.spec.quantization and not self.evidence[ExportFacts].quantized:
            wanted.append(steps.diagnose)
        program = self.evidence.get(ProgramFacts)
        if program and program.estimates and self.project.check(Budget).lacks_ram(program, self.spec.target):
            wanted.append(steps.scratch)
        for step in wanted:
            try:
                self.need(step)
            except QpipeError as error:  # it only explains, so the verdict stands
                self.trace_error = error
                self.session.progress.say(f"warning: the findings name no layers, because {error.message}")
        return self.verdict() if wanted else verdict

    def on_the_board(self, verdict: Verdict) -> Verdict:
        """Adds the board's answers to a verdict. A board holds one program, so no trial gets here."""
        if not (verdict.passed and steps.validate.wanted(self.spec)):
            return verdict
        self.need(steps.validate)
        return self.verdict()

    def verify(self) -> Verdict:
        try:
            is_complete = self.advance(steps.JUDGED)
        finally:
            self.remember()
        self.evidence.why_missing = "verification is off" if is_complete else "the build stopped at an earlier error"
        return self.verdict()

    def advance(self, goals: Iterable[Step[Facts]]) -> bool:
        """Runs the wanted goals and their ancestors, and returns whether the build may go on."""
        for wave in graph.waves(goals, self.spec):
            if not self._has_stopped and (left := [step for step in wave if step not in self.results]):
                self._run_wave(left)
                self._has_stopped = self._is_doomed()
        self._has_stopped = self._has_stopped or self._is_doomed()  # a trial may have run every step
        return not self._has_stopped

    def remember(self) -> None:
        plan.remember(self.project, self.session.store, self.results, self.evidence)

    def verdict(self) -> Verdict:
        return judge(self.project.checks, self.evidence, self.strict)

    def need(self, step: Step[F]) -> F:
        """Returns a step's facts, after running it and its ancestors unless they have run."""
        if step not in self.results:
            for parent in step.parents(self.spec).values():
                self.need(parent)
            self._record(step, self._execute(step))
        return self.results[step].artifact.facts(step.facts, self._lines())

    @contextmanager
    def running(self, step: Step[Facts]) -> Iterator[None]:
        """Runs a step beside other builds' work. If it fails, it fails again when it is needed."""
        with ThreadPoolExecutor() as threads:
            future = threads.submit(self.need, step)
            try:
                yield
            except BaseException:
                self._cancelled.set()
                raise
            with suppress(QpipeError):
                future.result()

    def job(self, step: Step[Facts]) -> Job:
        done: dict[Step[Facts], Artifact] = {x: self.results[x].artifact for x in step.parents(self.spec).values()}
        try:
            return step.job(self._request, done)
        except QpipeError as error:
            self.project.locate(error)
            raise

    def folder(self, step: Step[Facts]) -> Path:
        return self.results[step].artifact.folder

    def entries(self) -> set[Path]:
        """Returns the cache entries that this build and the others of its tuning have used."""
        return {folder for _, folder in self._shared_results}

    def modules(self) -> Iterator[tuple[Observation, list[Path]]]:
        """Yields each module that the user's code imported, with the folders that its path is relative to."""
        for folder, job in self._shared_jobs.items():
            code_folders = keys.code_folders(job)
            yield from ((seen, code_folders) for seen in observations.load(folder) if seen.kind == "module")

    def imported_files(self) -> list[Path]:
        """Lists the modules that the user's code imported, except those of installed packages."""
        return [seen.file(folders) for seen, folders in self.modules() if seen.folder is not None]

    def _is_doomed(self) -> bool:
        return self.stop_early and steps.lower not in self.results and not self.verdict().passed

    def _run_wave(self, wave: list[Step[Facts]]) -> None:
        """Runs the steps side by side, and cancels the others if the first one dooms the build."""
        first, *others = wave
        with ThreadPoolExecutor() as threads:
            beside = {step: threads.submit(self._execute, step) for step in others}
            try:
                self.need(first)
                if others and not self._is_doomed():
                    for step, future in beside.items():
                        self._record(step, future.result())
            finally:
                self._cancelled.set()
                for future in beside.values():
                    with suppress(Cancelled, QpipeError):
                        future.result()
                self._cancelled.clear()

    def _execute(self, step: Step[Facts]) -> Result:
        def watch(seconds: float) -> None:
            self._seconds[step] = seconds
            if self._cancelled.is_set():
                raise Cancelled
            if self.timeout and sum(list(self._seconds.values())) > self.timeout:
                raise reruns.TimeLimit(f"it passed the time limit of {self.timeout:g} s")

        if step in self.supplied:
            return self.supplied[step]
        job, files = self.job(step), reruns.declared(self.spec)
        try:
            result = self.session.run(
                job, step.stage, name=step.name, keep=step.cached, watch=watch, before=self._get_ready, declared=files
            )
        except QpipeError as error:
            if error.folder:
                self._shared_jobs[error.folder] = job
            if error.call and (place := self._lines().get(error.call)) and place[0]:
                error.location = Location(str(place[0]), int(place[1]))
            self.project.locate(error)
            raise
        self._shared_jobs[result.artifact.folder] = job
        return self._shared_results.setdefault((step, result.artifact.folder), result)

    def _get_ready(self, job: reruns.Keyed) -> None:
        """Starts the shim's compiler and the worker's backends, unless all later steps may be cached."""
        if job.always_runs and self._may_be_idle():
            return
        if self.spec.verify.enabled and self.spec.target.family.needs_shim:
            self.session.shim()  # before any work, which a missing compiler would waste
        SERVER.start(target=self.spec.target.kind)

    def _may_be_idle(self) -> bool:
        if self.session.may_be_idle is None:
            SERVER.start(backends=False)  # which loads torch meanwhile
            self.session.may_be_idle = bool(self.session.remote or plan.is_up_to_date(self.project, self.session.store))
        return self.session.may_be_idle

    def _lines(self) -> Lines:
        """Returns the model's current source lines, even if later steps were cached for an earlier edit."""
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
        """Validates the parts of the spec that depend on the exported model."""
        if self.spec.needs_calibration and not (model.quantized or self.spec.data.calibration):
            hint = "the model in that file is float; add `data: {calibration: samples.npz}`"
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
        """Joins the output of each step, and of the one that failed."""
        parts = []
        for step in self.results:
            if (log := self.folder(step) / LOG).exists():
                parts += [f"== {step.name}\n", log.read_text(errors="replace"), _declines(self.evidence[step.facts])]
        if error := error or self.trace_error:
            parts.append(f"== {error.stage}\n{error.log}")
        return "".join(parts)

    def dumps(self, error: QpipeError | None = None) -> list[Path]:
        """Lists the files of the graph after each pass, in order, as far as the build got."""
        folders = [*map(self.folder, self.results), *([error.folder] if error and error.folder else [])]
        return [file for folder in folders for file in sorted(folder.glob(f"{DUMPS}/*"))]


def _declines(facts: Facts) -> str:
    return (
        "".join(f"{decline}\n" for decline in facts.declines) if isinstance(facts, QuantizeFacts | LowerFacts) else ""
    )

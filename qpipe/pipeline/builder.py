"""Take a project through its steps, judging as soon as there is something to judge."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from qpipe.checks import Evidence, Verdict, judge
from qpipe.errors import QpipeError, StageError, UsageError
from qpipe.facts.model import ExportFacts
from qpipe.jobs import LOG, Artifact
from qpipe.pipeline.project import Project
from qpipe.pipeline.session import Cancelled, Session, Step
from qpipe.pipeline.steps import STEPS, Steps


class Build:
    """One project on its way to a verdict."""

    def __init__(
        self, project: Project, session: Session, *, strict: bool = False, timeout: float | None = None
    ) -> None:
        self.project, self.session, self.strict, self.timeout = project, session, strict, timeout
        self.spec = project.spec
        self.steps: dict[str, Step] = {}
        self.artifacts: dict[str, Artifact] = {}
        self.evidence = Evidence(self.spec.target, self.spec)
        command = project.tree.nearest(("verify", "command"))
        self.jobs = Steps(self.spec, self.artifacts, str(command.folder))
        self._stopped = threading.Event()
        self._worked: dict[str, float] = {}

    def run(self, *, stop_early: bool = True) -> Verdict:
        """A doomed build stops short of the slow lowering. Past it, going on is cheap and gives more evidence."""
        if self.spec.verify.enabled and self.spec.target.family.needs_shim:
            self.artifacts["shim"] = self.session.shim()
        try:
            for phase in self.jobs.phases():
                if self._phase(phase, stop_early and "lower" not in self.steps):
                    self.evidence.why_missing = "the build stopped at an earlier error"
                    break
            else:
                self.evidence.why_missing = "verification is off"
        finally:
            self.session.store.remember(
                str(self.project.path), {name: step.inputs for name, step in self.steps.items()}
            )
        return self.verdict()

    def verdict(self) -> Verdict:
        return judge(self.project.checks, self.evidence, self.strict)

    def _phase(self, names: list[str], may_stop: bool) -> bool:
        """Whether the build is doomed. The first step runs here, and the others start beside it."""
        first, *others = names
        with ThreadPoolExecutor() as threads:
            beside = [threads.submit(self._execute, name) for name in others]
            try:
                self.need(first)
                if may_stop and not self.verdict().passed:
                    return True
                for name, future in zip(others, beside, strict=True):
                    self._record(name, future.result())
            finally:
                self._stopped.set()
                for future in beside:
                    with suppress(Cancelled, QpipeError):
                        future.result()
                self._stopped.clear()
        return may_stop and bool(others) and "lower" not in names and not self.verdict().passed

    def need(self, name: str) -> Artifact:
        """A step's files, running it unless it has run."""
        if name in ("trace", "bundle") and "shim" not in self.artifacts and self.spec.target.family.needs_shim:
            self.artifacts["shim"] = self.session.shim()
        if name not in self.steps:
            self._record(name, self._execute(name))
        return self.artifacts[name]

    def _execute(self, name: str) -> Step:
        def watch(seconds: float) -> None:
            self._worked[name] = seconds
            if self._stopped.is_set():
                raise Cancelled
            if self.timeout and sum(list(self._worked.values())) > self.timeout:
                raise TimeLimit(f"it passed the time limit of {self.timeout:g} s")

        try:
            # A board may answer differently tomorrow, so the user's runner is asked every time.
            return self.session.run(self.jobs.job(name), STEPS[name].stage, keep=name != "runner", watch=watch)
        except QpipeError as error:
            self.project.locate(error)
            raise

    def _record(self, name: str, step: Step) -> None:
        self.steps[name], self.artifacts[name] = step, step.artifact
        self.evidence.add(facts := step.artifact.facts(STEPS[name].facts))
        if (
            isinstance(facts, ExportFacts)
            and self.spec.quantization
            and not (facts.quantized or self.spec.data.calibration)
        ):
            hint = "the exported program is float; add `data: {calibration: samples.npz}`"
            raise UsageError("quantizing needs calibration data", hint=hint, location=self.project.tree.location)

    def log(self) -> str:
        logs = {name: step.artifact.folder / LOG for name, step in self.steps.items()}
        return "".join(f"== {name}\n{log.read_text(errors='replace')}" for name, log in logs.items() if log.exists())


class TimeLimit(StageError):
    """A sweep's trial took too long."""

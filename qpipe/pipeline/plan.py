"""Says what a build would run, and why, without running it."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import chain

from qpipe.cache import keys
from qpipe.cache.store import Store
from qpipe.checks import Evidence
from qpipe.checks.budget import Budget
from qpipe.errors import QpipeError
from qpipe.facts import Facts
from qpipe.facts.precision import Precision, PrecisionFacts
from qpipe.facts.search import GoalChoice, SearchFacts
from qpipe.jobs import Artifact
from qpipe.pipeline import graph, reruns, steps
from qpipe.pipeline.graph import STAGES, Request, Step
from qpipe.pipeline.project import Project
from qpipe.pipeline.session import Result, look_again, shim_key

ALWAYS = "runs in every command"
_SPEC_KEYS = {
    "profile": "target",
    "compiler": "target",
    **dict.fromkeys(("core", "isa"), "target"),
    **dict.fromkeys(("c_compiler", "compiler_version"), "firmware.compiler"),
    "naming": "name",
    "qemu": "QEMU",
    "npu": "target",
    "streams": "the command streams",
    **dict.fromkeys(("most_ram", "most_total_ram"), "checks.budget"),
    "io": "quantizer.io",
    "metric": "verify.metric",
    "keep_on_cpu": "partitioner.keep_on_cpu",
    "etrecord": "outputs",
    "program": "the program",
    "samples": "the data",
    "probe": "what the streams are compared on",
    "shim": "verify",
    "depends": "model.depends",
    "baseline": "the float model's outputs",
    "ranges": "the calibration",
    "recovery": "the recovered weights",
    "feeds": "interface.outputs",
    "mode": "quantizer.recover",
    "overlay": "firmware.overlay",
    "constant_methods": "firmware.constant_methods",
    "dump": "--dump-graphs",
}
"""A job's fields are named like the keys of the spec, except for these."""


class PlannedStage(Facts):
    name: str
    cached: bool
    reasons: list[str]


def plan(project: Project, cache: Store) -> list[PlannedStage]:
    """Plans each stage, on the assumption that the user's code gives what it gave last time."""
    look_again()
    reasons = _reasons(project, cache)
    return [
        PlannedStage(name=stage, cached=not reasons[stage], reasons=list(dict.fromkeys(reasons[stage])))
        for stage in STAGES
        if stage in reasons
    ]


def is_up_to_date(project: Project, cache: Store) -> bool:
    """Tells whether only the user's code has to run, provided that it gives what it gave last time."""
    with suppress(QpipeError):  # which the step that it concerns will report
        return all(why.endswith(ALWAYS) for why in chain.from_iterable(_reasons(project, cache).values()))
    return False


def remember(project: Project, cache: Store, results: Mapping[Step[Facts], Result], evidence: Evidence) -> None:
    """Stores a build's inputs and choices, for the next plan to compare with."""
    last = {step.name: result.inputs for step, result in results.items()}
    if search := evidence.get(SearchFacts):
        last["search"] = {"question": _goal_question(project), "chosen": search.chosen.model_dump_json()}
    if precision := evidence.get(PrecisionFacts):
        last["precision"] = {"question": _precision_question(project), "chosen": precision.chosen.model_dump_json()}
    cache.remember(str(project.path), last)


def _goal_question(project: Project) -> str:
    """Digests everything but the quantized model that decides the choice for a goal."""
    sections = {"goal", "target", "methods", "interface", "fixes", "firmware", "partitioner"}
    return keys.digest([project.spec.model_dump(mode="json", include=sections), project.check(Budget).model_dump()])


def _precision_question(project: Project) -> str:
    """Digests everything but the model and its samples that decides the choice of a precision."""
    asked = project.spec.model_dump(mode="json", include={"quantizer", "verify"})
    return keys.digest([_goal_question(project), asked, [check.model_dump() for check in project.checks]])


def _reasons(project: Project, cache: Store) -> dict[str, list[str]]:
    """Lists the reasons why each stage has to run."""
    last, done = cache.recall(str(project.path)), dict[Step[Facts], Artifact]()
    spec, reasons = project.spec, dict[str, list[str]]()
    is_open = "auto" in spec.schemes or spec.widens_by_need
    if is_open and last.get("precision", {}).get("question") == _precision_question(project):
        spec = Precision.model_validate_json(last["precision"]["chosen"]).applied_to(spec)
    elif "auto" in spec.schemes:
        spec, reasons["quantize"] = Precision.plain(spec).applied_to(spec), ["the search for a precision runs"]
    if spec.goal and last.get("search", {}).get("question") == _goal_question(project):
        spec = GoalChoice.model_validate_json(last["search"]["chosen"]).applied_to(spec)
    elif spec.goal:
        reasons["serialize"] = [f"the search for the least {spec.goal} runs"]
    request = Request(spec, Artifact(cache.root, shim_key()), project.check(Budget))
    for step in chain.from_iterable(graph.waves(steps.JUDGED, project.spec)):
        why = reasons.setdefault(step.stage, [])
        if waiting := [parent.stage for parent in step.parents(project.spec).values() if parent not in done]:
            earlier = [stage for stage in STAGES[: STAGES.index(step.stage)] if stage in waiting]
            why += [f"{stage} runs" for stage in earlier[-1:]]
            continue
        job = step.job(request, done)
        keyed = reruns.keyed(job, reruns.declared(spec))
        if not step.cached:
            why.append("verify.command runs every time")
        elif found := cache.find(keyed.key, keyed.folders):
            done[step] = found
            why += [f"{code} {ALWAYS}" for code in keys.user_code(job) if keyed.always_runs]
        elif changes := cache.changes(keyed.key, keyed.folders):
            why += changes
        else:
            why += _changes(step.name, keyed.inputs, last.get(step.name))
    if steps.validate.wanted(spec):
        reasons["verify"].append("the board on verify.port is asked every time")
    return reasons


def _changes(step: str, inputs: dict[str, str], last: dict[str, str] | None) -> list[str]:
    if last is None:
        return ["it has not been built yet"]
    changed = [name for name in inputs | last if inputs.get(name) != last.get(name)]
    if "surroundings" in changed:
        return ["Python, a plugin or QPIPE_SPEED_UPS changed"]

    def spelled(name: str) -> str:
        head, dot, rest = name.replace('"', "").partition(".")
        if head == "data":  # a name that has its role already is of a file that hermetic code may read
            return name if rest.startswith(("calibration.", "evaluation.")) else f"data.{step}{dot}{rest}"
        if head == "profile" and rest.startswith(("words", "capabilities")):
            return "target"
        return head if head == "fixes" else _SPEC_KEYS.get(head, head) + dot + rest.replace("accelerator", "name")

    return [f"{spelled(name)} changed" for name in changed] or ["its cache entry is gone"]

"""Say what a build would run, and why, without running it."""

from qpipe.cache import keys, store
from qpipe.cache.store import Store
from qpipe.facts import Facts
from qpipe.jobs import Artifact
from qpipe.pipeline.project import Project
from qpipe.pipeline.session import key_of, shim_key
from qpipe.pipeline.steps import STAGES, STEPS, Steps


class PlannedStage(Facts):
    name: str
    cached: bool
    reasons: list[str]


def plan(project: Project, cache: Store) -> list[PlannedStage]:
    done = {"shim": Artifact(cache.root, shim_key())} if project.spec.target.family.needs_shim else {}
    steps, last = Steps(project.spec, done, ""), cache.recall(str(project.path))
    reasons: dict[str, list[str]] = {}
    for name in (name for phase in steps.phases() for name in phase):
        why = reasons.setdefault(STEPS[name].stage, [])
        try:
            job = steps.job(name)
        except KeyError as missing:
            if (stage := STEPS[missing.args[0]].stage) != STEPS[name].stage:
                why.append(f"{stage} runs")
            continue
        inputs, folders = keys.describe(job), keys.code_folders(job)
        if name == "runner":
            why.append("verify.command runs every time")
        elif found := cache.find(key_of(job, inputs), folders):
            done[name] = found
        elif entry := next(cache.candidates(key_of(job, inputs)), None):
            why += [f"{seen.name} changed" for seen in store.observations(entry) if not seen.holds(folders)]
        else:
            why += _changes(name, inputs, last.get(name))
    return [
        PlannedStage(name=stage, cached=not reasons[stage], reasons=list(dict.fromkeys(reasons[stage])))
        for stage in STAGES
        if stage in reasons
    ]


def _changes(step: str, inputs: dict[str, str], last: dict[str, str] | None) -> list[str]:
    if last is None:
        return ["it has not been built yet"]
    changed = [name for name in inputs | last if inputs.get(name) != last.get(name)]
    if "toolchain" in changed:
        return ["qpipe or an installed package changed"]
    # A job's fields are named as the spec's are, but for these.
    spec_names = {
        "data": f"data.{step}",
        "profile": "target",
        "vela": "target",
        "io": "quantizer.io",
        "metric": "verify.metric",
    }
    spec_names |= {
        "keep_on_cpu": "partitioner.keep_on_cpu",
        "etrecord": "outputs",
        "program": "the program",
        "samples": "the data",
        "probe": "what the streams are compared on",
        "shim": "verify",
    }

    def spelled(name: str) -> str:
        head, dot, rest = name.partition(".")
        if head == "profile" and rest.startswith(("words", "capabilities")):
            return "target"
        return head if head == "fixes" else spec_names.get(head, head) + dot + rest.replace("accelerator", "name")

    return [f"{spelled(name)} changed" for name in changed] or ["its cache entry is gone"]

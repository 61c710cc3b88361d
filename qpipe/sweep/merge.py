"""Joins the shards of a sweep."""

from pathlib import Path

from qpipe.errors import UsageError, listing
from qpipe.outputs.folder import Folder
from qpipe.sweep import tables
from qpipe.sweep.results import RESULTS, SweepResult, Trial
from qpipe.sweep.runner import trial_folder
from qpipe.sweep.trial import SPEC


def merge(paths: list[Path], out: Path) -> SweepResult:
    shards = [(SweepResult.read(path), path if path.is_dir() else path.parent) for path in paths]
    first = shards[0][0]
    count = first.shard[1] if first.shard else 1
    for shard, home in shards:
        if shard.digest != first.digest or (shard.shard or (1, 1))[1] != count:
            raise UsageError(f"{home} is not a shard of the same sweep as {shards[0][1]}")
        if shard.status == "interrupted":
            raise UsageError(f"{home} was interrupted", hint="run that shard again")
    have = [(shard.shard or (1, 1))[0] for shard, _ in shards]
    if missing := [f"{index}/{count}" for index in range(1, count + 1) if index not in have]:
        raise UsageError(
            f"the shards {listing(missing)} are missing", hint="a Pareto front of part of a sweep would mislead"
        )
    if len(have) > count:
        raise UsageError("a shard is given twice")
    Folder(out, RESULTS).require_free(tables.FILES)
    trials = [_moved(trial, shard, home, out) for shard, home in shards for trial in shard.trials]
    result = first.model_copy(update={"folder": str(out), "shard": None}).with_trials(trials)
    tables.write(result)
    return result


def _moved(trial: Trial, shard: SweepResult, home: Path, out: Path) -> Trial:
    """Copies a trial's files to `out`. If a CI job has kept only the results, the trial's paths stay as they were."""
    source, target = trial_folder(home, trial.number), trial_folder(out, trial.number)
    if not (source / SPEC).is_file():
        return trial
    files = (file for file in sorted(source.rglob("*")) if file.is_file() and not file.name.startswith(".qpipe"))
    Folder(target).write({file.relative_to(source).as_posix(): file.read_bytes() for file in files})
    pte = trial.pte and trial.pte.model_copy(update={"path": str(out / Path(trial.pte.path).relative_to(shard.folder))})
    return trial.model_copy(update={"spec": str(target / SPEC), "pte": pte})

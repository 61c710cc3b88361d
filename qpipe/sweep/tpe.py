"""Chooses trials with Optuna's tree-structured Parzen estimator."""

from collections.abc import Callable

from qpipe.errors import ToolError
from qpipe.sweep.results import Trial, costs
from qpipe.sweep.space import Point, Space

_BATCH = 4
"""This is fixed, so that any number of cores chooses the same trials, and a resumed sweep finds them cached."""


def search(space: Space, build: Callable[[list[Point]], list[Trial]]) -> None:
    try:
        import optuna
    except ModuleNotFoundError:
        raise ToolError("a tpe search needs Optuna", hint="install qpipe with its `optuna` extra") from None
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    spec, unseen = space.spec, space.shuffled()
    sampler = optuna.samplers.TPESampler(
        seed=spec.search.seed, n_startup_trials=max(_BATCH, min(10, spec.search.trials // 3))
    )
    study = optuna.create_study(sampler=sampler, directions=["minimize"] * len(spec.objectives))
    choices = {
        axis: optuna.distributions.CategoricalDistribution(range(len(values))) for axis, values in spec.axes.items()
    }
    tried: set[int] = set()

    def propose() -> Point | None:
        """Returns the estimator's choice, or any new point once it offers only repeats and invalid ones."""
        for _ in range(10):
            study.tell(asked := study.ask(choices), state=optuna.trial.TrialState.FAIL)  # what counts is added below
            point = space.point(space.number([asked.params[axis] for axis in spec.axes]))
            if point and point.project and point.number not in tried:
                return point
        return next((point for point in unseen if point.number not in tried), None)

    while True:
        batch: list[Point] = []
        while len(batch) < _BATCH and len(tried) < spec.search.trials and (point := propose()):
            tried.add(point.number)
            batch.append(point)
        if not batch:
            return
        for trial in build(batch):
            params = {axis: values.index(trial.params[axis]) for axis, values in spec.axes.items()}
            values = [min(cost, 1e30) for cost in costs(trial, spec.objectives)]
            study.add_trial(optuna.trial.create_trial(params=params, distributions=choices, values=values))

"""Builds the zoo's models for sound, and compares their programs with them."""

from pathlib import Path

import numpy as np
import torch
import yaml

import qpipe
from tests.support import ZOO, run, zoo


def listening(name, target, args=None, **keys):
    def data(count, seed):
        arguments = {"model": f"sounds:{name}", "count": count, "seed": seed, "args": args}
        return {"source": f"{ZOO}/sounds.py:sounds", "args": arguments}

    model = {"source": f"{ZOO}/sounds.py:{name}", "args": args or {}, "hermetic": True}
    spec = {"qpipe": 1, "model": model, "data": {"calibration": data(32, 1), "evaluation": data(12, 2)}}
    Path("model.yaml").write_text(yaml.safe_dump(spec | {"target": target} | keys))
    return qpipe.build("model.yaml")


def on_new_sounds(report, name, **args):
    """Gives each output of the module itself, and of the shipped program."""
    module, _ = getattr(zoo("sounds"), name)(**args)
    sounds = [x for (x,) in zoo("sounds").sounds(f"sounds:{name}", 40, 3, args)]
    with torch.no_grad():
        results = [torch.utils._pytree.tree_leaves(module(x)) for x in sounds]
    return [np.stack(column) for column in zip(*results, strict=True)], run(report, [np.stack(sounds)])


def worst_loud_band(wanted, got, axis):
    return np.abs(got - wanted)[wanted >= wanted.max(axis, keepdims=True) - np.log(1e6)].max()

"""Saves and restores recovered weights, kept apart from the graph that they are for."""

from collections.abc import Mapping
from pathlib import Path

import safetensors.torch

from qpipe.worker.quantize.recovery.rounding import Rounded
from qpipe.worker.quantize.weights import Weight

_FILE = "weights.safetensors"


def save(weights: list[Weight], results: Mapping[Weight, Rounded], folder: Path) -> None:
    found = {}
    for index, weight in enumerate(weights):
        if result := results.get(weight):
            found[f"{index}.codes"] = result.codes.contiguous()
            found[f"{index}.steps"] = result.steps.contiguous()
            found[f"{index}.bias_change"] = result.bias_change
    safetensors.torch.save_file(found, folder / _FILE)


def restore(weights: list[Weight], folder: Path) -> None:
    found = safetensors.torch.load((folder / _FILE).read_bytes())
    for index, weight in enumerate(weights):
        if (steps := found.get(f"{index}.steps")) is not None:
            weight.replace(found[f"{index}.codes"] * steps, found[f"{index}.bias_change"])
            weight.pin(steps)

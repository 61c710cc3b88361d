"""Loads a checkpoint into a module, exactly or not at all."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch.nn.parameter import is_lazy

from qpipe.errors import UsageError, listing

_KEY = ("model", "weights")
_CONTAINERS = ("state_dict", "model", "model_state_dict", "model_state", "net", "weights")
_WRAPPERS = ("module.", "_orig_mod.", "model.")


def _read(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
        if is_safetensors or path.suffix.lower() == ".safetensors":
            return safetensors.torch.load(path.read_bytes())
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        if "Unsupported global" in str(error):
            hint = "loading it could run code; save the tensors alone, with torch.save(model.state_dict(), ...)"
            raise UsageError(f"{path.name} holds Python objects besides tensors", hint=hint, key=_KEY) from None
        hint = "is it a whole download, and not a Git LFS pointer?"
        raise UsageError(f"{path.name} is neither safetensors nor a torch checkpoint", hint=hint, key=_KEY) from None


def _tensors(found: Any, path: Path) -> dict[str, Any]:
    while isinstance(found, Mapping) and (inner := [key for key in _CONTAINERS if isinstance(found.get(key), Mapping)]):
        found = found[inner[0]]
    if not isinstance(found, Mapping) or not any(isinstance(item, torch.Tensor) for item in found.values()):
        holds = f"the keys {listing(found)}" if isinstance(found, Mapping) else type(found).__name__
        raise UsageError(f"{path.name} holds {holds}, and no state dict", key=_KEY)
    return dict(found)


def _unwrapped(state: dict[str, Any], wanted: set[str]) -> dict[str, Any]:
    """Strips the prefixes of DataParallel, torch.compile and Lightning, as far as that helps the names to match."""
    candidates = [state, state := {key.replace("._orig_mod.", "."): item for key, item in state.items()}]
    while prefix := next((prefix for prefix in _WRAPPERS if all(key.startswith(prefix) for key in state)), None):
        candidates.append(state := {key.removeprefix(prefix): item for key, item in state.items()})
    return max(candidates, key=lambda candidate: len(wanted & candidate.keys()))


def read(path: Path, wanted: set[str]) -> dict[str, Any]:
    """Reads a checkpoint's state dict, with keys that match as many of the wanted ones as possible."""
    return _unwrapped(_tensors(_read(path), path), wanted)


def load(module: torch.nn.Module, path: Path) -> None:
    own = module.state_dict()
    state = read(path, set(own))
    for key in (key for key, tensor in own.items() if is_lazy(tensor)):  # which takes the shape that it is given
        own[key] = state.get(key, torch.empty(1))
    # safetensors stores tied weights once.
    loaded = {own[key].data_ptr() for key in state.keys() & own.keys()}
    missing = [key for key in own if key not in state and own[key].data_ptr() not in loaded]
    problems = {
        "missing": [key for key in missing if not key.endswith("num_batches_tracked")],
        "unexpected": [key for key in state if key not in own],
        "wrong shape": [
            f"{key} is {list(state[key].shape)} for {list(own[key].shape)}"
            for key in own
            if isinstance(state.get(key), torch.Tensor) and state[key].shape != own[key].shape
        ],
    }
    if any(problems.values()):
        details = "; ".join(f"{kind}: {listing(keys, 20)}" for kind, keys in problems.items() if keys)
        raise UsageError(f"{path.name} does not fit the model ({details})", hint="check model.args", key=_KEY)
    module.load_state_dict(state, strict=False)

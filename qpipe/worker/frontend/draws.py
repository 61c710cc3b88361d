"""Tells weights that were drawn at random and never loaded from those that are meant.

Layers draw their weights when they are made, so a model whose checkpoint was forgotten looks like any other. But if
the source does not seed torch, the values are those of qpipe's own seed, which nobody has trained or chosen. And if it
does, a checkpoint beside it with other values for the same weights shows what was meant.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.overrides import TorchFunctionMode

from qpipe.errors import UsageError
from qpipe.facts.model import Drawn
from qpipe.spec.sections import ModelSpec
from qpipe.worker.frontend import weights
from qpipe.worker.ir import graphs, names

_DRAWING = {"uniform", "normal", "kaiming_uniform", "rand", "randn", "rand_like", "randn_like"}
_SCALING = {"mul", "rmul", "div", "truediv", "add", "sub", "erfinv", "clamp"}
_CHECKPOINTS = (".safetensors", ".pt", ".pth", ".ckpt", ".bin")
_MOST_CHECKPOINTS = 8
_Fingerprint = tuple[float, ...]


class Draws(TorchFunctionMode):
    """Seeds torch, and notes each tensor that is drawn within `with`."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        # The generator takes the low 32 bits. So it draws the same, yet any seed of the source's own can be told apart.
        self._seed = seed % 2**32 + 2**32
        torch.default_generator.manual_seed(self._seed)
        self._is_seeded: dict[_Fingerprint, bool] = {}
        self._latest: object = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs, is_seeded = getattr(func, "__name__", "").strip("_"), kwargs or {}, None
        if name in _DRAWING:
            is_seeded = torch.initial_seed() != self._seed or kwargs.get("generator") is not None
        elif name in _SCALING and args and not any(isinstance(x, Tensor) for x in args[1:]):
            is_seeded = self._is_seeded.get(_fingerprint(args[0]))
        elif name == "where" and len(args) == 3:  # as `trunc_normal_` draws again
            is_seeded = self._is_seeded.get(_fingerprint(args[1]))
        elif name == "copy" and len(args) > 1 and args[1] is not self._latest:
            # A checkpoint may hold just what was drawn, if it was made from the same seed.
            self._is_seeded.pop(_fingerprint(args[0]), None)
        result = func(*args, **kwargs)
        if is_seeded is not None and (fingerprint := _fingerprint(result)):
            self._is_seeded[fingerprint], self._latest = is_seeded, result
        return result

    def forgotten(self, graph: GraphModule, spec: ModelSpec) -> Drawn | None:
        """Finds used parameters that were never loaded. A timm or torchvision model lacks weights only on request."""
        if spec.weights or spec.source.module in ("timm", "torchvision"):
            return None
        used = {
            names.decoded(str(x.target)): graphs.attribute(graph, x)
            for x in graph.graph.find_nodes(op="get_attr")
            if x.users
        }
        drawn = {
            name: x for name, x in used.items() if isinstance(x, nn.Parameter) and _fingerprint(x) in self._is_seeded
        }
        if not drawn:
            return None
        checkpoint = next(_checkpoints(spec.source.folder, drawn), None)
        unseeded = [name for name, x in drawn.items() if not self._is_seeded[_fingerprint(x)]]
        return Drawn(names=unseeded or list(drawn), checkpoint=checkpoint) if unseeded or checkpoint else None


def _fingerprint(value: object) -> _Fingerprint:
    """Identifies a plain float tensor by its size and a few middle elements. Any other value gives ()."""
    if not (isinstance(value, Tensor) and type(value) in (Tensor, nn.Parameter)):
        return ()
    if not (value.is_floating_point() and value.is_cpu and value.layout == torch.strided):
        return ()
    middle = value.numel() // 2
    return value.numel(), *value.detach().reshape(-1)[middle : middle + 8].tolist()


def _checkpoints(folder: Path, drawn: Mapping[str, Tensor]) -> Iterator[str]:
    """Finds files in the source's folder, or one level down, that have all the drawn weights with other values."""
    nearby = (x for depth in ("*", "*/*") for x in sorted(folder.glob(depth)))
    for file in islice((x for x in nearby if x.suffix.lower() in _CHECKPOINTS and x.is_file()), _MOST_CHECKPOINTS):
        with suppress(UsageError):
            stored = weights.read(file, set(drawn))
            pairs = [(stored.get(name), tensor) for name, tensor in drawn.items()]
            fits = all(isinstance(x, Tensor) and x.shape == own.shape for x, own in pairs)
            if fits and any(_fingerprint(x) != _fingerprint(own) for x, own in pairs):
                yield os.path.relpath(file, folder)

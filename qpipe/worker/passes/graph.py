"""Gives the pass manager one view of every type of graph."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qpipe.facts import Origin
from qpipe.worker.ir import graphs, origins, rewrite, verifier
from qpipe.worker.toolchain import private

_READ_BY_THE_TOOLCHAIN = ("quantization_annotation", "delegation_tag", "et_init_buffer")


class PassGraph(ABC):
    """Passes rewrite it in place. `str` gives its text, for dumps and for golden files."""

    @property
    def subject(self) -> Any:
        """This is what a pass gets."""
        return self

    def begin(self, *, is_foreign: bool) -> None:  # noqa: B027 (most types need nothing here)
        """Is called before each pass. A foreign pass is one that qpipe does not ship."""

    def changed(self) -> list[Any]:
        """Lists the places that a pass has changed, if the pass itself reports none."""
        return []

    def locate(self, place: Any) -> tuple[str, Origin | None]:
        """Gives the name of a place that a pass reports, and its origin in the user's model."""
        return place, None

    def tidy(self) -> None:  # noqa: B027
        """Is called after each pass that may have changed the graph."""

    @abstractmethod
    def verify(self) -> None:
        """Raises an `AssertionError` if the graph breaks an invariant that every pass has to keep."""


class FxGraph(PassGraph):
    """Compares a PyTorch graph before and after each pass, so that no change goes unreported."""

    def __init__(self, module: GraphModule, point: str, lifted: Mapping[str, Tensor]) -> None:
        self.module, self._point, self._lifted = module, point, lifted
        self._before: dict[Node, object] | None = None
        self._reads_weights = False

    def __str__(self) -> str:
        return str(self.module.print_readable(print_output=False))

    @property
    def subject(self) -> GraphModule:
        return self.module

    def begin(self, *, is_foreign: bool) -> None:
        if self._before is None or is_foreign or self._reads_weights:
            self._reads_weights = is_foreign  # it may write through `.data`, which nothing else would show
            self._before = self._snapshot()

    def changed(self) -> list[Node]:
        before, after = self._before or {}, self._snapshot()
        return [node for node in before | after if before.get(node) != after.get(node)]

    def locate(self, place: Node) -> tuple[str, Origin | None]:
        return place.name, origins.nearest(place)

    def tidy(self) -> None:
        self._before = None
        if self._point in ("calibrated", "partitioned"):  # their passes only annotate, and the nodes have to stay
            return
        self.module.graph.eliminate_dead_code()
        self.module.graph.lint()
        if self._point != "tosa":  # Arm's next pass traces the graph again
            rewrite.fill_values(self.module)
        self.module.recompile()

    def verify(self) -> None:
        # ExecuTorch's own edge passes record the result of a table as float until they trace the graph again.
        verifier.verify(self.module, has_values=self._point != "tosa", has_types=self._point != "edge")

    def _snapshot(self) -> dict[Node, object]:
        """Takes only the nodes that the results depend on, so an attempt that a pass abandons is no change."""
        live: dict[Node, object] = {}
        for node in reversed(self.module.graph.nodes):
            if node.op in ("placeholder", "output") or any(user in live for user in node.users) or graphs.mutates(node):
                # As text, because 0 and 0.0 are equal and mean different things to a kernel.
                text = repr((node.args, node.kwargs, [node.meta.get(key) for key in _READ_BY_THE_TOOLCHAIN]))
                is_attribute = node.op in ("get_attr", "call_module")
                stored = graphs.attribute(self.module, node) if is_attribute else self._lifted.get(node.name)
                live[node] = node.target, text, self._fingerprint(stored)
        return dict(reversed(live.items()))

    def _fingerprint(self, stored: object) -> object:
        if isinstance(stored, torch.nn.Module):
            return stored, [self._fingerprint(x) for x in (*stored.parameters(), *stored.buffers())]
        if not isinstance(stored, Tensor):
            return None
        if self._reads_weights and type(stored) in (Tensor, torch.nn.Parameter) and not stored.is_sparse:
            return stored.shape, zlib.crc32(graphs.raw_bytes(stored))
        return id(stored), private.writes_to(stored)

"""See what a pass did to a graph, whatever it says of itself."""

import zlib
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qpipe.worker.ir import graphs
from qpipe.worker.toolchain import private

_READ_BY_THE_TOOLCHAIN = ("quantization_annotation", "delegation_tag", "et_init_buffer")


class Snapshot:
    """The nodes that a graph's results depend on, so that an attempt which a pass abandons is no change.

    `thorough` reads every weight. Without it, a write through `.data`, which no built-in pass makes, goes unseen.
    """

    def __init__(self, module: GraphModule, lifted: Mapping[str, Tensor], *, thorough: bool) -> None:
        self._module, self._lifted, self._thorough = module, lifted, thorough
        self._states = self._take()

    def changed(self) -> list[Node]:
        """The nodes that have gone, come or been altered since."""
        before, after = self._states, self._take()
        return [node for node in before | after if before.get(node) != after.get(node)]

    def _take(self) -> dict[Node, object]:
        live: dict[Node, object] = {}
        for node in reversed(self._module.graph.nodes):
            if node.op in ("placeholder", "output") or any(user in live for user in node.users) or graphs.mutates(node):
                # As text, because 0 and 0.0 are equal and mean different things to a kernel.
                text = repr((node.args, node.kwargs, [node.meta.get(key) for key in _READ_BY_THE_TOOLCHAIN]))
                live[node] = node.target, text, self._fingerprint(self._stored(node))
        return dict(reversed(live.items()))

    def _stored(self, node: Node) -> object:
        if node.op in ("get_attr", "call_module"):
            return graphs.attribute(self._module, node)
        return self._lifted.get(node.name)

    def _fingerprint(self, stored: object) -> object:
        if isinstance(stored, torch.nn.Module):
            return stored, [self._fingerprint(x) for x in (*stored.parameters(), *stored.buffers())]
        if not isinstance(stored, Tensor):
            return None
        if self._thorough and type(stored) in (Tensor, torch.nn.Parameter) and not stored.is_sparse:
            return stored.shape, zlib.crc32(graphs.raw_bytes(stored))
        return id(stored), private.writes_to(stored)

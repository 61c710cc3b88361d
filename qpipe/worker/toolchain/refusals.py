"""Collects the reasons that partitioners only log."""

from contextlib import AbstractContextManager
from unittest import mock

from executorch.exir.backend.utils import WhyNoPartition
from torch.fx import Node


def noted_in(refusals: dict[Node, str]) -> AbstractContextManager[object]:
    def note(_: object, node: Node, reason: str) -> None:
        refusals.setdefault(node, reason)

    return mock.patch.object(WhyNoPartition, "__call__", note)

"""Holds what the quantizers of TOSA and of Cortex-M share."""

from collections.abc import Iterator
from typing import Any

from executorch.backends.arm.quantizer.arm_quantizer_utils import SharedQspecQuantizer
from torch.fx import GraphModule, Node

from qpipe.worker.backends.base import Choice, Plan


class Finder:
    """Gives Arm's pattern quantizers the nodes that have one choice."""

    def __init__(self, plan: Plan, choice: Choice | None) -> None:
        self.plan, self.choice = plan, choice

    def find_nodes(self, module: GraphModule) -> Iterator[Node]:
        return self.plan.nodes(module, self.choice)


def known_to(patterns: Any) -> frozenset[Any]:
    return frozenset(op for pattern in patterns for op in pattern) | {*SharedQspecQuantizer.SHARED_QSPEC_OPS_DEFAULT}

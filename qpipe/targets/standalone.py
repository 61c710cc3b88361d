"""Describes the standalone runtime, which compiles a model for a Cortex-M to plain C."""

import dataclasses
from typing import TYPE_CHECKING, Any

from qpipe.targets.base import ALL_IO, ALL_SCHEMES, Capabilities, Target
from qpipe.targets.cores import CORES
from qpipe.targets.family import Family

if TYPE_CHECKING:
    from qpipe.spec.sections import Spec
    from qpipe.spec.target_section import TargetSpec


class StandaloneFamily(Family):
    """It has no targets of its own: `target.runtime` turns a Cortex-M of any family into one."""

    name = "standalone"
    runtime = "standalone"
    features = ("integer-kernels", "integer-only", "microcontroller", "tosa-delegate")
    tools = ("ziglang",)
    needs_shim = False

    def adopt(self, target: Target) -> Target | None:
        if target.chip not in CORES:
            return target if target.npu else None  # an NPU keeps its own backend, and its core gets this one
        return dataclasses.replace(
            target,
            family=self.name,
            backend="qpipe.worker.backends.standalone:Standalone",
            schemes=ALL_SCHEMES,
            io=ALL_IO,
            options=(*target.options, "optimise"),
            capabilities=None,
        )

    def capabilities(self, target: Target) -> Capabilities:
        # Arm's passes mix the first two up, take the logarithm of an 8-bit probability, and leave the pool in float.
        return Capabilities(
            lacks=("celu", "selu", "log_softmax", "max_pool1d"), folds_constants=True, decomposes_floats=True
        )

    def strategies(self, section: "TargetSpec") -> list[dict[str, Any]]:
        is_given = "optimise" in section.model_fields_set
        return [] if is_given else [{"optimise": strategy} for strategy in (None, "size", "flash")]

    def core(self, section: "TargetSpec") -> str:
        return section.kind.chip

    def tosa(self, spec: "Spec") -> str:
        return "TOSA-1.0+INT+FP+int16+int4"


FAMILY = StandaloneFamily()

"""What a pass is that changes a finished program."""

from typing import Any, ClassVar

from qpipe.errors import UsageError
from qpipe.facts.lifetimes import LASTING_ARENA, aligned
from qpipe.facts.program import Method
from qpipe.worker.pte import arena


class Edit:
    """It declares itself as a `Fix` does."""

    name: ClassVar[str]
    kind: ClassVar[str] = "optimization"
    point: ClassVar[str] = "program"
    targets: ClassVar[tuple[str, ...]] = ()
    satisfies: ClassVar[str] = "budget"
    float_builds: ClassVar[bool] = True

    def apply(self, plan: Any, method: Method) -> str | None:
        """Change ExecuTorch's execution plan in place, given the facts of it, and say what that saves."""
        raise NotImplementedError


class Overlay(Edit):
    """Places the tensors for an arena that starts where the NPU's scratch does. It is a setting, and no fix."""

    def apply(self, plan: Any, method: Method) -> str:
        if why := arena.obstacle(method):
            hint = "remove firmware.overlay"
            raise UsageError(f"this program cannot have an overlay: {why}", hint=hint, key=("firmware", "overlay"))
        arena.place(method, overlay=True).apply(plan)
        if len(method.arenas) > LASTING_ARENA:  # that one follows the first, and has to lie beyond the scratch
            temporary = aligned(max(x.temporary for x in method.allocators.values()), arena.CACHE_LINE)
            plan.non_const_buffer_sizes[1] = max(plan.non_const_buffer_sizes[1], temporary)
        return "the arena lies in the scratch"

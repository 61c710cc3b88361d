import functools
import re
from collections.abc import Iterator
from typing import Annotated

from pydantic import BeforeValidator

from qpipe import targets
from qpipe.checks._base import Check, Evidence, Finding, Skip
from qpipe.facts.program import ProgramFacts

_Operators = BeforeValidator(lambda given: re.findall(r"[^\s,;]+", given) if isinstance(given, str) else given)


class MissingKernels(Check):
    """Every operator has a kernel, and is in the firmware's list of kernels if you give one.

    Firmware links only the kernels that it selects, and a program that needs another fails to load. What a program
    needs is hard to tell from the model: quantizing turns softmax into `exp`, `sum` and `reciprocal`, and adds
    conversions.

    `outputs: [c-array]` writes a CMake target that registers the program's own kernels.
    """

    name = "missing-kernels"

    available: Annotated[list[str] | None, _Operators] = None
    """The firmware has these operators, such as `aten::add.out`.

    Give a list, or the text of its EXECUTORCH_SELECT_OPS_LIST. Name a whole library as `cortex_m::*`.
    """

    def run(self, evidence: Evidence) -> Iterator[Finding]:
        program, why = evidence[ProgramFacts], "the program fails to load on the device"
        if program.firmware:
            raise Skip("a standalone program brings its own kernels")
        for op in program.operators:
            first = next(call for call in program.instructions() if call.op == op)
            finding = functools.partial(Finding, why=why, origin=evidence.origin(first), method=first.method)
            if op in program.without_kernel:
                hint = (
                    "replace it in the model, or end the program before it with model.until; "
                    "if your firmware registers its own, list it under `available`"
                )
                if not self._lists(op):
                    yield finding(message=f"ExecuTorch has no portable kernel for {op}", hint=hint)
            elif self.available is not None and not self._lists(op):
                hint = f"set EXECUTORCH_SELECT_OPS_LIST to {','.join(program.operators)}"
                yield finding(message=f"{op} is not among the firmware's operators", hint=hint)
        for backend in targets.foreign_delegates(evidence.target.kind, (x.backend for x in program.delegates)):
            message = f"the program delegates to {backend}, which {evidence.target.name} does not have"
            yield Finding(message=message, why=why, hint=f"build it with target: {evidence.target.name}")

    def _lists(self, op: str) -> bool:
        return bool({op, op.partition(".")[0], op.partition("::")[0] + "::*"}.intersection(self.available or ()))

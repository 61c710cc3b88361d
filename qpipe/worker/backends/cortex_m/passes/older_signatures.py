from collections.abc import Iterator
from typing import Any

from executorch.exir import schema

from qpipe.facts.program import Instruction
from qpipe.fixes import Context, Pass, Repaired
from qpipe.targets import releases
from qpipe.targets.cortex_m import CMSIS_NN
from qpipe.targets.releases import Release
from qpipe.worker.backends.cortex_m.contract import NEW_KERNELS, WIDE_CONVERSIONS
from qpipe.worker.backends.cortex_m.emulation import OLDER_DEFAULTS
from qpipe.worker.passes.program import EditableProgram
from qpipe.worker.pte import aliases, kernels


class OlderSignatures(Pass[EditableProgram]):
    """Calls each Cortex-M kernel by the name and with the arguments that it has in the release of `target.runtime`.

    Before ExecuTorch 1.5, convolutions and pools take channels-last tensors, which are the same bytes as NHWC ones.
    Before 1.4, they take their scratch from the temporary allocator. On 1.2, the portable kernels convert `int16`.
    """

    name = "older-signatures"
    point = "program"
    targets = (releases.OLDER,)  # an Ethos-U converts its inputs and outputs with these kernels too
    satisfies = "missing-kernels"
    essential = True
    before = ("arena-packing",)

    def apply(self, program: EditableProgram, context: Context) -> Iterator[Repaired]:
        if not (release := context.target.release):
            return
        for method in program.facts.methods:
            plan, count = program.plan(method.name), 0
            calls = [instruction.instr_args for chain in plan.chains for instruction in chain.instructions]
            for instruction in (x for x in method.instructions if CMSIS_NN.has(x.op) and x.tensors):
                call = calls[instruction.index]
                before = call.op_index, list(call.args)
                _rewrite(plan, call, instruction, release, context)
                count += before != (call.op_index, call.args)
            if count:
                _drop_unused_operators(plan, [call for call in calls if isinstance(call, schema.KernelCall)])
                yield Repaired(method.name, f"{count} calls are as in ExecuTorch {releases.text(release)}")


def _rewrite(plan: Any, call: Any, instruction: Instruction, release: Release, context: Context) -> None:
    """Leaves as it is whatever the release cannot express. The build then refuses that."""
    given, name = kernels.bind(instruction.op, call.args), instruction.name.removesuffix("_nhwc")
    assert given
    for argument, since in CMSIS_NN.new_arguments.get(name, {}).items():
        if since <= release:
            continue
        if argument in OLDER_DEFAULTS:
            if instruction.options[argument] == OLDER_DEFAULTS[argument]:
                del given[argument]
        elif not (name == "quantized_avg_pool2d" and "dsp" in context.traits):  # that one would get no buffer
            plan.values[given.pop(argument)] = schema.EValue(schema.Null())
    types = {tensor.dtype for tensor in instruction.tensors.values()}
    if name != instruction.name and NEW_KERNELS[instruction.name] > release:
        if all(aliases.can_have(plan.values[given[key]].val) for key in ("input", "out")):
            given |= {key: aliases.add(plan, given[key]) for key in ("input", "out")}
            call.op_index = _operator(plan, f"cortex_m::{name}")
    elif instruction.converts and release < WIDE_CONVERSIONS and "int16" in types:
        call.op_index = _operator(plan, f"quantized_decomposed::{name}")
        if instruction.dequantizes:  # the portable kernel also takes the result's type, or None for float
            plan.values.append(schema.EValue(schema.Null()))
            out = given.pop("out")
            given |= {"out_dtype": len(plan.values) - 1, "out": out}
    call.args = [*given.values(), given["out"]]


def _operator(plan: Any, name: str) -> int:
    if (operator := schema.Operator(name, "out")) not in plan.operators:
        plan.operators.append(operator)
    return int(plan.operators.index(operator))


def _drop_unused_operators(plan: Any, calls: list[Any]) -> None:
    used = sorted({call.op_index for call in calls})
    plan.operators = [plan.operators[index] for index in used]
    for call in calls:
        call.op_index = used.index(call.op_index)

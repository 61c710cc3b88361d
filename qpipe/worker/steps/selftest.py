"""Record what the host gets for a sample, and how far a healthy device may be from that."""

import itertools
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from qpipe import targets
from qpipe.errors import StageError
from qpipe.facts import Port
from qpipe.facts.model import LowerFacts
from qpipe.facts.numerics import SelfTestFacts, Tolerance
from qpipe.facts.program import Instruction, Method, ProgramFacts
from qpipe.facts.signature import Signature
from qpipe.jobs import CALLS, SelfTest
from qpipe.worker.analysis import rounding
from qpipe.worker.frontend.data import script
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.ir import eager
from qpipe.worker.ir.caller import Caller
from qpipe.worker.pte import support
from qpipe.worker.pte.support import CannotRun, Failed
from qpipe.worker.quantize import interface
from qpipe.worker.runtime import execution

_LAST_BITS = 2**-20
"""Of an output's peak. A DQ may multiply in single or in double precision."""


def run(job: SelfTest, out: Path) -> SelfTestFacts:
    methods, ports = {x.name: x for x in job.program.facts(ProgramFacts).methods}, job.lower.facts(LowerFacts)
    samples, flips = Series(job.samples.folder / "inputs"), _flips(job.measure.folder, ports.outputs)
    has_state = ports.feeds or any(method.state for method in methods.values())
    chosen = _with_state(samples) if has_state else [int(flips.sum(0).argmin())]
    inputs = Series.write(out / "inputs", (_as_given(samples, at, ports, methods.values()) for at in chosen))
    program = execution.program_of(job)
    if program.handlers() and not job.shim:
        return SelfTestFacts(cannot_run="running the program needs a C++ compiler")
    try:
        bare = ports.model_copy(update={"inputs": [port.bare() for port in ports.inputs]})
        results = list(execution.outputs(program, inputs, bare))
    except CannotRun as reason:
        return SelfTestFacts(cannot_run=str(reason))
    except Failed as failure:
        raise StageError(f"the program does not run, so it cannot have a self-test: {failure}") from None
    calls = _calls(inputs, results, list(methods.values()), ports)
    (out / CALLS).write_bytes(b"".join(calls))

    def tolerance(index: int, port: Port) -> Tolerance:
        if all(_is_exact(step, method) for method in methods.values() for step in method.instructions):
            peak = max(_peak(outputs[index]) for outputs in results)
            return Tolerance(below=max(peak * _LAST_BITS, 1e-30))  # the two zeros are equal
        if _is_choice(port):
            measured = [at for at in chosen if at < flips.shape[1]]
            return Tolerance(below=0, outliers=rounding.MARGIN * int(flips[index, measured].max()))
        furthest = rounding.furthest(job.measure.folder, index)
        return Tolerance(below=furthest / port.scale + 0.5 if port.scale else furthest)

    return SelfTestFacts(calls=len(calls), tolerances=[tolerance(*pair) for pair in enumerate(ports.outputs)])


def _with_state(samples: Series) -> list[int]:
    """A second round shows that state is carried over, and one after each command what that does."""
    return [*range(min(len(samples), 2)), *(index for index in range(len(samples)) if samples.cue(index) > 0)]


def _as_given(samples: Series, index: int, ports: Signature, methods: Iterable[Method]) -> eager.Sample:
    """The test runs unbroken and at the greatest sizes, so only a command's cue is kept."""
    pairs = zip(interface.encode(samples[index], ports.inputs), ports.inputs, strict=True)
    encoded = (script.resized(x, port, lambda axis: axis.max) for x, port in pairs)
    given = (x for method in methods for x in _off_ties([next(encoded) for _ in method.inputs], method))
    return eager.cued(given, max(samples.cue(index), 0))


def _calls(inputs: Series, results: list[list[Tensor]], methods: list[Method], ports: Signature) -> list[bytes]:
    """The rounds are played again from their results, for what each call was given."""
    known, calls = itertools.chain.from_iterable(results), []

    def call(name: str, given: list[Tensor]) -> list[Tensor]:
        method = methods[number := ports.methods.index(name)]
        outputs = [next(known) for _ in method.outputs]
        pairs = zip((*given, *outputs), (*method.inputs, *method.outputs), strict=True)
        stored = (value.reshape(layout.shape).permute(layout.dim_order).numpy().tobytes() for value, layout in pairs)
        calls.append(bytes([number]) + b"".join(stored))
        return outputs

    caller = Caller(ports, call, lambda: None)
    for sample in inputs:
        caller(sample, eager.cue_of(sample))
    return calls


def _is_choice(port: Port) -> bool:
    return port.scale is None and "float" not in port.dtype


def _peak(values: Tensor) -> float:
    """Zero for integers, which have no last bits to lose."""
    return float(values.nan_to_num(0, 0, 0).abs().max()) if values.is_floating_point() and values.numel() else 0


def _flips(measured: Path, outputs: list[Port]) -> Tensor:
    """By output and sample: how many indices or bits of a mask rounding alone changes."""
    rows = []
    for index, port in enumerate(outputs):
        expected, nudged = rounding.nudged_outputs(measured, index)
        changed = (nudged != expected).any(0).unsqueeze(-1).flatten(1).sum(1)
        rows.append(changed if _is_choice(port) else torch.zeros_like(changed))
    return torch.stack(rows)


def _input_scales(method: Method) -> dict[int, float]:
    """By tensor, for the inputs that the program quantizes with one scale."""
    found = {}
    for tensor in method.inputs:
        readers = [step for step in method.instructions if any(x.base == tensor.id for x in step.reads)]
        scales = {step.options.get("scale") for step in readers if step.quantizes}
        if len(scales) == 1 and (scale := scales.pop()):
            found[tensor.id] = scale
    return found


def _off_ties(sample: list[Tensor], method: Method) -> list[Tensor]:
    """Each value in the middle of its code, since instruction sets round a tie differently."""
    scales = _input_scales(method)
    return [
        (x / scales[tensor.id]).round() * scales[tensor.id] if tensor.id in scales else x
        for x, tensor in zip(sample, method.inputs, strict=True)
    ]


def _is_exact(step: Instruction, method: Method) -> bool:
    """Whether the host and a device agree on every bit."""
    if step.delegate is not None:
        return targets.delegate_kind(step.op).has_streams
    if step.quantizes:
        return step.reads[0].base in _input_scales(method)
    if (library := support.for_kernel(step.op)) and step.name in library.approximated:
        return False
    return step.dequantizes or not any(tensor.is_float for tensor in (*step.reads, *step.writes))

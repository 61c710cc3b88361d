"""Gathers the figures of a report, each with its source."""

from collections.abc import Iterable, Iterator

from qpipe import targets
from qpipe.checks import Evidence
from qpipe.facts import FORWARD, flash, places, work
from qpipe.facts.board import BoardFacts
from qpipe.facts.firmware import Firmware
from qpipe.facts.model import ExportFacts
from qpipe.facts.numerics import BaselineFacts, MeasureFacts, OutputError, RunFacts, RunnerFacts, ShippedOutput
from qpipe.facts.program import ProgramFacts
from qpipe.spec.target_section import TargetSpec

Metric = tuple[str, int | float | None, str]
METRICS = (
    *("top1", "quantized_top1", "float_top1", "runner_top1", "score", "quantized_score", "float_score", "runner_score"),
    *("agreement", "quantized_agreement", "runner_agreement", "board_agreement"),
    *("recall", "runner_recall", "board_recall"),
    *("sqnr_db", "quantized_sqnr_db", "lowering_sqnr_db", "runner_sqnr_db", "runner_lowering_sqnr_db"),
    *("board_top1", "board_score", "board_sqnr_db", "board_lowering_sqnr_db", "board_cycles", "board_latency_ms"),
    *("pte_bytes", "ram_bytes", "runtime_ram_bytes", "total_ram_bytes", "arena_bytes"),
    *("flash_bytes", "stack_bytes", "instructions", "cpu_cycles", "latency_ms"),
    *("delegates", "cpu_operators", "macs", "copied_bytes", "npu_cycles", "npu_macs"),
    *("npu_scratch_bytes", "npu_fast_scratch_bytes", "npu_sram_bytes", "npu_flash_bytes", "npu_dram_bytes"),
)
_MEANINGLESS = ""
"""This is the source of a metric that the model cannot have. The metric is null, so that its key is there."""
_FILE = "read from the .pte"
_SOURCES = "read from the generated C"
_ALWAYS_THERE = ("top1", "sqnr_db", "delegates", "npu_cycles", "ram_bytes", "pte_bytes")


def gather(evidence: Evidence) -> tuple[dict[str, int | float | None], dict[str, str]]:
    """Returns each metric's value, and what produced it."""
    every = (*_accuracy(evidence, FORWARD), *_work(evidence, FORWARD), *_board(evidence, FORWARD), *_memory(evidence))
    found = [(name, value, source) for name, value, source in every if value is not None or source == _MEANINGLESS]
    values = dict.fromkeys(_ALWAYS_THERE) | {name: value for name, value, _ in found}
    return values, {name: source for name, _, source in found if source}


def of_method(evidence: Evidence, method: str) -> dict[str, int | float | None]:
    every = (*_accuracy(evidence, method), *_work(evidence, method), *_board(evidence, method))
    found: dict[str, int | float | None] = {name: value for name, value, _ in every if value is not None}
    if program := evidence.get(ProgramFacts):
        found["arena_bytes"] = program.only(method).arena_bytes
    return found


def _accuracy(evidence: Evidence, method: str) -> Iterator[Metric]:
    if not (measured := evidence.get(MeasureFacts)) or not (own := places(evidence[ExportFacts].outputs, method)):
        return
    measured = measured.model_copy(update={"outputs": [measured.outputs[index] for index in own]})
    if method != FORWARD:
        in_float = evidence[BaselineFacts].further_scores.get(method)
        measured = measured.model_copy(update={"metric": None, "float_score": in_float, "quantized_score": None})
    data = evidence.spec.data.evaluation or evidence.spec.data.calibration
    kind = "random" if not data or data.random else "evaluation" if evidence.spec.data.evaluation else "calibration"
    score = "top1" if measured.metric in (None, "top1") else "score"
    in_torch = f"PyTorch, on {measured.samples} {kind} samples"
    against = ", against the quantized model that was given" if evidence[ExportFacts].quantized else ""
    if against:
        yield f"quantized_{score}", measured.quantized_score, f"{in_torch}; the model came quantized, with no float one"
        yield "quantized_sqnr_db", None, _MEANINGLESS
        if measured.metric:
            yield f"float_{score}", None, _MEANINGLESS
    else:
        yield f"float_{score}", measured.float_score, in_torch
        yield f"quantized_{score}", measured.quantized_score, in_torch
        yield "quantized_sqnr_db", min(output.sqnr_db for output in measured.outputs), in_torch
        yield "quantized_agreement", _agreement(method, measured, measured.outputs), in_torch
    runs = {"": evidence.get(RunFacts), "runner_": evidence.get(RunnerFacts), "board_": evidence.get(BoardFacts)}
    for prefix, run in runs.items():
        if run and len(run.outputs) > own[0]:
            engines = ", with ".join(filter(None, (run.engines[0], " and ".join(run.engines[1:]))))
            source = f"{engines}, on {run.samples} {kind} samples"
            yield prefix + score, run.score if method == FORWARD else run.further_scores.get(method), source
            yield f"{prefix}agreement", _agreement(method, run, [run.outputs[at] for at in own]), source + against
            if found := next(filter(None, (run.outputs[at].detections for at in own)), None):
                yield f"{prefix}recall", found.recall, source + against
            real = [run.outputs[index] for index in own if not run.outputs[index].is_choice]
            # The scores behind a choice are inside the program, so the quantized graph's stand in for them.
            behind = [output.sqnr_db for output in measured.outputs if output.is_choice]
            yield f"{prefix}sqnr_db", min([*(output.float_sqnr_db for output in real), *behind]), source + against
            lowering = min((output.quantized_sqnr_db for output in real), default=None)
            yield f"{prefix}lowering_sqnr_db", lowering, source if real else _MEANINGLESS


def _agreement(
    method: str, run: MeasureFacts | RunFacts, outputs: Iterable[OutputError | ShippedOutput]
) -> float | None:
    """Takes that of the output which has labels, or else of the first that can be class scores."""
    if method == FORWARD and run.agreement is not None:
        return run.agreement
    return next((output.agreement for output in outputs if output.agreement is not None), None)


def _board(evidence: Evidence, method: str) -> Iterator[Metric]:
    if (board := evidence.get(BoardFacts)) and (cycles := board.cycles.get(method)):
        clock = evidence.target.clock
        yield "board_cycles", cycles, f"measured by {board.counter}, as the median of the calls"
        yield "board_latency_ms", cycles / clock * 1000 if clock else None, "board_cycles at the clock"


def _work(evidence: Evidence, method: str) -> Iterator[Metric]:
    if not (whole := evidence.get(ProgramFacts)):
        return
    program = whole.only(method)
    if program.firmware:
        yield from _work_of_firmware(program, program.firmware, evidence.target)
        return
    yield "delegates", len(program.delegates), _FILE
    yield "cpu_operators", program.cpu_operators, f"{_FILE}, without conversions to and from float"
    yield "macs", work.macs(program), f"{_FILE}: the convolutions and matrix products outside any delegate"
    yield "copied_bytes", work.copied_bytes(program), f"{_FILE}: the results of CPU kernels that only move data"
    yield from _estimates(program)
    yield (
        "latency_ms",
        program.latency_ms(evidence.target),
        "an estimate: npu_cycles at the clock, without the CPU's work",
    )


def _estimates(program: ProgramFacts) -> Iterator[Metric]:
    summed = f"{targets.estimator(x.backend for x in program.delegates)}'s estimate, summed over the partitions"
    for field in ("cycles", "macs", "sram_bytes", "flash_bytes", "dram_bytes") if program.estimates else ():
        yield f"npu_{field}", sum(getattr(estimate, field) for estimate in program.estimates), summed


def _scratch(program: ProgramFacts, source: str) -> Iterator[Metric]:
    if program.estimates:
        tool = targets.estimator(x.backend for x in program.delegates)
        yield "npu_scratch_bytes", program.scratch_bytes, f"{source}; the largest of any partition"
        yield "npu_fast_scratch_bytes", program.fast_scratch_bytes, f"{tool}; the largest of any partition"


def _work_of_firmware(program: ProgramFacts, firmware: Firmware, target: TargetSpec) -> Iterator[Metric]:
    cost = program.main.cost
    yield "delegates", len(program.delegates), _SOURCES
    yield from _estimates(program)
    yield "cpu_operators", program.cpu_operators, f"{_SOURCES}: its calls of kernels"
    yield "macs", work.macs(program), f"{_SOURCES}: its convolutions and matrix products"
    yield "copied_bytes", work.copied_bytes(program), f"{_SOURCES}: the results of kernels that only move data"
    yield (
        "instructions",
        cost.instructions if cost else None,
        f"counted by {firmware.emulator}, on a calibration sample",
    )
    model = f"an estimate: those instructions at the costs of a {target.core}, without wait states"
    yield "cpu_cycles", program.cpu_cycles, model
    yield (
        "latency_ms",
        program.latency_ms(target),
        f"an estimate: cpu_cycles{' and npu_cycles' * bool(program.delegates)} at the clock",
    )


def _memory_of_firmware(program: ProgramFacts, firmware: Firmware, target: TargetSpec) -> Iterator[Metric]:
    linked = f"the firmware as linked for a {firmware.cpu} by {firmware.compiler}"
    linked += ", without the NPU's driver" * firmware.needs_driver
    yield from _scratch(program, _SOURCES)
    yield "flash_bytes", program.bytes, f"the code and constants of {linked}"
    yield "arena_bytes", program.arena_bytes, _SOURCES
    yield (
        "ram_bytes",
        program.ram_bytes,
        f"{_SOURCES}: its arena" + ", and the fast scratch" * bool(program.fast_scratch_bytes),
    )
    yield "stack_bytes", firmware.stack_bytes, f"the deepest on {firmware.emulator}, on a calibration sample"
    yield "runtime_ram_bytes", program.runtime_ram_bytes, "stack_bytes, and the variables besides the arena"
    yield "total_ram_bytes", program.total_ram_bytes(target), f"stack_bytes, and the static memory of {linked}"


def _memory(evidence: Evidence) -> Iterator[Metric]:
    if not (program := evidence.get(ProgramFacts)):
        return
    if program.firmware:
        yield from _memory_of_firmware(program, program.firmware, evidence.target)
        return
    tool = targets.estimator(x.backend for x in program.delegates)
    yield "pte_bytes", program.bytes, _FILE
    measured = "an estimate: the .pte, and measured sizes of the runtime and its kernels"
    yield "flash_bytes", flash.estimate(program, evidence.target), measured
    yield "arena_bytes", program.arena_bytes, _FILE
    tensors = (
        "the larger of the .pte's arena and NPU scratch" if program.overlay else "the .pte's arenas and NPU scratch"
    )
    yield "ram_bytes", program.ram_bytes, f"{tensors}, and {tool}'s fast scratch" if program.estimates else _FILE
    allocators = "the runtime's allocators on a 32-bit core"
    yield "runtime_ram_bytes", program.runtime_ram_bytes, f"{allocators}, computed from the .pte"
    total = f"ram_bytes and {allocators}"
    if program.resident_bytes(evidence.target):
        total += ", and the program, which this memory mode keeps in RAM"
    if program.heap_user:
        total += f"; without the heap that {program.heap_user} takes"
    yield "total_ram_bytes", program.total_ram_bytes(evidence.target), total
    yield from _scratch(program, _FILE)

from collections.abc import Iterator

from qpipe.checks._base import Check, Evidence, Finding
from qpipe.errors import listing
from qpipe.facts.model import ExportFacts, FileRuntime, QuantizeFacts
from qpipe.facts.numerics import MeasureFacts, RunFacts


class ExportMismatch(Check):
    """The float graph computes what your PyTorch module does, both as exported and after each fix.

    `torch.export` records one call. Whatever Python decides outside tensors, such as a flag, a counter or a random
    number, is frozen at that call's value. So the check names any Python variable that one call changes and a later
    call depends on. It also compares the graph's outputs and buffers with the module's over several calls. It compares
    the outputs again after each fix that rewrites the graph, and after the quantizer has folded batch norms and
    decomposed operators. The limits are signal-to-noise ratios (SQNR), in dB.

    The graph of an .onnx or .tflite file is compared with onnxruntime, or with LiteRT's reference kernels. For a
    quantized file, the program is compared with that runtime's codes. If it cannot run the file, the check warns.

    Keep state in registered buffers, and take randomness out of `forward`.
    """

    name = "export-mismatch"

    min_db: float = 80
    """The exported graph, and each fix that claims to be exact, has to reach this SQNR."""
    min_approximate_db: float = 40
    """A fix that says that it approximates has to reach this SQNR."""
    min_runtime_db: float = 60
    """An imported graph has to reach this SQNR against the runtime of its file."""
    min_hybrid_db: float = 20
    """A hybrid file's has to reach only this, since LiteRT rounds each layer's input and the graph does not."""
    max_codes: int = 2
    """A quantized file's program may be so far from its runtime. More is a warning, or under `min_hybrid_db` fails."""
    min_prepared_db: float = 50
    """The quantizer's own rewrites have to reach this SQNR."""

    def run(self, evidence: Evidence) -> Iterator[Finding]:
        model = evidence[ExportFacts]
        if model.python_state:
            yield Finding(
                message=f"the model keeps state in Python, in {listing(model.python_state)}",
                why="calls change that and later calls depend on it, but the program would always see one value",
                hint="keep it in a tensor from `register_buffer`, and choose with `torch.where` in place of `if`",
            )
        else:
            yield from self._compared(model)
        if model.runtime:
            yield from self._against_the_runtime(model, model.runtime)
        quantized = evidence[QuantizeFacts]
        for drift in quantized.drifts:
            if drift.sqnr_db < (self.min_db if drift.exact else self.min_approximate_db):
                yield Finding(
                    message=f'the fix "{drift.fix}" changed what the model computes ({drift.sqnr_db:.1f} dB)',
                    why="the device would run the changed graph",
                    hint=f"mend the fix, or leave it out; for a built-in one, fixes: {{disable: [{drift.fix}]}}",
                    origin=next((repair.origin for repair in quantized.repairs if repair.fix == drift.fix), None),
                )
        if not quantized.quantized and (measured := evidence.get(MeasureFacts)):
            yield from self._in_a_float_build(quantized, measured)
        keeps_state = quantized.live_buffers >= len(model.state)  # or else `state` names the cause
        if keeps_state and quantized.prepared_db is not None and quantized.prepared_db < self.min_prepared_db:
            yield Finding(
                message=f"preparing to quantize changed what the float model computes ({quantized.prepared_db:.1f} dB)",
                why="nothing is rounded yet, so prepare_pt2e has rewritten the graph wrongly",
                hint=evidence.fix_hint() or "fold the batch norms yourself, and report the model as a fault of qpipe",
            )
        if model.runtime and model.follows_runtime:
            yield from self._against_its_codes(evidence[RunFacts], model.runtime)

    def _in_a_float_build(self, fixed: QuantizeFacts, measured: MeasureFacts) -> Iterator[Finding]:
        """Checks the fixes on the evaluation samples too, which is possible because a float build rounds nothing."""
        least = self.min_db if all(drift.exact for drift in fixed.drifts) else self.min_approximate_db
        if all(drift.sqnr_db >= least for drift in fixed.drifts):
            for output in (x for x in measured.outputs if x.sqnr_db < least):
                yield Finding(
                    message=f'the fixes changed "{output.name}" on the evaluation samples ({output.sqnr_db:.1f} dB)',
                    why="the device would run the changed graph",
                    hint="leave out the fixes in the report one by one, to find the one that does it",
                )

    def _against_the_runtime(self, model: ExportFacts, runtime: FileRuntime) -> Iterator[Finding]:
        if runtime.refusal:
            yield Finding(
                severity="warning",
                message=f"the imported graph could not be compared with {runtime.name}",
                why=runtime.refusal,
                hint="compare the outputs of `qpipe run` with those of the runtime that you use today",
            )
        for port, sqnr in zip(model.outputs, runtime.sqnr_db, strict=False):
            if sqnr < (self.min_hybrid_db if runtime.is_hybrid else self.min_runtime_db):
                yield Finding(
                    message=f'"{port.label}" of the imported graph is only {sqnr:.1f} dB from {runtime.name}',
                    why="the device would run the graph, not the file",
                    hint="find the first tensor that differs with model.until, and report it as a fault of qpipe",
                )

    def _against_its_codes(self, run: RunFacts, runtime: FileRuntime) -> Iterator[Finding]:
        for output in run.outputs:
            is_near = output.float_sqnr_db >= self.min_hybrid_db
            if not is_near if output.codes_off is None else output.codes_off > self.max_codes:
                distance = (
                    f"{output.float_sqnr_db:.1f} dB" if output.codes_off is None else f"up to {output.codes_off} codes"
                )
                yield Finding(
                    severity="warning" if is_near else "error",
                    message=f'the program gives "{output.name}" {distance} from {runtime.name}',
                    why="it does not compute as the file's own runtime does, so it is no exact replacement",
                    hint="find the first tensor that differs with model.until, or name the float file instead",
                )

    def _compared(self, model: ExportFacts) -> Iterator[Finding]:
        results = [(f'compute "{x.label}"', db) for x, db in zip(model.outputs, model.sqnr_db, strict=True)]
        results += [(f'update the buffer "{name}"', db) for name, db in model.buffers_db.items()]
        for what, sqnr in results:
            if sqnr < self.min_db:
                yield Finding(
                    message=f"the exported graph does not {what} as the module does ({sqnr:.1f} dB)",
                    why="the device would run the graph, not the module",
                    hint="look for randomness, for writes through `.data`, and for code that is skipped in an export",
                )

from collections.abc import Iterator

from qpipe.checks._base import Check, Evidence, Finding, Skip
from qpipe.facts.program import ProgramFacts


class NpuMismatch(Check):
    """Each Ethos-U command stream computes exactly what its TOSA graph does, however the NPU overlaps its operations.

    Vela, the NPU's compiler, takes a TOSA graph and produces a command stream, and for some correct graphs that stream
    is wrong. So each stream runs on qpipe's interpreter, on calibration samples and on random inputs, with two
    different fillings of the scratch memory, and has to equal the TOSA reference model bit for bit. Vela also has to
    give the same output with two different fillings of its own heap.

    The interpreter runs one operation at a time, so the check also searches the stream for hazards: a missing
    `DMA_WAIT` or `KERNEL_WAIT`, a `BLOCKDEP` that lets an operation read what is not yet written, and an operation that
    overwrites what it has yet to read.

    `qpipe check` compares a stream with its graph if `delegates/` is beside the file. Without it, the stream only has
    to run, to have no hazard, and to give outputs that do not depend on what the scratch memory held.

    `fixes: auto` rewrites the graph until the stream is exact, and lowers each `BLOCKDEP` that is too high. If that
    fails, keep the layer that the finding names on the CPU.
    """

    name = "npu-mismatch"

    def run(self, evidence: Evidence) -> Iterator[Finding]:
        delegates = evidence[ProgramFacts].owned_delegates
        streams = {at: x.stream for at, (_, x) in enumerate(delegates) if x.stream}
        if not streams:
            raise Skip("the program has no Ethos-U delegate")
        if evidence.is_audit:
            hint = "build the model with `qpipe build`, which repairs Vela's faults"
        else:
            hint = evidence.fix_hint() or "keep this layer off the NPU with `partitioner.keep_on_cpu`"
        for index, stream in streams.items():
            if stream.fault:
                yield Finding(
                    message=f"the command stream of delegate {index} is wrong: {stream.fault}",
                    why=stream.operation and f"the first NPU operation that differs is {stream.operation}",
                    hint=hint,
                    origin=stream.origin,
                    method=delegates[index][0],
                )
        if unchecked := [index for index, stream in streams.items() if not stream.cases]:
            lacking = "its graph, in delegates/" if evidence.is_audit else "an input on which its graph has a result"
            raise Skip(f"comparing the stream of delegate {unchecked[0]} needs {lacking}")

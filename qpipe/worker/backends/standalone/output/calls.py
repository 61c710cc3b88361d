"""Spells the calls of kernels: one for a stage that runs whole, and a loop of them for a chain."""

from collections.abc import Iterator, Mapping, Sequence

from qpipe.c_api import literals
from qpipe.facts import Origin
from qpipe.worker.backends.standalone.chains import Chain
from qpipe.worker.backends.standalone.kernels import functions
from qpipe.worker.backends.standalone.kernels.functions import CFunction
from qpipe.worker.backends.standalone.kernels.writer import C_TYPES, SCRATCH, Kernel, KernelUse
from qpipe.worker.backends.standalone.output.weights import WeightStruct
from qpipe.worker.backends.standalone.program import CompiledMethod, CompiledProgram, origins
from qpipe.worker.backends.standalone.views import Buffer

_MOST_NAMED = 12


class CallWriter:
    def __init__(
        self,
        program: CompiledProgram,
        method: CompiledMethod,
        number: int,
        kernels: Mapping[Kernel, CFunction],
        weights: WeightStruct,
    ) -> None:
        self._program, self._method, self._kernels, self._weights = program, method, kernels, weights
        self._chain: Chain = method.plan.chains[number]
        self._uses: Sequence[KernelUse] = method.uses[number]

    def comment(self, at: int) -> str:
        """Names the layers that a stage computes."""
        texts = dict.fromkeys(f"{x.op} in {x.module}" if x.module else x.op for x in self._origins(at))
        shown = [
            *list(texts)[:_MOST_NAMED],
            *([f"and {len(texts) - _MOST_NAMED} more"] if len(texts) > _MOST_NAMED else []),
        ]
        return literals.comment(", ".join(shown) or "an input, an output or state")

    def whole(self) -> str:
        function = self._kernels[self._uses[0].kernel]
        if function.may_fail:
            return functions.wrapped(f"      return {function.name}(", self._arguments(0), ");")
        return functions.wrapped(f"      {function.name}(", self._arguments(0), ");") + "\n      break;"

    def by_rows(self) -> str:
        """Spells the body of a chain's function. `done` counts each stage's rows, and `held` its dropped ones."""
        clocks, step = self._chain.clocks, self._chain.ticks_per_round
        lines = [
            f"  int32_t done[{len(clocks)}] = {{0}}, held[{len(clocks) - 1}] = {{0}}, due;",
            f"  for (int32_t tick = {step}; done[{len(clocks) - 1}] < {clocks[-1].access.rows}; tick += {step}) {{",
        ]
        return "\n".join([*lines, *(line for at in range(len(clocks)) for line in self._turn(at)), "  }"])

    def _turn(self, at: int) -> Iterator[str]:
        clock, buffer = self._chain.clocks[at], self._chain.stages[at].call.destination.buffer
        yield f"    /* {self.comment(at)} */"
        yield f"    if ((due = clamp((tick - {clock.delay}) / {clock.period}, 0, {clock.access.rows})) > done[{at}]) {{"
        if clock.readers:
            needed = f"done[{at}]"
            for reader in clock.readers:
                needed = f"clamp({self._first_row(reader)}, 0, {needed})"
            slide = f"AT(uint8_t, {self._offset(buffer)})", str(clock.access.pitches[buffer]), f"held[{at}]", needed
            yield functions.wrapped(f"      held[{at}] = slide(", [*slide, f"done[{at}]"], ");")
        yield functions.wrapped(f"      {self._kernels[self._uses[at].kernel].name}(", self._arguments(at), ");")
        yield f"      done[{at}] = due;\n    }}"

    def _first_row(self, at: int) -> str:
        """Spells the first row that a stage has yet to read, which may lie in the padding."""
        access = self._chain.clocks[at].access
        return f"done[{at}]" + f" * {access.stride}" * (access.stride > 1) + f" - {access.pad}" * (access.pad > 0)

    def _origins(self, at: int) -> list[Origin]:
        return origins(self._chain.stages[at].call, self._method.graph)

    def _offset(self, buffer: Buffer, at: int = 0) -> int:
        line_buffers, scratches, _ = self._chain.layout
        if self._chain.overlay and buffer is SCRATCH:
            return 0
        if self._chain.scratch and (buffer is SCRATCH or buffer in line_buffers):
            return self._program.offset(self._method, self._chain.scratch) + line_buffers.get(buffer, scratches[at])
        return self._program.offset(self._method, buffer)

    def _arguments(self, at: int) -> list[str]:
        use, layers, arguments = self._uses[at], self._origins(at), []
        for variable, (buffer, start) in zip(use.kernel.pointers, use.pointers, strict=True):
            if buffer.values is None:
                offset = self._offset(buffer, at) + start * buffer.element_bytes
                part, offset = (
                    ("STATE", offset - self._program.transient_bytes)
                    if buffer in self._method.slots
                    else ("AT", offset)
                )
                arguments.append(f"{part}({C_TYPES[buffer.dtype]}, {offset}{self._row_offset(at, buffer)})")
            else:
                layer = literals.identifier(f"{layers[0].module or layers[0].op}" if layers else "", "layer")
                member = self._weights.add(f"{layer}_{variable.name}", buffer.values, buffer.alignment)
                arguments.append(f"weights->{member}" + (f" + {start}" if start else ""))
        rows = [f"done[{at}]", "due"] if self._chain.clocks else []
        return [*arguments, *rows, *self._kernels[use.kernel].layer(use)]

    def _row_offset(self, at: int, buffer: Buffer) -> str:
        """Spells the bytes from the start of a buffer to the first row that a stage takes."""
        chain = self._chain
        if not chain.clocks or not (pitch := chain.clocks[at].access.pitches.get(buffer)):
            return ""
        results = [stage.call.destination.buffer for stage in chain.stages]
        row = f"done[{at}]" if buffer is results[at] else self._first_row(at)
        if buffer is not results[at] and chain.clocks[at].access.pad:
            row = f"clamp({row}, 0, INT32_MAX)"
        return (
            f" + ({row} - held[{results.index(buffer)}]) * {pitch}" if buffer in results[:-1] else f" + {row} * {pitch}"
        )

"""Runs the program through the user's own runner, and compares what it writes in the same way."""

import math
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from qpipe.errors import StageError, ToolError
from qpipe.facts import FORWARD, Port
from qpipe.facts.model import LowerFacts
from qpipe.facts.numerics import RunnerFacts
from qpipe.facts.program import ProgramFacts, element_bytes
from qpipe.jobs import DELEGATES, PROGRAM, SOURCES, Runner
from qpipe.worker.analysis import accuracy
from qpipe.worker.frontend.data import labels
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.quantize import interface
from qpipe.worker.steps.baseline import OUTPUTS
from qpipe.worker.steps.evaluate import compare

_KEY = ("verify", "command")


def run(job: Runner, out: Path) -> RunnerFacts:
    # Each call starts a program afresh, so with state only the first sample has a reference.
    # Raw files do not say their sizes, and only the first sample is sure to have the greatest.
    ports = job.lower.facts(LowerFacts)
    only_first = job.program.facts(ProgramFacts).main.state or ports.feeds or ports.varies
    floats = Series(job.baseline.folder / OUTPUTS)
    count = 1 if only_first else min(job.count, len(floats))
    rows = [index * len(floats) // count for index in range(count)]  # from all over, since files are often sorted
    compared = compare(job, _outputs(job, rows), ports.only(FORWARD).outputs, rows, out)
    scored = labels.scored(job.samples.folder, floats.select(rows), ports.outputs, rows=rows)
    float_score = accuracy.score(*scored, job.metric)
    return RunnerFacts(engines=[Path(job.command[0]).name], float_score=float_score, **compared)


def _outputs(job: Runner, rows: list[int]) -> Iterator[list[Tensor]]:
    ports, program = job.lower.facts(LowerFacts).only(FORWARD), job.program.facts(ProgramFacts).main
    for sample in Series(job.samples.folder / "inputs").select(rows, range(len(ports.inputs))):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            # A copy, so that no runner can damage the cache.
            if (job.program.folder / PROGRAM).exists():
                shutil.copyfile(job.program.folder / PROGRAM, folder / PROGRAM)
            for part in (part for part in (DELEGATES, SOURCES) if (job.program.folder / part).exists()):
                shutil.copytree(job.program.folder / part, folder / part)
            inputs = [folder / f"input-{index}.bin" for index in range(len(sample))]
            for file, tensor in zip(inputs, interface.encode(sample, ports.inputs), strict=True):
                file.write_bytes(tensor.numpy().tobytes())
            _call(expand(job.command, folder / PROGRAM, inputs, folder / "output"), job, folder)
            declared = zip(ports.outputs, program.outputs, strict=True)
            yield [_read(folder / f"output-{index}.bin", port, x.dtype) for index, (port, x) in enumerate(declared)]


def expand(command: list[str], pte: Path, inputs: list[Path], output: Path) -> list[str]:
    """A word with `{input}` repeats for each input, together with the flag before it if there is one."""
    words: list[str] = []
    values = {"{pte}": pte, "{sources}": pte.with_name(SOURCES), "{output}": output}
    values |= {f"{{input{index}}}": file for index, file in enumerate(inputs)}
    for word in command:
        for placeholder, value in values.items():
            word = word.replace(placeholder, str(value))
        if word == "{inputs}":
            words += map(str, inputs)
        elif "{input}" in word:
            flag = [words.pop()] if word == "{input}" and words[-1].startswith("-") else []
            words += [part for file in inputs for part in (*flag, word.replace("{input}", str(file)))]
        else:
            words.append(word)
    return words


def _call(command: list[str], job: Runner, folder: Path) -> None:
    # It stays in the job's process group, which ends with the job, so nothing that it starts outlives the build.
    with (folder / "log").open("w+", errors="replace") as log:
        try:
            status = subprocess.run(
                command, cwd=job.folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log, timeout=job.timeout
            ).returncode
        except OSError as error:
            raise ToolError(f"cannot start the runner {command[0]}: {error.strerror}", key=_KEY) from None
        except subprocess.TimeoutExpired:
            message = f"the runner did not finish within its time limit of {job.timeout:g} s"
            raise StageError(message, hint="raise verify.timeout if it only needs longer", key=_KEY) from None
        finally:
            log.seek(0)
            print(output := log.read())
    if status:
        raise StageError(
            f"the runner ended with status {status}", hint=output.strip().rpartition("\n")[2] or None, key=_KEY
        )


def _read(file: Path, port: Port, dtype: str) -> Tensor:
    expected = math.prod(port.shape) * element_bytes(dtype)
    data = file.read_bytes() if file.exists() else None
    if data is None or len(data) != expected:
        wrote = f"no {file.name}" if data is None else f"{len(data)} bytes to {file.name}"
        hint = "it has to write each output's raw bytes to {output}-0.bin, {output}-1.bin and so on"
        raise StageError(f'the runner wrote {wrote}; output "{port.name}" has {expected} bytes', hint=hint, key=_KEY)
    return torch.frombuffer(bytearray(data), dtype=getattr(torch, dtype)).reshape(port.shape)

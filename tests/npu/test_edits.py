"""Good streams, edited: into wrong ones, which the comparison catches, and into broken ones, which do not run."""

import random
import struct
from dataclasses import replace

import numpy as np
import pytest

from qpipe.worker.backends.ethos_u.interpreter import Interpreter, StreamError, commands
from qpipe.worker.backends.ethos_u.interpreter.blob import Blob, unwrap
from qpipe.worker.backends.ethos_u.interpreter.hardware import Hardware
from qpipe.worker.backends.ethos_u.vela import blame, comparison
from qpipe.worker.backends.tosa.graph import Graph
from tests.npu.support import U55, U85, graph_of, trials
from tests.zoo.random_tosa import vela_flags

STOP, BRANCH = 0x0000, 0x4100


class Good:
    """Two convolutions. Every edit is of the second, which is therefore the operation to blame."""

    def __init__(self, target):
        graph = graph_of(lambda f: f.conv(f.conv(f.input(1, 6, 6, 8), 16), 8, (3, 3)))
        self.trials = trials(graph, vela_flags(target, "Sram_Only"))
        self.stream = self.trials.compile([])
        self.blob = Blob.read(self.stream.blob)
        configuration, self.words = unwrap(self.blob.driver_payload)
        self.commands = list(commands.decode(self.words, Hardware.from_configuration(configuration)))

    def last(self, name):
        return next(command for command in reversed(self.commands) if command.name == name)

    def _with(self, part, offset, data):
        blob, start = bytearray(self.stream.blob), self.stream.blob.index(part) + offset
        blob[start : start + len(data)] = data
        return replace(self.stream, blob=bytes(blob), other_blob=bytes(blob))

    def with_command(self, offset, layout, *fields):
        return self._with(self.words, offset, struct.pack(f"<{layout}", *fields))

    def with_payload(self, name, change):
        return self.with_command(self.last(name).offset + 4, "I", self.last(name).payload + change)

    def with_constants(self, offset, data):
        return self._with(self.blob.constants, offset, data)

    def with_bit_flipped(self, base, offset, bit):
        offset += self.last(base).payload
        return self.with_constants(offset, bytes([self.blob.constants[offset] ^ 1 << bit]))

    def with_one_weight_changed(self):
        """Weights are compressed, so Vela encodes the new ones."""
        block = self.trials.block
        kernel = block.tensors[block.computations[-2].inputs[1]]
        values = kernel.values().copy()
        values[100] = -values[100]
        edited = replace(block, tensors={**block.tensors, kernel.name: replace(kernel, values=lambda: values)})
        other = Blob.read(self.trials.vela.compile(Graph((edited,)).serialized()).blob)
        assert other.driver_payload == self.blob.driver_payload
        return self.with_constants(0, other.constants)

    def fault(self, stream):
        return comparison.fault(stream, self.trials.block, self.trials.expected)


@pytest.fixture(scope="module", params=[U55, U85])
def good(request):
    good = Good(request.param)
    assert good.fault(good.stream) is None
    return good


EDITS = {
    "address": lambda good: good.with_payload("IFM_BASE0", -16 if good.last("IFM_BASE0").payload else 16),
    "stride": lambda good: good.with_payload("IFM_STRIDE_Y", -16),
    "scale": lambda good: good.with_bit_flipped("SCALE_BASE", 7, 7),
    "bias": lambda good: good.with_bit_flipped("SCALE_BASE", 1, 4),
    "weight": Good.with_one_weight_changed,
    "zero point": lambda good: good.with_command(good.last("OFM_ZERO_POINT").offset + 2, "H", 77),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_caught_and_its_operation_named(good, edit):
    stream = EDITS[edit](good)
    assert "values of its output 0 differ from the graph's" in good.fault(stream)
    assert blame.first_wrong_operation(stream, good.trials.expected).startswith(str(good.last("NPU_OP_CONV")))


def test_an_output_that_is_partly_left_unwritten_is_caught(good):
    height = good.last("OFM_HEIGHT_M1")
    stream = good.with_command(height.offset + 2, "H", height.parameter - 1)
    assert "differ from the graph's" in good.fault(stream)


def test_two_blobs_that_differ_are_a_fault(good):
    other = EDITS["weight"](good).blob
    assert "change with what Vela's heap held" in good.fault(stream := replace(good.stream, other_blob=other))
    assert "whose weights or scales change" in blame.first_wrong_operation(stream, good.trials.expected)


def test_an_unknown_command_is_named_with_its_offset(good):
    offset = good.last("NPU_OP_CONV").offset
    assert good.fault(good.with_command(offset, "H", 0x00FE)) == f"the command 0x00fe at offset {offset:#x} is unknown"


@pytest.mark.parametrize(("register", "access"), [("IFM_BASE0", "reads"), ("OFM_BASE0", "writes")])
def test_an_access_outside_a_region_is_named_with_its_offset(good, register, access):
    fault = good.fault(good.with_payload(register, 1 << 20))
    assert fault.startswith(f"{good.last('NPU_OP_CONV')} {access} bytes")
    assert "outside the scratch" in fault


def test_the_constants_cannot_be_written(good):
    assert "constants" in good.fault(good.with_command(good.last("OFM_REGION").offset + 2, "H", 0))


def test_weights_that_do_not_decode_do_not_end_the_process(good):
    stream = good.with_constants(good.last("WEIGHT_BASE").payload, bytes(good.last("WEIGHT_LENGTH").payload))
    assert good.fault(stream).startswith(f"{good.last('NPU_OP_CONV')} has")


def test_a_stream_without_an_end_is_refused(good):
    assert "without NPU_OP_STOP" in good.fault(good.with_command(good.last("NPU_OP_STOP").offset, "H", 0x0001))


def test_an_endless_stream_is_stopped():
    good = Good(U85)
    words = good.words[: good.last("NPU_OP_STOP").offset] + struct.pack("<HHIHH", BRANCH, 0, 0, STOP, 0)
    header = good.blob.driver_payload[: -len(good.words) - 2] + struct.pack("<H", len(words) // 4)
    interpreter = Interpreter(replace(good.blob, driver_payload=header + words))
    with pytest.raises(StreamError, match=r"NPU_OP_BRANCH at offset 0x\w+ (loops for ever|is still looping)"):
        interpreter.run([np.zeros((1, good.blob.inputs[0].bytes), np.uint8)])


def test_any_cut_of_a_blob_is_refused(good):
    for size in range(0, good.stream.blob.index(b"vela_end_stream"), 37):
        with pytest.raises(StreamError):
            Interpreter(Blob.read(good.stream.blob[:size]))


@pytest.mark.slow
def test_random_damage_is_an_answer_and_never_a_crash(good):
    rng = random.Random(0)
    damaged = (good.with_command(rng.randrange(len(good.words)), "B", rng.randrange(256)) for _ in range(60))
    assert sum(good.fault(stream) is not None for stream in damaged) > 30

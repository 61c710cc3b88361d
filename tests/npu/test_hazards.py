"""Faults in the order of a stream's operations, which the interpreter's results cannot show."""

import itertools
import random
import re
import struct
from dataclasses import replace

import numpy as np
import pytest

from qpipe.worker.backends.ethos_u.interpreter import Interpreter, blob, commands
from qpipe.worker.backends.ethos_u.interpreter.blob import Blob, unwrap
from qpipe.worker.backends.ethos_u.interpreter.editing import with_safe_blockdep
from qpipe.worker.backends.ethos_u.interpreter.footprints import Footprint
from qpipe.worker.backends.ethos_u.interpreter.hazards import EarlyStart
from qpipe.worker.backends.ethos_u.interpreter.memory import Machine
from qpipe.worker.backends.ethos_u.interpreter.operations import Operation
from tests.npu.support import U55, U65, U85, compiled, graph_of, repaired, trials
from tests.npu.test_control_flow import loop
from tests.zoo.vela_faults import FAULTS

NPUS = "ethos-u55-32", U55, U65, U85


class Listing:
    """A right stream, and edits of its commands."""

    def __init__(self, graph, target, *settings):
        self.stream, self.fault = compiled(graph, target, *settings)
        assert self.fault(self.stream) is None
        self.hardware, self.words = self.stream.interpreter.hardware, words_of(self.stream)
        self.commands = list(commands.decode(self.words, self.hardware))

    def named(self, name):
        return [command for command in self.commands if command.name == name]

    def holding(self, data):
        return replace(self.stream, blob=data, other_blob=data)

    def without(self, command):
        words = self.words[: command.offset] + self.words[command.offset + 4 :]
        return self.holding(blob.with_stream(self.stream.blob, words))

    def setting(self, changed, parameter=None, payload=None):
        words = bytearray(self.words)
        for command in changed:
            if parameter is not None:
                struct.pack_into("<H", words, command.offset + 2, parameter)
            if payload is not None:
                struct.pack_into("<I", words, command.offset + 4, payload)
        return self.holding(blob.with_stream(self.stream.blob, bytes(words)))

    def hasty(self):
        return self.setting(self.named("BLOCKDEP"), 7 if self.hardware.is_u85 else 3)


def words_of(stream):
    return unwrap(Blob.read(stream.blob).driver_payload)[1]


def operations(stream):
    return [x for x in stream.interpreter.actions if isinstance(x, Operation)]


def blockdeps(stream):
    return [operation.blocks.blockdep for operation in operations(stream) if operation.blocks]


def layers(f):
    """DMA brings their weights, and their tables, of which the NPU holds one at a time at 16 bits."""
    x = f.input(1, 8, 8, 64)
    for _ in range(3):
        x = f.table(f.conv(x, 64, (3, 3), padding=(1, 1)))
    return f.pool(f.pool(x, "MAX", (3, 3)), "MAX", (3, 3))


@pytest.fixture(scope="module", params=NPUS)
def good(request):
    return Listing(graph_of(layers, dtype="int16"), request.param, "Shared_Sram")


@pytest.mark.parametrize("wait", ["DMA_WAIT", "KERNEL_WAIT"])
def test_each_wait_is_missed(good, wait):
    faults = [good.fault(good.without(command)) for command in good.named(f"NPU_OP_{wait}")]
    assert faults
    assert all(f"since no {wait} between them" in str(fault) for fault in faults), faults


@pytest.mark.parametrize("wait", ["DMA_WAIT", "KERNEL_WAIT"])
def test_a_wait_that_leaves_one_more_in_flight_is_caught(good, wait):
    faults = [good.fault(good.setting([x], x.parameter + 1)) for x in good.named(f"NPU_OP_{wait}")]
    assert all(f"since no {wait} between them" in str(fault) for fault in faults), faults


def test_a_missing_wait_names_both_operations(good):
    wait = good.named("NPU_OP_DMA_WAIT")[0]
    hazard = good.setting([wait], 3).interpreter.hazards[0]
    assert hazard.operation.command.offset == wait.offset + 4
    assert re.match("may read its (weights|scales|table) before NPU_OP_DMA_START at offset", hazard.problem)


def test_a_blockdep_that_is_too_high_is_caught_and_lowered(good):
    hasty = good.hasty()
    assert "since its BLOCKDEP is" in good.fault(hasty)
    mended = good.holding(with_safe_blockdep(hasty.blob, hasty.interpreter.hazards))
    assert good.fault(mended) is None
    assert all(ours >= velas for ours, velas in zip(blockdeps(mended), blockdeps(good.stream), strict=True))


def test_a_blockdep_is_lowered_no_further_than_it_must_be(good):
    hasty = good.hasty()
    timid = [replace(hazard, safe=hazard.safe + 1) for hazard in hasty.interpreter.hazards]
    left = good.holding(with_safe_blockdep(hasty.blob, timid)).interpreter.hazards
    assert len({hazard.chain for hazard in left}) == len({hazard.chain for hazard in timid})


@pytest.mark.parametrize("target", NPUS)
@pytest.mark.parametrize("operand", ["IFM", "IFM2"])
def test_blockdep_holds_for_either_operand(target, operand):
    def product(f):
        pair = [f.pool(f.input(1, 4, 4, 16), "MAX", (3, 3), padding=(1, 1)), f.input(1, 4, 4, 16)]
        written = f.transpose(pair[0], 0, 2, 1, 3)  # so that the U85 does not chain the two
        return f.binary("SUB", *[written, pair[1]][:: 1 if operand == "IFM" else -1])

    listing = Listing(graph_of(product), target)
    assert f"may read its {operand} before" in listing.hasty().interpreter.hazards[-1].problem


def test_a_later_operation_of_a_chain_counts_too():
    def chain(f):
        late = f.transpose(f.input(1, 4, 4, 16), 0, 2, 1, 3)
        return f.binary("MUL", f.binary("ADD", f.input(1, 4, 4, 16), f.input(1, 4, 4, 16)), late)

    listing = Listing(graph_of(chain), U85)
    (hazard,) = (hasty := listing.hasty()).interpreter.hazards
    assert [x.mode for x in hazard.chain] == ["ADD", hazard.operation.mode] == ["ADD", "MUL"]
    assert blockdeps(listing.holding(with_safe_blockdep(hasty.blob, [hazard]))) == [7, 0, 0]


def test_the_smallest_npus_keep_their_accumulators_off_a_table_in_use():
    listing = Listing(graph_of(lambda f: f.conv(f.table(f.input(1, 32, 32, 16)), 16)), "ethos-u55-32")
    assert "may put its accumulators over the table" in listing.fault(listing.hasty())


def test_a_loop_keeps_its_branches_when_commands_are_put_in():
    listing = Listing(loop(), U85)
    hasty = listing.hasty()
    assert hasty.interpreter.hazards
    assert listing.fault(listing.holding(with_safe_blockdep(hasty.blob, hasty.interpreter.hazards))) is None


def test_operations_stay_in_flight_across_a_branch():
    listing = Listing(loop(), U85)
    hazards = listing.setting(listing.named("NPU_OP_DMA_WAIT"), 3).interpreter.hazards
    writers = ((hazard.operation, hazard.problem.split(" at offset ")[1].split()[0]) for hazard in hazards)
    assert any(int(earlier, 16) > operation.command.offset for operation, earlier in writers)


@pytest.mark.parametrize("target", NPUS)
def test_an_operation_in_place_may_not_overtake_itself(target):
    listing = Listing(graph_of(lambda f: f.pool(f.input(1, 64, 64, 16), "MAX", (3, 3), padding=(1, 1))), target)
    (source,), (output,) = listing.named("IFM_BASE0"), listing.named("OFM_BASE0")
    (hazard,) = listing.setting([output], payload=source.payload).interpreter.hazards
    assert (hazard.operation.mode, hazard.problem) == ("MAX", "overwrites a part of its IFM that it has yet to read")


@pytest.mark.parametrize("target", NPUS)
def test_an_output_may_trail_its_input_but_not_lead_it(target):
    listing = Listing(graph_of(lambda f: f.relu(f.input(1, 64, 64, 16))), target)

    def hazards(source, output):
        words = bytearray(listing.words)
        for name, address in (("IFM_BASE0", source), ("OFM_BASE0", output)):
            struct.pack_into("<I", words, listing.named(name)[0].offset + 4, address)
        edited = Blob.read(blob.with_stream(listing.stream.blob, bytes(words)))
        return Interpreter(replace(edited, scratch_bytes=1 << 20)).hazards

    row = 64 * 16
    assert (hazards(0, 0), hazards(64 * row - 16, 0)) == ([], [])
    assert "that it has yet to read" in hazards(0, 63 * row)[0].problem


@pytest.mark.parametrize("fault", [x for x in FAULTS if x.fix == "block-dependency"], ids=str)
def test_the_repair_changes_one_operation_and_not_the_graph(fault):
    asked = trials(fault.graph, fault.flags)
    plain, outcome = asked.compile([]), repaired(asked, fault.target)
    (hazard,) = plain.interpreter.hazards
    assert isinstance(hazard, EarlyStart)
    assert blockdeps(outcome.stream) == [*blockdeps(plain)[:-1], hazard.safe]
    assert (outcome.graph, len(words_of(outcome.stream))) == (fault.graph.serialized(), len(words_of(plain)) + 8)


def test_a_blob_with_its_own_commands_is_unchanged(good):
    assert blob.with_stream(good.stream.blob, good.words) == good.stream.blob


@pytest.mark.parametrize("target", [U55, U85])
def test_a_footprint_is_the_bytes_that_the_interpreter_writes(target):
    def cascade(f):
        x = f.conv(f.input(1, 32, 8, 3), 40, (3, 3), padding=(1, 1))
        return f.transpose(f.conv(f.conv(x, 24, (3, 3), padding=(1, 1)), 3), 0, 2, 1, 3)

    stream, _ = compiled(graph_of(cascade, dtype="int16"), target, "Shared_Sram", "--optimise=Size")
    places, rng = [x.writes for x in operations(stream) if x.writes], random.Random(0)
    assert max(len(place.pieces) for place in places) > 1
    for place in places:
        footprints, written = [], []
        for _ in range(3):
            box = tuple(range(*sorted(rng.sample(range(-1, size + 2), 2))) for size in place.shape)
            machine = Machine({place.region: np.zeros((1, place.span[1]), np.uint8)})
            values = np.zeros((1, *place.shape), place.dtype)
            values[:, *(slice(max(axis.start, 0), axis.stop) for axis in box)] = ~place.dtype.type(0)
            place.write(machine, values)
            footprints.append(Footprint.of(place, box))
            written.append(set(np.flatnonzero(machine.memory[place.region])))
            assert set(footprints[-1].addresses()) == written[-1]
        for first, second in itertools.combinations(range(3), 2):
            assert footprints[first].meets(footprints[second]) == bool(written[first] & written[second])

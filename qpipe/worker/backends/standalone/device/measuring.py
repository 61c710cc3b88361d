"""Measures linked firmware on an emulator."""

from collections.abc import Mapping, Sequence

from qpipe.facts.firmware import CpuCost
from qpipe.facts.program import Instruction, Method, ProgramFacts
from qpipe.worker.backends.standalone.device import cycles
from qpipe.worker.backends.standalone.device.cpus import Cpu
from qpipe.worker.backends.standalone.device.emulator import Emulator
from qpipe.worker.backends.standalone.device.linking import Image
from qpipe.worker.backends.standalone.device.on_qemu import Qemu
from qpipe.worker.backends.standalone.device.on_unicorn import Unicorn
from qpipe.worker.runtime import harness
from qpipe.worker.runtime.c_program import CInterface, require_ok, signature_of

_SAMPLES = 1000
"""An emulator that samples takes about so many of a call, if that is at least a tenth of its method."""


def emulator_for(image: Image, cpu: Cpu, facts: ProgramFacts) -> Emulator:
    """The limit allows for float arithmetic in software, and for a compiler that does not optimize."""
    work = (
        x.kernel.macs + 50 * sum(y.elements for y in (*x.reads, *x.writes)) for x in facts.instructions() if x.kernel
    )
    limit = 10**7 + 1000 * sum(work) + 100 * image.flash_bytes
    emulator = Unicorn(image, cpu, limit) if cpu.unicorn else Qemu(image, limit)
    emulator.attach(harness.driver_for(x.backend for x in facts.delegates))
    return emulator


def measured(facts: ProgramFacts, emulator: Emulator, core: str, inputs: Mapping[str, Sequence[bytes]]) -> ProgramFacts:
    """Adds the figures of the firmware, running each method on its `inputs`."""
    assert facts.firmware
    image, program = emulator.image, CInterface(emulator, facts.firmware.symbol, signature_of(facts))
    emulator.paint_stack()
    program.init()
    totals = {}
    for name, given in inputs.items():
        program.write_inputs(name, given)
        profile = emulator.profile(program.function(name, "run"))
        require_ok(profile.result)
        totals[name] = profile.instructions
    memory = {"static_bytes": image.data.size + image.arena.size, "stack_bytes": emulator.deepest_stack()}

    def with_costs(method: Method) -> Method:
        program.write_inputs(method.name, inputs[method.name])
        period, costs = max(totals[method.name] // (10 * _SAMPLES), 50), []
        for number in facts.calls(method.name):
            profile = emulator.profile(f"{program.symbol}_call", program.arena, number, period=period)
            costs.append(CpuCost(instructions=profile.instructions, cycles=cycles.estimate(profile, image.code, core)))
        # What `run` itself executes counts a cycle each.
        total = totals[method.name]
        whole = CpuCost(instructions=total, cycles=total + sum(x.cycles - x.instructions for x in costs))
        return method.model_copy(
            update={"cost": whole, "instructions": list(map(_costing, method.instructions, costs))}
        )

    program.init()
    firmware = facts.firmware.model_copy(update=memory | {"emulator": emulator.name})
    methods = list(map(with_costs, facts.methods))
    return facts.model_copy(update={"bytes": image.flash_bytes, "firmware": firmware, "methods": methods})


def _costing(instruction: Instruction, cost: CpuCost) -> Instruction:
    assert instruction.kernel
    return instruction.model_copy(update={"kernel": instruction.kernel.model_copy(update={"cost": cost})})

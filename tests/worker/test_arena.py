"""Memory plans for random programs are safe, tight, and proved so by `memory-plan`."""

import random

import numpy as np
import torch

from qpipe import checks
from qpipe.checks import Evidence
from qpipe.facts import lifetimes
from qpipe.facts.program import Allocators, Delegate, Instruction, Method, ProgramFacts, Slot, Tensor
from qpipe.spec.target_section import TargetSpec
from qpipe.worker.pte import arena
from qpipe.worker.runtime.overlay import overlaid

BACKEND = "EthosUBackend"


def program(seed, offsets=None, size=0, *, partitions):
    """A chain with skips. Each partition has its inputs side by side in its scratch, and its output anywhere."""
    rng = random.Random(seed)

    def tensor(index):
        shape, offset = [16 * rng.randint(1, 40)], (offsets or {}).get(index, 0)
        return Tensor(id=index, dtype="int8", shape=shape, dim_order=[0], arena=1, offset=offset, has_data=False)

    tensors, steps, delegates = [tensor(0)], [], []
    for index in range(rng.randint(1, 12)):
        reads, result = [tensors[-1], *rng.sample(tensors[:-1], min(index, rng.choice([0, 0, 1])))], tensor(index + 1)
        tensors.append(result)
        if not partitions or (index and rng.random() < 0.5):
            steps.append(Instruction(index=index, op="aten::add.out", reads=reads, writes=[result]))
            continue
        starts = [*[0, reads[0].bytes][: len(reads)], 16 * rng.randint(0, 30)]
        slots = [
            Slot(shape=x.shape, element_bytes=1, is_float=False, offset=at)
            for x, at in zip((*reads, result), starts, strict=True)
        ]
        scratch = max(slot.offset + slot.shape[0] for slot in slots) + 16 * rng.randint(0, 9)
        steps.append(Instruction(index=index, op=BACKEND, delegate=len(delegates), reads=reads, writes=[result]))
        delegates.append(
            Delegate(backend=BACKEND, bytes=1, options={}, inputs=slots[:-1], outputs=slots[-1:], scratch_bytes=scratch)
        )
    return Method(
        name="forward",
        inputs=tensors[:1],
        outputs=tensors[-1:],
        state=[],
        instructions=steps,
        delegates=delegates,
        arenas=[0, size],
        allocators={32: Allocators(method=0, temporary=0, announced=0)},
        branches=False,
    )


def planned(seed, *, partitions, overlay):
    placement = arena.place(program(seed, partitions=partitions), overlay=overlay)
    return program(seed, placement.offsets, placement.size, partitions=partitions)


def faults(method, *, overlay):
    evidence = Evidence(TargetSpec(name="ethos-u55-128"))
    evidence.add(ProgramFacts(sha256="", bytes=0, methods=[method], constants={}, without_kernel=[], overlay=overlay))
    return list(checks.registry()["memory-plan"]().run(evidence))


def result_of(method, *, overlay):
    """Each call sums its operands, on one buffer as on a device."""
    memory = torch.zeros(method.arenas[1], dtype=torch.int8)

    def view(x):
        return memory[x.offset : x.offset + x.bytes]

    def call(_, values):
        *operands, result = values
        total = sum(np.resize(x.numpy(), len(result)) for x in operands) + np.int8(1)
        result.copy_(torch.from_numpy(total))

    delegate = overlaid(call, method) if overlay else call
    view(method.inputs[0]).copy_(torch.arange(method.inputs[0].bytes) % 101)
    for step in method.instructions:
        (call if step.delegate is None else delegate)(b"", [view(x) for x in (*step.reads, *step.writes)])
    return view(method.outputs[0]).tolist()


def test_a_plan_reaches_the_bound_of_live_bytes():
    for seed in range(100):
        method = planned(seed, partitions=False, overlay=False)
        assert not faults(method, overlay=False)
        assert method.arenas[1] == lifetimes.peak(lifetimes.lives(method)), seed


def test_an_overlay_is_safe_and_a_plan_that_ignores_it_is_caught_both_ways():
    caught = 0
    for seed in range(100):
        apart, together = (planned(seed, partitions=True, overlay=x) for x in (False, True))
        expected, scratch = result_of(apart, overlay=False), max(x.scratch_bytes for x in apart.delegates)
        assert not faults(together, overlay=True), seed
        assert result_of(together, overlay=True) == expected, seed
        assert max(together.arenas[1], scratch) <= apart.arenas[1] + scratch + 32
        if result_of(apart, overlay=True) != expected:
            assert faults(apart, overlay=True), seed
            caught += 1
    assert caught > 20

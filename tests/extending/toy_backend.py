"""A backend with its own delegate, in one file: an accelerator that negates, and clamps at zero."""

import json
import math

import torch
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult

from qpipe.facts.program import Estimate, Slot
from qpipe.targets import DelegateKind, Target
from qpipe.worker.backends.base import Backend, DelegateSupport, Signature

KIND = DelegateKind("ToyDelegate", f"{__name__}:ToySupport", library="toy_driver", place="npu", estimator="Toy")
TOY = Target("toy", "toy", f"{__name__}:Toy", schemes=(), delegate_kind=KIND)
OPERATORS = {"aten.neg.default": torch.neg, "aten.relu.default": torch.relu}


def _calls(program):
    return [node for node in program.graph.nodes if getattr(node.target, "__name__", "") in OPERATORS]


class ToyDelegate(BackendDetails):
    """Its compiler has a fault, for verification to find: it does each operator only once."""

    @staticmethod
    def preprocess(program, compile_specs):
        steps = list(dict.fromkeys(node.target.__name__ for node in _calls(program)))
        return PreprocessResult(json.dumps({"steps": steps, "shape": _calls(program)[0].meta["val"].shape}).encode())


class ToyPartitioner(Partitioner):
    def partition(self, program):
        for node in _calls(program):
            node.meta["delegation_tag"] = "toy"
        return PartitionResult(program, {"toy": DelegationSpec(KIND.id, [])})


class Toy(Backend):
    def partitioner(self, hooks):
        return ToyPartitioner()


class ToySupport(DelegateSupport):
    def engine(self, native):
        return "the toy's simulator"

    def read(self, blob):
        slots = [Slot(shape=json.loads(blob)["shape"], element_bytes=4, is_float=True)]
        return Signature(inputs=slots, outputs=slots)

    def runner(self, payload):
        def run(tensors):
            value, output = tensors
            for step in json.loads(payload.blob)["steps"]:
                value = OPERATORS[step](value)
            output.copy_(value)

        return run

    def estimate(self, payload):
        blob = json.loads(payload.blob)
        cycles = len(blob["steps"]) * math.prod(blob["shape"])
        return Estimate(cycles=cycles, macs=0, sram_bytes=0, flash_bytes=0, dram_bytes=0, fast_scratch_bytes=0)

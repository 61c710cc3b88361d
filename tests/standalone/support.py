"""Compiles TOSA graphs to C directly, and compares that with the reference model."""

import random
from pathlib import Path

import numpy as np
import pytest
import tosa_serializer as ts

from qpipe.c_api.names import Naming
from qpipe.facts import Port
from qpipe.facts.program import Method, Tensor
from qpipe.facts.signature import ProgramSignature
from qpipe.host import qemu
from qpipe.spec.sections import FirmwareSpec
from qpipe.targets.cores import CORES
from qpipe.worker.backends.standalone import comparison
from qpipe.worker.backends.standalone.device import linking, measuring
from qpipe.worker.backends.standalone.device.cpus import CPUS
from qpipe.worker.backends.standalone.generating import GeneratedProgram
from qpipe.worker.backends.standalone.joining import MethodGraph
from qpipe.worker.backends.standalone.kernels.stage import CoreModel
from qpipe.worker.backends.standalone.program import Tuning
from qpipe.worker.backends.tosa.graph import Graph, numpy_type
from qpipe.worker.runtime.c_program import CInterface, entry_points, signature_of
from tests.zoo import random_tosa
from tests.zoo.tosa_layers import Layers

M0, M3, M4, M55 = "cortex-m0plus", "cortex-m3", "cortex-m4", "cortex-m55"
WARNINGS = "-Wall", "-Wextra", "-Wconversion", "-Wshadow", "-Wdouble-promotion", "-pedantic", "-Werror"
needs_qemu = pytest.mark.skipif(not qemu.version(), reason="QEMU is not installed")


def standalone(core=M4, **keys):
    return {"name": core, "runtime": "standalone", **keys}


class Compiled:
    """A graph as C in a folder of its own."""

    def __init__(self, graph, folder="c", core=M4, isa=None, **tuning):
        self.block = block = Graph.read(graph.serialized()).main
        sides = [[self._tensor(at, name) for at, name in enumerate(side)] for side in (block.inputs, block.outputs)]
        inputs, outputs = ([Port(name=f"x{x.id}", shape=x.shape, dtype=x.dtype) for x in side] for side in sides)
        empty = {"state": [], "instructions": [], "delegates": [], "arenas": [], "allocators": {}, "branches": False}
        method = Method(name="forward", inputs=sides[0], outputs=sides[1], **empty)
        generated = GeneratedProgram(
            [MethodGraph(method, block, {}, {}, {}, set())],
            ProgramSignature(inputs=inputs, outputs=outputs),
            Naming(symbol="model", stem="model", header="model.h"),
            None,
            "a test",
            FirmwareSpec(),
            Tuning(CoreModel(core, isa or CORES[core][-1]), **tuning),
        )
        self.facts, self.text = generated.facts, Path(folder, "model.c")
        self.sources = [file for file in generated.write(Path(folder)) if file.suffix == ".c"]

    def _tensor(self, id, name):
        shape, dtype = list(self.block.tensors[name].shape), numpy_type(self.block.tensors[name].dtype).name
        return Tensor(id=id, dtype=dtype, shape=shape, dim_order=[], arena=1, offset=0, has_data=False)

    def cases(self):
        """Small values, and then the extremes."""
        draw, inputs = np.random.default_rng(0).normal, self.facts.main.inputs
        small = [draw(0, 1 if x.is_float else 30, x.elements).astype(x.dtype).tobytes() for x in inputs]
        first = comparison.Case("forward", small, is_real=False)
        return [first, *comparison.extremes(first, inputs)]

    def image(self, core=M4, compiler=None, *flags):
        roots = entry_points("model", signature_of(self.facts))
        return linking.link(self.sources, CPUS[core], compiler, roots, "model", flags)

    def emulator(self, core=M4, *toolchain):
        return measuring.emulator_for(self.image(core, *toolchain), CPUS[core], self.facts)

    def on(self, processor, cases=None):
        program = CInterface(processor, "model", signature_of(self.facts))
        return comparison.Comparison(self.facts, {"forward": self.block}).on(program, cases or self.cases())

    def results(self, processor, cases=None):
        program, found = CInterface(processor, "model", signature_of(self.facts)), []
        program.init()
        for case in cases or self.cases():
            program.write_inputs("forward", case.inputs)
            program.run("forward")
            found.append(program.read_outputs("forward"))
        return found

    def emulated(self, *toolchain):
        with self.emulator(*toolchain) as emulator:
            return self.on(emulator)

    def edit(self, old, new):
        text = self.text.read_text()
        assert old in text
        self.text.write_text(text.replace(old, new, 1))


class ExtremeLayers(Layers):
    """Its scales reach the ends of what a shift can hold, and its zero points the ends of the codes."""

    def zero_point(self):
        return 0 if self.is_wide else int(self.random.choice([-128, 127, 0, 5]))

    def rescale(self, x, scale, dtype=None, zero=None, unsigned=(False, False)):
        if dtype is None:
            factors = 2.0 ** self.random.choice([0, 0, 0, 3, -7, -40], np.shape(scale))
            scale = np.maximum(scale * factors, 2.0**-31.5)
        result = super().rescale(x, scale, dtype, zero, unsigned)
        if (attributes := self.build.operators[-1].attributes)["scale32"] and self.random.random() < 0.3:
            attributes["rounding_mode"] = ts.RoundingMode.DOUBLE_ROUND
        return result


def rounding_twice(graph):
    for operator in graph.main.operators:
        if operator.op == "RESCALE" and operator.attributes["scale32"]:
            operator.attributes["rounding_mode"] = ts.RoundingMode.DOUBLE_ROUND
    return graph


def random_graph(seed):
    drawing = random_tosa.Drawing(random.Random(seed), is_u85=True)
    drawing.largest = 2_000
    if seed % 2:
        drawing.layers = ExtremeLayers(seed, drawing.layers.dtype, drawing.layers.weights)
    return drawing.graph()

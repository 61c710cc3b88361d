"""The U85's branches and loops, in which each sample takes its own way."""

from dataclasses import replace

import numpy as np

from qpipe.worker.backends.tosa.graph import Graph, Operator, TosaTensor
from tests.npu.support import U85, compiled, graph_of
from tests.zoo.tosa_layers import Layers, Value


def block(name, write):
    """Names are global to a graph."""
    layers = Layers()
    layers.build.stem = name
    return replace(layers.graph(*write(layers)).main, name=name)


def given(f, *shape, dtype="int8"):
    f.inputs.append(name := f"{f.build.stem}_input_{len(f.inputs)}")
    f.build.tensors[name] = TosaTensor(name, shape, dtype)
    return Value(name, shape)


def is_below(f, x, limit):
    return f._op("GREATER", [f.build.constant([limit], "int32"), x], (1,), "bool")


def test_a_condition():
    def choose(f):
        x = f.input(1, 4, 4, 8)
        condition = is_below(f, f.cast(f.input(1), "int32"), 0)
        return f._op("COND_IF", [condition, x], x.shape, then_graph="then", else_graph="else")

    branches = (
        block("then", lambda f: [f.conv(given(f, 1, 4, 4, 8), 8)]),
        block("else", lambda f: [f.table(given(f, 1, 4, 4, 8))]),
    )
    stream, fault = compiled(Graph((graph_of(choose).main, *branches)), U85)
    interpreter = stream.interpreter
    below, above = interpreter.run([np.zeros((2, 128), np.int8), np.array([[-1], [1]], np.int8)])[0]
    assert (interpreter.branches, np.array_equal(below, above)) == (True, False)
    assert fault(stream) is None


def loop():
    def repeat(f):
        operands = f.cast(f.input(1), "int32").name, f.input(1, 4, 4, 8).name
        f.build.tensors |= {
            new: replace(f.build.tensors[old], name=new) for old, new in zip(operands, "nx", strict=True)
        }
        f.build.operators.append(
            Operator("WHILE_LOOP", operands, ("n", "x"), {"cond_graph": "cond", "body_graph": "body"})
        )
        return Value("x", (1, 4, 4, 8))

    def body(f):
        counter = f._op("ADD", [given(f, 1, dtype="int32"), f.build.constant([40], "int32")], (1,), "int32")
        return counter, f.table(f.conv(f.conv(given(f, 1, 4, 4, 8), 8), 8))

    test = block("cond", lambda f: [is_below(f, given(f, 1, dtype="int32"), 100), given(f, 1, 4, 4, 8)])
    return Graph((graph_of(repeat).main, replace(test, outputs=test.outputs[:1]), block("body", body)))


def test_a_loop():
    stream, fault = compiled(loop(), U85)
    assert stream.interpreter.branches
    assert fault(stream) is None

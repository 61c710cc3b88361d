"""Each of TFLite's operators against LiteRT's reference kernels, on a file of its own."""

import dataclasses

import numpy as np
import pytest

from qpipe import limits
from qpipe.errors import UsageError
from qpipe.worker.frontend.tflite.operators import OPERATORS
from tests.worker.importing import Tflite, load, normal, on_the_runtime, results

PICTURE = 1, 6, 5, 4
SAME, VALID = 0, 1
RELU, RELU6, TANH = 1, 3, 4


def window(padding=SAME, stride=2, activation=RELU6, **more):
    return {"padding": padding, "strideH": stride, "strideW": 1, "fusedActivationFunction": activation, **more}


def op(kind, *constants, shape=PICTURE, **keys):
    return kind, lambda t: t(kind, t.input(*shape), *constants, **keys)


def positive(kind, *constants, **keys):
    return kind, lambda t: t(kind, t("EXP", t.input(*PICTURE)), *constants, **keys)


def masks(t):
    x = t.input(*PICTURE)
    return [t("GREATER", x, [bound], results=["bool"]) for bound in (0.0, 1.0)]


def lstm(t, **options):
    state = [t.tensor((2, 3), isVariable=True) for _ in range(2)]
    weights, recurrences, biases = ([normal(3, *shape) / (2 + at) for at in range(4)] for shape in ([4], [3], []))
    inputs = t.input(2, 2, 4), *weights, *recurrences, -1, -1, -1, *biases, -1, -1, *state
    return t(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        *inputs,
        options="UnidirectionalSequenceLSTM",
        fusedActivationFunction=TANH,
        **options,
    )


def delay_line(t):
    def handle():
        return t("VAR_HANDLE", results=["resource"], options="VarHandle", container="", sharedName="history")

    main = t.graph
    t.begin()
    t("ASSIGN_VARIABLE", handle(), normal(1, 4), results=[])
    t.graph = main
    t("CALL_ONCE", results=[], options="CallOnce", initSubgraphIndex=1)
    joined = t("CONCATENATION", t("READ_VARIABLE", history := handle()), t.input(1, 2), options="Concatenation", axis=1)
    t("ASSIGN_VARIABLE", history, t("SLICE", joined, [0, 2], [1, 4]), results=[])
    return joined


def svdf(t, rank):
    inputs = t.input(2, 4), normal(6, 4), normal(6, 2), normal(6 // rank), t.tensor((2, 12), isVariable=True)
    return t("SVDF", *inputs, options="SVDF", rank=rank, fusedActivationFunction=RELU)


def subgraph(t, write, *inputs):
    """Adds one whose inputs have these shapes and types, and gives its number."""
    main = t.graph
    t.begin()
    t.graph.outputs = list(np.ravel(write(*(t.input(*shape, dtype=dtype) for shape, dtype in inputs))))
    t.graph = main
    return len(t.model.subgraphs) - 1


def branch(t, condition):
    x = t.input(2, 3)
    then, other = (subgraph(t, lambda y, kind=kind: t(kind, y), ((2, 3), "float32")) for kind in ("NEG", "ABS"))
    return t("IF", condition(x), x, options="If", thenSubgraphIndex=then, elseSubgraphIndex=other)


def loop(t, stride=1):
    """Is a recurrent layer as the converter leaves one that it does not fuse."""

    def step(time, state, rows):
        row = t("RESHAPE", t("GATHER", rows, t("MINIMUM", time, [2], results=["int32"]), options="Gather"), [1, 4])
        sums = t("FULLY_CONNECTED", t("ADD", state, row, options="Add"), normal(4, 4), -1, options="FullyConnected")
        return t("ADD", time, [stride], results=["int32"], options="Add"), t("TANH", sums), rows

    carried = ((1,), "int32"), ((1, 4), "float32"), ((3, 4), "float32")
    goes_on = subgraph(t, lambda time, *_: t("LESS", time, [3], results=["bool"]), *carried)
    indices = {"condSubgraphIndex": goes_on, "bodySubgraphIndex": subgraph(t, step, *carried)}
    return t("WHILE", [0], normal(1, 4), t.input(3, 4), results=[x for _, x in carried], options="While", **indices)[1]


UNARY = """ABS CEIL COS ELU EXP FLOOR HARD_SWISH LOGISTIC LOG_SOFTMAX NEG RELU RELU6 RELU_N1_TO_1
ROUND SIN SQUARE TANH ZEROS_LIKE"""
CASES = [
    *map(op, UNARY.split()),
    *map(positive, ("LOG", "RSQRT", "SQRT")),
    positive("POW", normal(4)),
    *(op(x, normal(5, 1)) for x in ("FLOOR_DIV", "FLOOR_MOD", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "PRELU")),
    *(op(x.upper(), normal(4), options=x, fusedActivationFunction=RELU) for x in ("Add", "Div", "Mul", "Sub")),
    *(
        op(x, normal(4), results=["bool"])
        for x in ("EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL", "NOT_EQUAL")
    ),
    *((x, lambda t, x=x: t(x, *masks(t), results=["bool"])) for x in ("LOGICAL_AND", "LOGICAL_OR")),
    ("LOGICAL_NOT", lambda t: t("LOGICAL_NOT", masks(t)[0], results=["bool"])),
    ("SELECT_V2", lambda t: t("SELECT_V2", masks(t)[0], 0, normal(4))),
    *(op(x, [1, -2], options="Reducer", keepDims=x < "S") for x in ("MEAN", "REDUCE_MAX", "REDUCE_MIN", "SUM")),
    *(op(f"ARG_{x.upper()}", [2], results=["int32"], options=f"Arg{x}", outputType=2) for x in ("Max", "Min")),
    *(
        op("CONV_2D", normal(3, 3, 2, 4), normal(3), options="Conv2D", **x)
        for x in (window(), window(VALID, 1, dilationHFactor=2))
    ),
    op("DEPTHWISE_CONV_2D", normal(1, 3, 3, 8), normal(8), options="DepthwiseConv2D", depthMultiplier=2, **window()),
    *(
        op(kind, options="Pool2D", filterHeight=3, filterWidth=width, **window(padding, stride))
        for kind in ("AVERAGE_POOL_2D", "L2_POOL_2D", "MAX_POOL_2D")
        for padding, stride, width in ((SAME, 2, 2), (SAME, 1, 3), (VALID, 2, 2))
    ),
    *(
        (
            "TRANSPOSE_CONV",
            lambda t, shape=shape, x=x: t(
                "TRANSPOSE_CONV", shape, normal(2, 3, 3, 4), t.input(*PICTURE), options="TransposeConv", **x
            ),
        )
        for shape, x in (([1, 12, 5, 2], window(SAME, 2, 0)), ([1, 13, 7, 2], window(VALID, 2, 0)))
    ),
    *(
        op(f"RESIZE_{kind}", size, options=options, alignCorners=corners, halfPixelCenters=halves)
        for kind, options in (("BILINEAR", "ResizeBilinear"), ("NEAREST_NEIGHBOR", "ResizeNearestNeighbor"))
        for size, corners, halves in (([12, 10], False, False), ([9, 3], True, False), ([12, 7], False, True))
    ),
    op("FULLY_CONNECTED", normal(3, 20), normal(3), options="FullyConnected", fusedActivationFunction=RELU),
    op("FULLY_CONNECTED", normal(3, 4), -1, options="FullyConnected", keepNumDims=True),
    op("ADD_N", normal(*PICTURE), normal(*PICTURE)),
    op("BATCH_MATMUL", normal(3, 5), options="BatchMatMul", adjX=True, adjY=True),
    op("BATCH_TO_SPACE_ND", [2, 2], [[0, 1], [1, 0]], shape=(4, 2, 3, 2)),
    op("BROADCAST_TO", [2, *PICTURE]),
    ("BROADCAST_ARGS", lambda t: t("BROADCAST_TO", t.input(1, 4), t("BROADCAST_ARGS", [3, 1], [4], results=["int32"]))),
    op("CAST", results=["int32"]),
    op("CONCATENATION", normal(1, 6, 2, 4), options="Concatenation", axis=-2),
    op("CUMSUM", np.array(1), options="Cumsum", exclusive=True, reverse=True),
    op("DEPTH_TO_SPACE", options="DepthToSpace", blockSize=2, shape=(1, 2, 3, 8)),
    (
        "DEQUANTIZE",
        lambda t: t("ADD", t.input(4), t("DEQUANTIZE", t.tensor([4], "float16", np.float16(normal(4)))), options="Add"),
    ),
    ("QUANTIZE", lambda t: t("DEQUANTIZE", t("QUANTIZE", t.input(4), results=[t.coded(0.037, 5)]))),
    (
        "QUANTIZE",
        lambda t: t(
            "QUANTIZE",
            t("QUANTIZE", t.input(4), results=[t.coded(2**-9, 0, "int16")]),
            results=[t.coded(2**-10, 7, "int32")],
        ),
    ),
    ("EMBEDDING_LOOKUP", lambda t: t("EMBEDDING_LOOKUP", [2, 0, 0], t.input(3, 4))),
    op("EXPAND_DIMS", [-2]),
    (
        "FILL",
        lambda t: t(
            "FILL",
            t("SHAPE", x := t.input(2, 3), results=["int32"], options="Shape", outType=2),
            t("SUM", x, [0, 1], options="Reducer"),
        ),
    ),
    op("GATHER", [[4, 0], [1, 1]], options="Gather", axis=2),
    op("GATHER_ND", [[0, 3], [0, 1]]),
    op("GELU", options="Gelu", approximate=True),
    op("L2_NORMALIZATION", options="L2Norm"),
    op("LEAKY_RELU", options="LeakyRelu", alpha=0.2),
    *(op("MIRROR_PAD", [[0, 0], [2, 1], [0, 3], [1, 0]], options="MirrorPad", mode=mode) for mode in (0, 1)),
    op("PACK", normal(*PICTURE), options="Pack", valuesCount=2, axis=2),
    op("PAD", [[0, 0], [2, 1], [0, 3], [1, 0]]),
    op("PADV2", [[0, 0], [2, 1], [0, 3], [0, 0]], [1.5]),
    op("PRELU", normal(1, 1, 4)),
    op("RESHAPE", [2, -1]),
    op("RESHAPE", options="Reshape", newShape=[-1, 5]),
    op("REVERSE_V2", [2]),
    op("SHAPE", results=["int32"], options="Shape", outType=2),
    op("SLICE", [0, 1, 2, 0], [1, 3, -1, 2]),
    op("SOFTMAX", options="Softmax", beta=0.5),
    op("SPACE_TO_BATCH_ND", [2, 3], [[1, 1], [0, 1]]),
    op("SPACE_TO_DEPTH", options="SpaceToDepth", blockSize=2, shape=(1, 4, 6, 2)),
    (
        "SPLIT",
        lambda t: t("SPLIT", np.array(-1), t.input(*PICTURE), results=["float32"] * 2, options="Split", numSplits=2),
    ),
    op("SPLIT_V", [1, -1, 2], np.array(1), results=["float32"] * 3, options="SplitV", numSplits=3),
    op("SQUEEZE", options="Squeeze", squeezeDims=[0]),
    op(
        "STRIDED_SLICE", [0, -1, 4, 1], [1, 0, 0, 0], [1, 1, -2, 2], options="StridedSlice", shrinkAxisMask=2, endMask=8
    ),
    op("TILE", [2, 1, 1, 2]),
    op("TRANSPOSE", [2, 0, 3, 1]),
    op("UNPACK", results=["float32"] * 4, options="Unpack", num=4, axis=-1),
    ("UNIDIRECTIONAL_SEQUENCE_LSTM", lstm),
    ("UNIDIRECTIONAL_SEQUENCE_LSTM", lambda t: lstm(t, timeMajor=True, cellClip=0.2)),
    ("READ_VARIABLE", delay_line),
    *(("SVDF", lambda t, rank=rank: svdf(t, rank)) for rank in (1, 2)),
    *(("IF", lambda t, x=x: branch(t, lambda _: t("LESS", [x], [1], results=["bool"]))) for x in (0, 1)),
    ("WHILE", loop),
    (
        "REDUCE_ALL",
        lambda t: t(
            "REDUCE_ALL", t("LESS", t.input(6, 5), [1.0], results=["bool"]), [1], results=["bool"], options="Reducer"
        ),
    ),
    op("DYNAMIC_UPDATE_SLICE", normal(1, 2, 5, 3), [0, 3, 0, 2]),
]


def test_every_operator_has_a_case():
    assert {kind for kind, _ in CASES} >= OPERATORS.keys()


@pytest.mark.parametrize("write", [x for _, x in CASES], ids=[kind for kind, _ in CASES])
def test_an_operator_gives_what_litert_does(write):
    writer = Tflite()
    imported = load(writer.save(write(writer)))
    shape = writer.graph.tensors[writer.graph.inputs[0]].shape
    calls = [[np.float32(normal(*shape) * gain)] for gain in (1, -3, 2)]
    expected = on_the_runtime(imported, *calls)
    for wanted, got in zip(sum(expected, []), sum(results(imported, *calls), []), strict=True):  # noqa: RUF017
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(got, wanted, 1e-4, 1e-5)


def test_a_condition_that_depends_on_the_data_is_refused():
    t = Tflite()
    file = t.save(branch(t, lambda x: t("LESS", t("SUM", x, [0, 1], options="Reducer"), [0.0], results=["bool"])))
    with pytest.raises(UsageError, match=r"IF .* its condition is computed at run time"):
        load(file)


def test_so_is_a_loop_that_never_ends(monkeypatch):
    monkeypatch.setattr(limits, "SUBGRAPH_CALLS", dataclasses.replace(limits.SUBGRAPH_CALLS, most=8))
    with pytest.raises(UsageError, match="make 9 calls, and the limit is 8"):
        load((t := Tflite()).save(loop(t, stride=0)))

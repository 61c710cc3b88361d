"""What an ONNX or TFLite file turns into, and what a user is told of one that cannot be read."""

import shutil
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from qpipe.errors import UsageError
from qpipe.worker.ir import graphs, origins
from tests.worker.exporting import exported
from tests.worker.importing import load, normal, onnx_classifier, onnx_file, results, tflite_classifier

CLASSIFIERS = pytest.mark.parametrize("write", [onnx_classifier, tflite_classifier])
BRANCH = """(float[batch, 4] x, int64 rate) => (float[batch, 4] y) {
    high = Constant<value_int=16000>()
    is_high = Equal(rate, high)
    y = If(is_high)<then_branch=a () => (float[batch, 4] up) {up = Relu(x)},
                    else_branch=b () => (float[batch, 4] down) {down = Neg(x)}> }"""


def exported_file(file, **keys):
    return exported(model={"source": str(file), "inputs": [], **keys})


def refusal(file, **keys):
    with pytest.raises(UsageError) as raised:
        load(file, **keys)
    return f"{raised.value.message}: {raised.value.hint}"


@pytest.mark.parametrize(
    ("write", "calls"),
    [
        (onnx_classifier, "permute conv2d relu max_pool2d adaptive_avg_pool2d reshape linear"),
        (tflite_classifier, "permute conv2d relu conv2d relu add mean linear"),
    ],
)
def test_the_graph_is_the_one_that_pytorch_would_have(write, calls):
    facts, graph = exported_file(write())
    assert list(map(origins.op_name, graphs.calls(graph))) == calls.split()
    assert min(facts.runtime.sqnr_db) > 100


def test_ports_and_layers_have_the_names_in_the_file():
    facts, graph = exported_file(onnx_classifier(), until=["pooled", "scores"])
    assert [x.name for x in (*facts.inputs, *facts.outputs)] == ["picture", "pooled", "scores"]
    assert [origins.of(x).module for x in graphs.calls(graph, "conv2d", "linear")] == ["sums", "scores"]
    assert len(facts.runtime.sqnr_db) == 2 and min(facts.runtime.sqnr_db) > 100


def test_a_probability_near_zero_is_not_held_to_the_runtimes_sigmoid():
    file = onnx_file("(float[64] x) => (float[64] y) {low = Add(x, bias) y = Sigmoid(low)}", bias=[-15])
    assert exported_file(file)[0].runtime.sqnr_db[0] > 60


@pytest.mark.parametrize(("rate", "function"), [(16000, lambda x: x.clip(0)), (8000, np.negative)])
def test_a_fixed_input_chooses_a_branch(rate, function):
    imported = load(onnx_file(BRANCH), inputs=[{"shape": [2, 4]}, {"name": "rate", "value": rate}])
    x = np.float32(normal(2, 4))
    np.testing.assert_array_equal(results(imported, [x]), [[function(x)]])


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ([], "leaves the size of \"x\" open: [batch, 4]: give its sizes under model, as in inputs: [{name: 'x'"),
        ([{"shape": [2, 5]}], '"x" is float32[batch, 4] in model.onnx'),
        ([{"name": "rat", "value": 1}], 'has no input "rat"'),
        ([{"shape": [2, 4]}], "give that a `value` under model.inputs"),
        ([{"shape": [2, 4]}, {"value": 0.5}], '"rate" is int64, which cannot hold 0.5'),
    ],
)
def test_inputs_that_do_not_fit_are_named(inputs, words):
    assert words in refusal(onnx_file(BRANCH), inputs=inputs)


def test_one_message_lists_all_that_is_missing_and_where_to_end():
    file = onnx_file("""(float[1, 4] x) => (float[1, 4] y) {
        early = Relu(x) odd = acme.Odd(early) late = Tanh(odd) y = Hardmax(late) }""")
    assert "does not have: acme.Odd, Hardmax: end the program before that, with model: {until: ['early']}" in refusal(
        file
    )
    assert load(file, until=["early"]).traced.ports.outputs == [("early", None)]


@CLASSIFIERS
@pytest.mark.parametrize("share", [0.1, 0.5, 0.95])
def test_a_truncated_file_says_so(write, share):
    data = (file := write()).read_bytes()
    file.write_bytes(data[: int(len(data) * share)])
    assert "is damaged or was cut short" in refusal(file)


def keras_archive(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("model.weights.h5", "")


@pytest.mark.parametrize("name", ["net.onnx", "net.tflite"])
@pytest.mark.parametrize(
    ("write", "words"),
    [
        (Path.touch, "is empty"),
        (lambda x: x.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda x: x.write_text("\n<!DOCTYPE html>"), "is a web page"),
        (lambda x: x.write_bytes(b"\x89HDF\r\n\x1a\n"), "TFLiteConverter"),
        (keras_archive, "TFLiteConverter"),
        (lambda x: torch.save({}, x), "is a file of PyTorch's"),
        (lambda x: shutil.copy(tflite_classifier() if x.suffix == ".onnx" else onnx_classifier(), x), "rename it"),
    ],
)
def test_another_kind_of_file_is_told_what_it_is(name, write, words):
    write(Path(name))
    assert words in refusal(name)


@pytest.mark.parametrize("way_out", ["../weights.bin", "absolute", "link.bin"])
def test_external_data_stays_in_the_models_folder(way_out):
    model, file = onnx.load(onnx_classifier()), Path("inner/net.onnx")
    file.parent.mkdir()
    onnx.save(model, file, save_as_external_data=True, location="weights.bin", size_threshold=0)
    assert load(file).traced.ports.outputs == [("scores", None)]

    outside = Path("inner/weights.bin").rename("weights.bin").absolute()
    Path("inner/link.bin").symlink_to(outside)
    model = onnx.load(file, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = str(outside) if way_out == "absolute" else way_out
    file.write_bytes(model.SerializeToString())
    assert "put that file into the model's own folder" in refusal(file)


def test_a_size_past_the_limit_is_refused_before_it_is_allocated():
    file = onnx_file("""(float[1] x) => (float[a, b] y) {
        shape = Constant<value_ints=[1000000, 1000000]>() ones = ConstantOfShape(shape) y = Add(x, ones) }""")
    assert 'up to "ones" have' in refusal(file)

"""Inputs that outputs feed, as C has them."""

from pathlib import Path

import numpy as np
import pytest
import torch

from tests.firmware.calls import called_from_c
from tests.firmware.toolchain import OUT, STRICT, output
from tests.support import decibels, fired, slow, zoo

FEEDS = {"output_2": "older", "output_3": "newer", "output_4": "left", "output_5": "right"}
SHUFFLE = {"outputs": {name: {"feeds": fed} for name, fed in FEEDS.items()}}


def samples():
    shapes = {"x": [4], "newer": [4], "older": [2, 2], "left": [4], "right": [4]}
    arrays = {key: np.random.default_rng(at).uniform(-1, 1, [64, *x]) for at, (key, x) in enumerate(shapes.items())}
    arrays["right"][:] = 0.25
    np.savez("steps.npz", **{key: x.astype(np.float32) for key, x in arrays.items()})
    return np.load("steps.npz")


@pytest.mark.parametrize(
    ("target", "keys"),
    [
        ("portable", {}),
        slow("cortex-m4", {"quantizer": {"io": "int8"}}),
        slow("ethos-u55-128", {"quantizer": {"io": "int8"}, "firmware": {"overlay": True}}),
    ],
)
def test_they_start_as_in_the_data_and_are_copied_all_at_once(build, target, keys):
    data, (module, examples) = samples(), zoo("interfaces").shuffle()
    report = build(
        "interfaces:shuffle", target, data={"calibration": "steps.npz"}, interface=SHUFFLE, outputs=["c-api"], **keys
    )
    assert not fired(report, "error")
    state, expected = [torch.from_numpy(data[key][0]).view_as(x) for key, x in zip(data, examples, strict=True)][1:], []
    for x in torch.from_numpy(data["x"][:6]):
        results = module(x[None], *state)
        state = results[3], results[2], results[4], results[5]
        expected += [result.detach().flatten() for result in results]
    steps = [("forward", [x]) for x in data["x"][:6]]
    after_the_self_test, after_a_reset = called_from_c(report, [*steps, (None, []), *steps]).reshape(2, -1)
    assert decibels(np.concatenate(expected), after_the_self_test) > (30 if keys else 100)
    np.testing.assert_array_equal(after_a_reset, after_the_self_test)


def test_the_header_alone_has_where_they_start(build):
    data = samples()
    build("interfaces:shuffle", "portable", data={"calibration": "steps.npz"}, interface=SHUFFLE, outputs=["c-array"])
    Path("main.c").write_text(
        '#include <stdio.h>\n#include "model.h"\nint main(void) {\n  FILE* file = fopen("starts.bin", "wb");\n'
        "  fwrite(model_input_1_start, 1, MODEL_INPUT_1_START_BYTES, file);\n"
        "  fwrite(model_input_4_start, 1, MODEL_INPUT_4_START_BYTES, file);\n  return fclose(file);\n}\n"
    )
    output("cc", *STRICT, f"-I{OUT}", "main.c", OUT / "model.c", "-o", "main")
    output("./main")
    assert np.fromfile("starts.bin", np.float32).tolist() == [*data["newer"][0], 0.25]


@pytest.mark.slow
def test_methods_feed_each_other(build):
    np.savez("steps.npz", x=np.ones((8, 4), np.float32), level=np.full((8, 4), 8, np.float32))
    decay = {"inputs": [{"shape": [1, 4]}], "interface": {"outputs": {"output": {"feeds": "forward.level"}}}}
    keys = {"interface": {"outputs": {"output_1": {"feeds": "decay.level"}}}, "methods": {"decay": decay}}
    report = build("interfaces:relay", "portable", data={"evaluation": "steps.npz"}, outputs=["c-api"], **keys)
    forward = ("forward", [np.full(4, 3)])
    got = called_from_c(report, [forward, ("decay", []), forward, (None, []), forward])
    assert got[::4].tolist() == [24, 8, 4, 12, 4, 24, 8]

"""ONNX's own tests of single operators: each passes, or is refused by name."""

import functools
import re
import warnings
from collections import defaultdict

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from qpipe.errors import UsageError
from qpipe.worker.frontend.onnx import file as reader
from tests.worker.importing import load, results

pytestmark = pytest.mark.slow

LEFT_OUT = "_expanded|qlinearmatmul_.D_int8"
"""The first are made of other operators. The others expect a result to wrap, where the specification saturates it."""
REFUSALS = ("is not supported", "are not supported", "computed at run time", "which no target has", "tensors of")


@functools.cache
def cases():
    """Gives the tests that have one operator, besides constants."""
    from onnx.backend.test.case.node import collect_testcases

    found = defaultdict(list)
    with warnings.catch_warnings(action="ignore"):
        for case in collect_testcases(None):
            kinds = {node.op_type for node in case.model.graph.node}
            is_plain = all(
                isinstance(x, np.ndarray | np.generic | onnx.TensorProto) for side in case.data_sets[0] for x in side
            )
            if len(kinds) == 1 and is_plain and not re.search(LEFT_OUT, case.name):
                # A test has the version in which its operator last changed.
                case.model.opset_import[0].version = max(case.model.opset_import[0].version, 7)
                found[kinds.pop()].append(case)
    return found


def array(x):
    return numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)


def outcome(case, fixed):
    """`fixed` tells which inputs become constants, as the sizes and axes in a real file are."""
    model, (inputs, expected), given = onnx.ModelProto(), case.data_sets[0], []
    model.CopyFrom(case.model)
    for at, (info, x) in enumerate(zip(model.graph.input, map(array, inputs), strict=True)):
        if fixed(at, x):
            model.graph.initializer.append(numpy_helper.from_array(x, info.name))
        else:
            given.append(x)
    onnx.save(model, "model.onnx")
    try:
        (actual,) = results(load("model.onnx"), given)
    except UsageError as error:
        assert any(words in error.message for words in REFUSALS), f"{case.name}: {error.message}"
        return "refused"
    for wanted, got in zip(map(array, expected), actual, strict=True):
        assert got.shape == wanted.shape and (got.dtype == wanted.dtype or wanted.dtype.kind == "f"), case.name
        rough = wanted.dtype == np.float16
        if "Q" in case.model.graph.node[0].op_type and wanted.dtype.kind in "iu":  # a product may fall on a tie
            assert np.abs(got.astype(int) - wanted).max() <= 1, case.name
            continue
        np.testing.assert_allclose(got, wanted, 1e-2 if rough else 1e-3, 1e-2 if rough else 1e-5, err_msg=case.name)
    return "right"


@pytest.mark.parametrize("operator", sorted(kind for kind in reader.KINDS if "." not in kind))
def test_an_operator_is_right_or_refused(operator):
    ways = (lambda at, x: False), (lambda at, x: at > 0 or operator in ("If", "Range", "ConstantOfShape"))
    assert "right" in [outcome(case, fixed) for case in cases()[operator] for fixed in ways]

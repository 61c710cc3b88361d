"""The promise itself, on random graphs: a build is refused, says that it is inexact, or is right.

For a long run: make test ARGS="tests/test_promise.py --graphs 0:600"
"""

from pathlib import Path

import pytest
import yaml

import qpipe
from tests.support import fired, sqnr_on_new_inputs, zoo_spec

TARGETS = ("cortex-m55", "ethos-u55-128", "cortex-m4", "ethos-u85-256", "cortex-m55", "tosa-1.0+int+fp", "xnnpack")
MODEL = "random_graphs:graph"


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(*map(int, metafunc.config.getoption("graphs").split(":"))))


def test_a_build_is_refused_warns_or_is_right(seed):
    settings = {"fixes": "none" if seed % 3 == 2 else "auto", "quantizer": {"io": "int8" if seed % 4 == 3 else "float"}}
    target = TARGETS[seed % len(TARGETS)]
    Path("spec.yaml").write_text(yaml.safe_dump(zoo_spec(MODEL, target, args={"seed": seed}) | settings))
    try:
        report = qpipe.build("spec.yaml")
    except qpipe.StageError as error:
        pytest.skip(f"refused on {target} with fixes {settings['fixes']}: {error.message}")
    if not report.passed:
        pytest.skip(f"refused on {target} with fixes {settings['fixes']}: {report.findings[0].message}")
    # A warning about speed is no excuse for a wrong result.
    if not fired(report) & {"quantization-error", "saturation"}:
        # The check warns under 20 dB on its own samples, and these are others.
        assert sqnr_on_new_inputs(report, MODEL, args={"seed": seed}) > 17

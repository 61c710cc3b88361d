"""Checks that each speed-up gives what the code that it replaces gives."""

import dataclasses
import importlib
import json
import os
import pkgutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import qpipe
from qpipe.cache import keys
from qpipe.worker import toolchain
from qpipe.worker.toolchain import patching
from tests.support import QPIPE, zoo


@pytest.mark.slow
def test_the_bytes_are_the_same_without_them(spec):
    """One command builds them all, since the toolchain takes long to import without the speed-ups."""
    targets = {
        "faults:every_ordinary_operator": "ethos-u55-128",
        "faults:every_kernel": "cortex-m55",
        "faults:xnnpack_patterns": "xnnpack",
        "spellings:preactivation": "xnnpack",
    }
    files = [spec(*x, file=f"{at}.yaml", name=f"model{at}", verify="off") for at, x in enumerate(targets.items())]
    command = [*QPIPE, "build", *files, "--no-cache", "--json"]
    plain = subprocess.run(command, check=True, capture_output=True, env=os.environ | {"QPIPE_SPEED_UPS": "0"})
    expected = [report["pte"]["sha256"] for report in json.loads(plain.stdout)["builds"]]
    assert [qpipe.build(file).pte.sha256 for file in files] == expected


def test_speed_ups_are_tied_to_the_tested_versions(monkeypatch):
    assert patching.is_enabled.__wrapped__()
    monkeypatch.setitem(patching.TESTED_VERSIONS, "torchao", "0.0.1")
    assert not patching.is_enabled.__wrapped__()


def test_each_speed_up_finds_the_source_that_it_was_written_for():
    for module in pkgutil.iter_modules(toolchain.__path__, f"{toolchain.__name__}."):
        importlib.import_module(module.name)
    speed_ups = patching.SPEED_UPS
    assert all(patching._source(file) for x in speed_ups.values() for file in x.files)
    assert {name: x.installed_digest() for name, x in speed_ups.items()} == {
        name: x.digest for name, x in speed_ups.items()
    }


@pytest.fixture
def upstream(monkeypatch):
    """Installs a package whose module `upstream.code` is not imported yet, and returns that module's file."""
    Path("upstream").mkdir()
    Path("upstream/__init__.py").touch()
    (file := Path("upstream/code.py")).write_text("VALUE = 1")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield file
    for name in ("upstream", "upstream.code"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("change", ["none", "edited", "removed", "turned off", "another turned off"])
def test_a_speed_up_applies_only_to_its_own_source(upstream, monkeypatch, change):
    applied = []
    speed_up = patching.SpeedUp(applied.append, ["upstream/code.py"], "")
    speed_up = dataclasses.replace(speed_up, digest=speed_up.installed_digest())
    if change == "edited":
        upstream.write_text("VALUE = 2")
    elif change == "removed":
        upstream.unlink()
    elif change != "none":
        monkeypatch.setenv("QPIPE_SPEED_UPS", "-append" if change == "turned off" else "-another")
    speed_up("patched")
    assert bool(applied) == (change in ("none", "another turned off"))


def test_a_patch_waits_for_its_module(upstream):
    seen = []
    patching.after_import("upstream.code", lambda module: seen.append(module.VALUE))
    assert not seen
    assert "upstream" not in sys.modules
    importlib.import_module("upstream.code")
    assert seen == [1]
    patching.after_import("upstream.code", lambda module: seen.append(module.VALUE))
    assert seen == [1, 1]


BACKENDS_ON_DEMAND = """
import sys
from qpipe.worker.toolchain import patterns, speed_ups
speed_ups.import_torch(), speed_ups.import_toolchain(), speed_ups.import_backends()
assert not {"executorch.backends.arm", "executorch.backends.xnnpack"} & set(sys.modules)
from executorch.backends.xnnpack._passes import ConvertToSDPAPass, ConvertToUpsampleBilinear2d
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer_utils import _do_annotate_conv_bn
from torchao.quantization.pt2e.qat_utils import _fold_conv_bn_qat_helper
patched = ConvertToSDPAPass.call, ConvertToUpsampleBilinear2d.call, _do_annotate_conv_bn, _fold_conv_bn_qat_helper
assert {function.__module__ for function in patched} == {patterns.__name__}
"""


@pytest.mark.slow
def test_a_backend_is_patched_only_once_something_imports_it():
    subprocess.run([sys.executable, "-c", BACKENDS_ON_DEMAND], check=True)


def test_the_setting_is_part_of_every_key(monkeypatch):
    def surroundings(setting):
        monkeypatch.setenv("QPIPE_SPEED_UPS", setting)
        return keys.surroundings.__wrapped__()

    assert len(set(map(surroundings, ["1", "0", "-recompile_lazily"]))) == 3
    assert surroundings("") == surroundings("1")


@pytest.mark.slow
@pytest.mark.parametrize("target", ["TOSA-1.0+FP", "TOSA-1.0+INT"])
def test_one_decomposition_gives_the_graph_that_three_give(monkeypatch, target):
    import torch
    from executorch.backends.arm.quantizer import TOSAQuantizer, get_symmetric_quantization_config
    from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
    from executorch.backends.arm.tosa.partitioner import TOSAPartitioner
    from executorch.exir import EdgeCompileConfig
    from executorch.exir.program import _program
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    from qpipe.worker.toolchain import decomposing

    (model, (x,)), compile_spec = zoo("faults").every_ordinary_operator(), TosaCompileSpec(target)
    operators = {name for name in decomposing.ORDINARY if "quantize" not in name}
    if target.endswith("INT"):
        quantizer = TOSAQuantizer(compile_spec).set_global(get_symmetric_quantization_config())
        observed = prepare_pt2e(torch.export.export(model, (x,)).module(check_guards=False), quantizer)
        observed(x)
        model, operators = convert_pt2e(observed), decomposing.ORDINARY - operators

    def edge_graph():
        program, partitioners = torch.export.export(model, (x,)), {"forward": [TOSAPartitioner(compile_spec)]}
        assert operators <= {node.target._opname for node in program.graph.nodes if node.op == "call_function"}
        config = EdgeCompileConfig(_check_ir_validity=False)
        edge = _program._gen_edge_manager_for_partitioners(partitioners, {"forward": program}, config, None)
        return str(edge.exported_program().graph)

    traces, decompose = [], torch.export.ExportedProgram.run_decompositions
    monkeypatch.setattr(
        torch.export.ExportedProgram, "run_decompositions", lambda *x: traces.append(x) or decompose(*x)
    )
    expected, plain_traces = edge_graph(), len(traces)
    monkeypatch.setattr(_program, "_gen_edge_manager_for_partitioners", _program._gen_edge_manager_for_partitioners)
    decomposing.decompose_once()
    assert edge_graph() == expected
    assert len(traces) - plain_traces < plain_traces


def test_a_shape_that_is_worked_out_directly_is_torchs():
    import torch
    import torch.ao.quantization.fx._decomposed
    from torch._subclasses.fake_tensor import FakeTensorMode

    from qpipe.worker.toolchain import shapes

    coded, rng, answered = torch.ops.quantized_decomposed, np.random.default_rng(0), set()
    for _ in range(600):
        shape = rng.integers(1, 4, rng.integers(2, 5)).tolist()
        order = rng.permutation(len(shape)).tolist() if rng.random() < 0.5 else list(range(len(shape)))
        with FakeTensorMode() as mode:
            x, codes = (torch.empty(shape, dtype=dtype).permute(order) for dtype in (torch.float32, torch.int8))
            vector, limits = torch.empty(x.shape[1]), (-128, 127, torch.int8)
            for operator, *arguments in (
                (coded.quantize_per_tensor.default, x, 0.1, 3, *limits),
                (coded.dequantize_per_tensor.default, codes, 0.1, 3, *limits),
                (coded.dequantize_per_channel.default, codes, vector, None, 1, *limits),
            ):
                if (quick := shapes.result_of(operator, mode, *arguments)) is not None:
                    answered.add(operator)
                    assert _as_traced(quick) == _as_traced(operator(*arguments)), (operator, x.shape, x.stride())
    assert len(answered) == 3


def _as_traced(x):
    return x.dtype, x.shape, x.stride(), x.device


def test_the_quick_reader_agrees_with_torchs():
    import torch
    from torch._export.serde import schema, serialize

    from qpipe.worker.toolchain import loading

    class Branching(torch.nn.Module):
        def forward(self, x):
            return torch.cond(x.sum() > 0, torch.sin, lambda x: x.clamp(max=float("inf")), (x,))

    varying = torch.export.export(Branching(), (torch.ones(3),), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    for program in (torch.export.export(*zoo("faults").every_ordinary_operator()), varying):
        stored = json.loads(serialize.serialize(program).exported_program)
        read = loading._reader(schema.ExportedProgram)(stored)
        assert read == serialize._dict_to_dataclass(schema.ExportedProgram, stored)


@pytest.mark.parametrize("depthwise", [False, True])
def test_the_quick_convolution_is_upstreams_reference(depthwise):
    import torch

    from qpipe.worker.backends.cortex_m import emulation

    torch.manual_seed(0)
    name = f"quantized{'_depthwise' * depthwise}_conv2d_nhwc"
    source, weight = (
        torch.randint(-128, 128, shape).char() for shape in ((1, 9, 9, 4), (1, 3, 3, 8) if depthwise else (8, 3, 3, 2))
    )
    multipliers, shifts = (
        torch.randint(1 << 30, 1 << 31, (8,)).int(),
        torch.tensor([-9, -8, -10, -7, -1, 0, 1, -9]).int(),
    )
    bias, scratch = torch.randint(-999, 999, (8,)).int(), torch.empty(0)
    arguments = [
        source,
        weight,
        bias,
        [2, 1],
        [1, 0],
        [1, 1],
        *[2] * depthwise,
        7,
        -3,
        multipliers,
        shifts,
        -100,
        120,
        scratch,
    ]
    expected = getattr(torch.ops.cortex_m, name)(*arguments)
    emulation.call(f"cortex_m::{name}.out", [*arguments, out := torch.empty_like(expected), out])
    assert torch.equal(out, expected)


def test_the_quick_histogram_search_chooses_the_same_range():
    import torch
    from torchao.quantization.pt2e import HistogramObserver

    from qpipe.worker.toolchain.histograms import histogram_range

    rng = np.random.default_rng(0)
    for values in (
        rng.normal(size=9999),
        rng.standard_t(2, 200_000),
        rng.exponential(size=50),
        rng.normal(size=5000).clip(0),
        rng.normal(size=300_000).clip(-0.5, 0.5),
        [0, 1],
    ):
        observer = HistogramObserver()
        observer(torch.tensor(values).float())
        assert histogram_range(observer) == observer._non_linear_param_search()

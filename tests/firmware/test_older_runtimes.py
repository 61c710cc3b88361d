"""A program for an older release of ExecuTorch uses only what that has, and gives the same codes."""

import re
from typing import get_args

import pytest
import torch
from executorch.exir import schema

from qpipe.errors import StageError, UsageError
from qpipe.pipeline import profile, project
from qpipe.spec.target_section import Runtime
from qpipe.targets import releases
from qpipe.worker.backends.cortex_m import emulation
from qpipe.worker.backends.cortex_m.passes.older_kernels import OlderKernels, mean_rescale
from qpipe.worker.ir import graphs
from qpipe.worker.pte import aliases, contents
from qpipe.worker.pte.file import Pte
from tests.firmware.toolchain import HEADERS, OUT, output, tool
from tests.passes.support import model, rewritten
from tests.support import applied, slow

# A letter for each argument before the result: a tensor, a list, an integer, a float or a boolean.
IN_1_2 = {
    "quantize_per_tensor": "tfiiii",
    "dequantize_per_tensor": "tfiiii",
    "pad": "tlli",
    "transpose": "tl",
    "quantized_add": "tiiitiiiiii",
    "quantized_avg_pool2d": "tllliii",
    "quantized_batch_matmul": "titiiii",
    "quantized_conv2d": "tttllliittii",
    "quantized_depthwise_conv2d": "tttllliiittii",
    "quantized_linear": "ttttiiillii",
    "quantized_max_pool2d": "tllllbiiii",
    "quantized_transpose_conv2d": "tttlllliittii",
}
IN_1_3 = IN_1_2 | {"quantized_add": IN_1_2["quantized_add"] + "ii"}
IN_1_4 = IN_1_3 | {
    **{f"quantized_{x}": IN_1_3[f"quantized_{x}"] + "t" for x in ("avg_pool2d", "batch_matmul", "conv2d")},
    "quantized_depthwise_conv2d": IN_1_3["quantized_depthwise_conv2d"] + "t",
    "quantized_transpose_conv2d": IN_1_3["quantized_transpose_conv2d"] + "tt",
    "quantized_activation": "tt",
}
IN_1_5 = IN_1_4 | {"quantized_avg_pool2d": "tlllbiiit"}
IN_1_5 |= {f"{name}_nhwc": letters for name, letters in IN_1_5.items() if name.endswith("2d")}
SIGNATURES = {"1.2": IN_1_2, "1.3": IN_1_3, "1.4": IN_1_4, "1.5": IN_1_5}
LETTERS = {
    **dict.fromkeys((schema.Tensor, schema.Null), "t"),
    schema.IntList: "l",
    schema.Int: "i",
    schema.Double: "f",
    schema.Bool: "b",
}
COARSE = {"checks": {"quantization-error": {"severity": "off"}}}


def on(name, release):
    return {"name": name, "runtime": f"executorch-{release}"}


def built():
    return Pte((OUT / "model.pte").read_bytes())


def assert_is_for(release):
    (plan, *_), described = built().program.execution_plan, contents.describe(built())
    for call in (x.instr_args for x in plan.chains[0].instructions):
        namespace, _, name = plan.operators[call.op_index].name.partition("::")
        if namespace == "cortex_m":
            assert "".join(LETTERS[type(plan.values[x].val)] for x in call.args[:-2]) == SIGNATURES[release][name]
    assert all(len(x.options["padding"]) == 2 for x in described.instructions() if "conv2d" in x.name)


@pytest.mark.parametrize(
    ("runtime", "message", "hint"),
    [
        ("executorch-1.1", "ExecuTorch 1.1 is too old", "oldest is executorch-1.2"),
        ("executorch-1.10", "ExecuTorch 1.10 is newer than qpipe knows", "newest is executorch-1.6"),
        ("executorch-1.4.1", "unknown runtime", "write executorch-1.4"),
        ("executorch-1", "unknown runtime", "choose from: executorch, executorch-1.2"),
        ("standalon", "unknown runtime", 'did you mean "standalone"'),
        (1.4, "not the name of a runtime", "executorch-1.4"),
    ],
)
def test_another_release_is_an_error(spec, runtime, message, hint):
    with pytest.raises(UsageError, match=message) as caught:
        project.load(spec(target={"name": "cortex-m4", "runtime": runtime}))
    assert hint in caught.value.hint


def test_the_schema_lists_each_release():
    assert get_args(Runtime) == ("executorch", *releases.BY_RUNTIME, "standalone")


@pytest.mark.parametrize("target", ["cortex-m4", "ethos-u55-128", "xnnpack"])
def test_releases_share_the_quantized_graph_and_nothing_after_it(spec, target):
    specs = [project.load(spec(target={"name": target, "runtime": x.upper()})).spec for x in releases.BY_RUNTIME]
    assert not any(x.target.is_standalone for x in specs)
    assert len({profile.for_quantizing(x).model_dump_json() for x in specs}) == 1
    assert len({profile.for_lowering(x).model_dump_json() for x in specs}) == len(specs)


@pytest.mark.parametrize(
    ("core", "release"),
    [("cortex-m4", "1.2"), slow("cortex-m55", "1.3"), slow("cortex-m4", "1.4"), slow("cortex-m4", "1.5")],
)
def test_each_call_is_as_the_release_declares_it_and_the_codes_stay(build, core, release):
    newest = build("older:everything", core, **COARSE)
    older = build("older:everything", on(core, release), **COARSE)
    assert (newest.requires["ExecuTorch"], older.requires["ExecuTorch"]) == ("1.6.0", f"{release}.0")
    assert (older.passed, older.findings, older.metrics["sqnr_db"]) == (True, [], newest.metrics["sqnr_db"])
    assert_is_for(release)


@pytest.mark.slow
def test_older_kernels_have_room_in_the_temporary_allocator(build):
    def program(release):
        build("older:everything", on("cortex-m55", release), **COARSE)
        return [x for x in contents.describe(built()).instructions() if "conv2d" in x.name or "matmul" in x.name]

    for planned, taken in zip(program("1.4"), program("1.3"), strict=True):
        assert taken.temporary_bytes >= sum(x.bytes for x in planned.writes[:-1]) > planned.temporary_bytes == 0


@pytest.mark.slow
def test_an_alias_has_to_share_its_tensors_bytes(build):
    build("older:everything", on("cortex-m4", "1.4"), **COARSE)
    plan = built().plan("forward")
    moved = next(iter(found := aliases.of(plan)))
    plan.values[moved].val.allocation_info.memory_offset_low += 16
    assert aliases.of(plan).keys() == found.keys() - {moved}


@pytest.mark.parametrize("count", [2, 4, 6, 9, 49, 125, 196, 1000, 4096])
def test_a_convolution_rounds_every_sum_as_the_average_pool_does(count):
    sums = torch.arange(-128 * count, 127 * count + 1)
    means = emulation._requantize(64 * sums, *(torch.tensor([x]) for x in mean_rescale(count))).flatten()
    assert torch.equal(means, sums.sign() * ((sums.abs() + count // 2) // count))


@pytest.mark.slow
def test_1_2_pads_no_tensor_that_it_would_take_in_another_order(build):
    fixes = {"disable": ["thin-padding"]}  # it gives this pad three axes for every release
    assert build("older:padded_plane", on("cortex-m4", "1.3"), fixes=fixes).requires["ExecuTorch"] == "1.3.0"
    assert build("older:padded_plane", on("cortex-m4", "1.2"), fixes=fixes).passed
    assert [len(x.reads[0].shape) for x in contents.describe(built()).instructions() if x.name == "pad"] == [3]


@pytest.mark.slow
def test_1_2_converts_int16_with_the_portable_kernels(build):
    report = build("cases:quiet_mlp", on("ethos-u55-128", "1.2"), quantizer={"scheme": "a16w8", "io": "float"})
    assert (report.passed, report.requires["ExecuTorch"]) == (True, "1.2.0")


@pytest.mark.slow
def test_a_search_keeps_to_the_release(build):
    report = build("optimizable:wide_middle", on("cortex-m55", "1.3"), goal="ram")
    assert (report.passed, "row-tiling" in applied(report)) == (True, True)
    assert_is_for("1.3")


@pytest.mark.parametrize(
    ("model", "target", "keys", "message", "hint"),
    [
        (
            "older:divides",
            on("cortex-m4", "1.4"),
            {"verify": "off", "checks": {"missing-kernels": {"severity": "off"}}},
            'older.py:\\d+: .*1.4 lacks cortex_m::quantized_div.out, which came with 1.5, and div in module "1"',
            "runtime: standalone",
        ),
        slow("older:divides", on("cortex-m4", "1.4"), {"goal": "ram"}, "lacks cortex_m::quantized_div", "in float"),
        slow("older:running_minimum", on("portable", "1.5"), {}, "aten::cummin.out, which came with 1.6", "replace"),
        slow("cases:plain_cnn", on("ethos-u55-128", "1.2"), {"quantizer": {"io": "uint8"}}, "uint8 input", "int8"),
        slow(
            "cases:plain_cnn",
            on("cortex-m4", "1.4"),
            {"fixes": {"disable": ["older-signatures"]}},
            "lacks cortex_m::quantized_conv2d_nhwc.out",
            "older-signatures",
        ),
    ],
)
def test_what_has_no_equivalent_is_refused(build, model, target, keys, message, hint):
    with pytest.raises(StageError) as caught:
        build(model, target, **keys)
    assert re.search(message, str(caught.value))
    assert hint in caught.value.hint
    assert not (OUT / "model.pte").exists()


@pytest.mark.slow
def test_keeping_the_layer_in_float_is_a_way_out(build):
    overrides = [{"op": "div", "scheme": "float"}]
    assert build("older:divides", on("cortex-m4", "1.4"), quantizer={"overrides": overrides}).passed


@pytest.mark.slow
def test_the_interface_does_not_compile_with_headers_whose_kernels_have_changed(build):
    build("older:everything", on("cortex-m4", "1.2"), outputs=["c-api"], **COARSE)
    command = "c++", *HEADERS, "-fsyntax-only", OUT / "model_api.cpp"
    assert "qpipe: model needs an ExecuTorch before 1.3, where cortex_m::quantized_add.out" in tool(*command).stderr
    output(*command, "-DQPIPE_ANY_EXECUTORCH")


@pytest.mark.slow
def test_padding_that_executorch_has_folded_is_taken_out_again(build):
    report = build("older:bounded", on("cortex-m4", "1.5"))
    assert (report.passed, "older-kernels" in applied(report)) == (True, True)
    assert_is_for("1.5")


def test_the_bounds_of_an_addition_become_a_clamp_on_1_2(monkeypatch):
    """qpipe's own fixes rarely leave such bounds, so they are planted."""
    apply = OlderKernels.apply

    def planted(self, module, context):
        (add,) = graphs.calls(module, "quantized_add")
        add.args = (*add.args[:-2], -20, 90)
        return apply(self, module, context)

    monkeypatch.setattr(OlderKernels, "apply", planted)
    module = rewritten("older-kernels", model(lambda x: x + x * x), "executorch-1.2").module
    add, *bounds = graphs.calls(module, "clamp")[0].args
    assert (graphs.is_call(add, "quantized_add"), add.args[-2:], bounds) == (True, (-128, 127), [-20, 90])

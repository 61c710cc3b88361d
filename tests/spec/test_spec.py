"""Reading, combining and refusing specs. None of this needs the worker."""

import codecs
import random
import re
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from qpipe import UsageError
from qpipe.pipeline import project
from qpipe.spec import merging, reader

MODEL = "qpipe: 1\nmodel: model.py:Net\ndata: {calibration: data.npz}\n"
VALID = MODEL + "target: ethos-u55-128\n"


@pytest.fixture(autouse=True)
def _files(tmp_path):
    for name in ("model.py", "data.npz"):
        (tmp_path / name).touch()


def load(text, *settings):
    Path("spec.yaml").write_bytes(text if isinstance(text, bytes) else text.encode(errors="surrogatepass"))
    return project.load("spec.yaml", settings)


def refusal(text, *settings):
    with pytest.raises(UsageError) as failure:
        load(text, *settings)
    return failure.value


@pytest.mark.parametrize(
    ("tail", "blamed", "message", "hint"),
    [
        ("target: ethos-u55-182", "ethos-u55-182", "unknown target", "ethos-u55-128"),
        (
            "target: {name: ethos-u55-128, system_config: Ethos_U85_SYS_DRAM_Mid}",
            "Ethos_U85",
            "another NPU",
            "Ethos_U55_High_End",
        ),
        ("target: {name: ethos-u55-128, memory_mode: Dedicated_Sram}", "Dedicated", "read-only", "Shared_Sram"),
        (
            "target: {name: ethos-u55-128, vela_flags: [--optimise=Size]}",
            "--optimise",
            "sets --optimise itself",
            "target.optimise",
        ),
        ("target: {name: cortex-m4, isa: mve}", "mve", "no MVE", "scalar, dsp"),
        ("target: {name: cortex-m4, memory_mode: Sram_Only}", "Sram_Only", "does not apply", "isa"),
        ("target: cortex-m55\nquantizer: {scheme: a16w8}", "a16w8", "no a16w8 kernels", "a8w8"),
        ("target: xnnpack\nquantizer: {overrides: [{op: linear, scheme: a8w4}]}", "a8w4", "no a8w4", "float"),
        ("target: cortex-m55\nquantizer: {io: uint8}", "uint8", "cannot have uint8", "int8"),
        ("target: ethos-u85-256\nquantizer: none", "none", "integer programs only", "remove"),
        ("target: vgf\nquantizer: {observer: minimax}", "minimax", "cannot be", "minmax"),
        ("target: vgf\nquantiser: {}", "quantiser", "unknown key", "quantizer"),
        ("target: vgf\nchecks: {acuracy: off}", "acuracy", "unknown check", "accuracy"),
        ("target: vgf\nchecks: {budget: {ram: 3 parsecs}}", "3 parsecs", "not a size", "KiB"),
        ("target: vgf\nchecks: {accuracy: {maxdrop: 1}}", "maxdrop", "unknown key", "max_drop"),
        ("target: vgf\nfixes: [wide-strides]", "wide-strides", "unknown fix", "wide-stride"),
        ("target: vgf\nextends: preset:corstone300", "preset:", "unknown preset", "corstone-300"),
        ("target: vgf\ntarget: xnnpack", "target: xnnpack", "duplicate key", "line 4"),
        ("target:\n\tname: vgf", "\t", "tab", "spaces"),
        ('target: vgf\nname: "\\ud800"', '"', "no character", "single quotes"),
        ("target: vgf\nname: ../up", "../up", "file name", "slashes"),
    ],
)
def test_an_error_points_at_the_text_and_suggests_a_way_out(tail, blamed, message, hint):
    error = refusal(MODEL + tail)
    assert message in error.message
    assert hint in error.hint
    assert error.location.file == "spec.yaml"
    assert (MODEL + tail).split("\n")[error.location.line - 1] == error.location.snippet
    assert error.location.snippet[error.location.column - 1 :].startswith(blamed)


@pytest.mark.parametrize("size", ["-1", "null", "batch", "[1, 8]"])
def test_dynamic_shapes_are_refused(size):
    assert "dynamic shapes" in refusal(VALID, f"model.inputs=[{{shape: [{size}, 3]}}]").message


def test_no_break_spaces_from_a_web_page_are_spaces():
    text = VALID + "quantizer:\n  io: int8\n"
    assert load(text.replace(": ", ":\xa0").replace("\n  ", "\n\xa0\xa0")).spec == load(text).spec


def test_quantizing_needs_calibration_data_and_a_float_build_does_not():
    assert "calibration" in refusal(VALID, "data=null").message
    assert load(VALID, "data=null", "target=portable").spec.quantization is None
    assert load(VALID, "data=null", "target=xnnpack", "quantizer=none").spec.quantization is None


def test_extends_merges_maps_replaces_lists_and_keeps_paths_with_their_file():
    Path("common").mkdir()
    Path("common/more.npz").touch()
    Path("common/base.yaml").write_text(
        "extends: preset:corstone-320\ndata: {evaluation: more.npz}\noutputs: [html]\nquantizer: {io: int8}"
    )
    spec = load(MODEL + "extends: [common/base.yaml]\ntarget: ethos-u85-512\noutputs: [junit]\nquantizer: a16w8").spec
    assert (spec.target.name, spec.target.memory_mode) == ("ethos-u85-512", "Dedicated_Sram_384KB")
    assert (spec.quantization.scheme, spec.quantization.io, spec.outputs) == ("a16w8", "int8", ["junit"])
    assert spec.data.evaluation.path == Path("common/more.npz").absolute()


def test_an_error_in_a_parent_is_located_there():
    Path("a.yaml").write_text("extends: spec.yaml")
    error = refusal(VALID + "extends: a.yaml")
    assert ("spec.yaml -> a.yaml -> spec.yaml" in error.message, error.location.file) == (True, "a.yaml")


def test_set_reaches_into_short_forms_and_lists():
    rules = "quantizer: {overrides: [{op: linear, scheme: float}]}"
    spec = load(VALID + rules, "target.optimise=size", "quantizer.overrides.0.scheme=a16w8", "fixes=none").spec
    assert (spec.target.name, spec.target.optimise, spec.fixes.auto) == ("ethos-u55-128", "size", False)
    assert spec.quantization.overrides[0].scheme == "a16w8"
    assert refusal(VALID, "target.optimize=size").location.file == "--set"


@pytest.mark.parametrize("preset", merging.presets())
def test_every_preset_is_valid(preset):
    has_target = "target" in merging.load(merging.presets()[preset]).value
    assert load(f"{MODEL if has_target else VALID}extends: preset:{preset}").spec.target.kind


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.encode("utf-32"),
        lambda text: text.encode("utf-32-le"),
        lambda text: f"%YAML 1.2\n---\n{text}...\n".encode(),
        lambda text: text.replace("ethos-u55", "Ethos-U55").encode(),
    ],
)
def test_saved_another_way(save):
    assert load(save(VALID + "name: größe\n")).spec == load(VALID + "name: größe\n").spec


@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8])
def test_another_encoding_is_refused_at_its_line(mark):
    error = refusal(mark + (VALID + "#é\n").encode("cp1252"))
    assert ("not UTF-8" in error.message, error.location.line) == (True, 5)


def test_scalars_mean_what_they_look_like():
    parsed = reader.parse("a: &x {v: [1e-3, off, 010, no, '1', 0x10, 100_000]}\nb: {<<: *x, w: ~}", "", Path()).plain()
    assert parsed["b"] == {"v": [0.001, "off", 10, "no", "1", 16, 100_000], "w": None}


@pytest.mark.parametrize("text", ["65536", "64k", "64 KiB", "64KB", "0.0625 MiB"])
def test_sizes(text):
    assert (
        next(check for check in load(VALID, f"checks.budget.ram={text}").checks if check.name == "budget").ram == 65536
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * (1 << 21), "larger than 1 MiB"),
        ("a: " + "[" * 5000, "64 levels"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)), "counting aliases"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99)), "64 levels"),
        ("a: &a [*a]", "no anchor"),
        ("a: !!python/object/apply:os.mkdir [made]", "tags"),
        ("", "empty"),
    ],
    ids=range(7),
)
def test_hostile_text_is_refused(text, message):
    assert message in refusal(text).message
    assert not Path("made").exists()


def loads_or_is_located(text):
    try:
        load(text)
    except UsageError as error:
        assert error.location


@settings(max_examples=300, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.text() | st.binary() | st.text("{}[]:,-&*!|>'\"%@`#?\\ \n\ta1"))
def test_arbitrary_text(text):
    loads_or_is_located(text)


@pytest.mark.slow
def test_mutated_specs():
    whole = (
        "qpipe: 1\nextends: [preset:corstone-300]\nname: n\nseed: 0\n"
        "model: {source: model.py:Net, args: {a: 1}, weights: data.npz, inputs: [{name: x, shape: [1, 2]}]}\n"
        "data:\n  calibration: data.npz\n"
        "  evaluation: {path: data.npz, labels: y, preprocess: {resize: [2, 2], mean: 0}}\n"
        "target: {name: ethos-u55-128, vela_flags: [--x], cpu: cortex-m55}\n"
        "quantizer: {scheme: a8w8, overrides: [{module: a, scheme: float}]}\npartitioner: {keep_on_cpu: [{op: x}]}\n"
        "fixes: {enable: [model.py:f, pooling]}\nchecks: {budget: {pte: 1k}, state: off}\nverify: on\noutputs: [html]\n"
    )
    load(whole)
    rng, words = random.Random(0), re.findall(r"[\w.:-]*\w|\W", whole)
    strange = [
        "null",
        "[]",
        "{}",
        "[[1]]",
        "{a: b}",
        "-1",
        "1e999",
        "true",
        "''",
        '"\\0"',
        '"\\ud800"',
        "x" * 300,
        "*a",
        "~/",
    ]
    for _ in range(1500):
        mutated = list(words)
        for _ in range(rng.randint(1, 2)):
            at = rng.choice([index for index, word in enumerate(words) if word.strip(" ")])
            mutated[at] = rng.choice([*strange, rng.choice(words), ""])
        loads_or_is_located("".join(mutated))

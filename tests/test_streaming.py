"""State in buffers and state that is passed back in, over sequences."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import qpipe
from qpipe.worker.pte import contents
from qpipe.worker.pte.file import Pte
from tests.firmware.calls import called_from_c
from tests.support import ROOT, decibels, finding, fired, run, slow, sqnr_on_new_inputs, zoo

M4, U55 = "cortex-m4", "ethos-u55-128"
STANDALONE = {"name": M4, "runtime": "standalone"}
RECIPE = ROOT / "recipes" / "streaming"
COUNTING = ("ring_buffer", "fading", "compared_buffers", "scalar_count", "scalar_positions", "scalar_sums")
TIED = {"outputs": {"output_1": {"feeds": "h"}, "output_2": {"feeds": "c"}}}


def program_of(report):
    return contents.describe(Pte(Path(report.pte.path).read_bytes()))


def noise(name, *shape):
    np.save(name, values := np.random.default_rng(len(name)).standard_normal(shape, np.float32))
    return values


@pytest.mark.slow
@pytest.mark.parametrize("target", [M4, U55])
def test_the_recipe_follows_its_model_for_a_thousand_steps_and_repeats_itself_after_reset(target):
    report = qpipe.build(RECIPE / "streaming.yaml", set={"target": target}, strict=True)
    assert not report.findings
    assert not any(x.is_float for step in program_of(report).instructions() for x in (*step.reads, *step.writes))
    assert [(x.last, x.sqnr_db > 20) for x in report.error_growth] == [(10, True), (100, True), (1000, True)]

    frames, module = (
        np.load(RECIPE / "evaluation.npy").astype(np.float32),
        runpy.run_path(RECIPE / "model.py")["Suppressor"](),
    )
    module.load_state_dict(load_file(RECIPE / "weights.safetensors"))
    with torch.no_grad():
        expected = np.stack([module(torch.from_numpy(frame[None]))["gains"][0] for frame in frames])
    steps = [("forward", [frame]) for frame in frames]
    outputs = called_from_c(report, [*steps, ("reset", []), *steps[:20], (None, []), *steps[:20]]).reshape(-1, 24)
    assert len(expected) == 1000
    assert min(decibels(expected[at : at + 100], outputs[at : at + 100]) for at in range(0, 1000, 100)) > 20
    np.testing.assert_array_equal(outputs[1000:], np.tile(outputs[:20], (2, 1)))
    np.testing.assert_array_equal(run(report, [frames[:50]])[0][:, 0], outputs[:50])


@pytest.mark.parametrize(("model", "target"), [("window", M4), slow("assigned", U55), slow("delay_line", U55)])
def test_state_stays_in_integers(build, model, target):
    report = build(f"stateful:{model}", target, quantizer={"io": "int8"})
    main = program_of(report).main
    assert {tensor.dtype for tensor in main.state} == {"int8"}
    assert not any(step.converts for step in main.instructions)
    assert sqnr_on_new_inputs(report, f"stateful:{model}") > 24


def test_each_sequence_starts_from_the_initial_state(build):
    sequences = noise("steps.npy", 3, 20, 8)
    report = build("stateful:window", M4, data={"calibration": "steps.npy"})
    assert not report.findings
    assert (report.data["calibration"].samples, report.data["calibration"].sequences) == (60, 3)
    assert [(x.first, x.last) for x in report.error_growth] == [(1, 10), (11, 20)]
    modules = (zoo("stateful").window()[0] for _ in sequences)
    expected = [
        [module(x[None]).detach() for x in torch.from_numpy(own)]
        for module, own in zip(modules, sequences, strict=True)
    ]
    assert decibels(np.concatenate(expected), run(report, [sequences])[0]) > 24


@pytest.mark.parametrize(
    ("target", "keys"), [(M4, {}), slow(U55, {"firmware": {"overlay": True}}), slow(M4, {"fixes": "none"})]
)
def test_an_output_has_the_encoding_of_the_input_that_it_feeds(build, target, keys):
    noise("steps.npy", 4, 30, 8)  # the data need not have the state
    data = {"calibration": "steps.npy"}
    report = build("stateful:passed_state", target, data=data, interface=TIED, quantizer={"io": "int8"}, **keys)
    assert not {"state", "io-contract", "lowering-mismatch", "memory-plan"} & fired(report)
    if "fixes" not in keys:
        assert not report.findings
    for output, fed in zip(report.outputs[1:], report.inputs[1:], strict=True):
        assert (output.feeds, output.dtype, output.scale, output.zero_point) == (
            fed.name,
            "int8",
            fed.scale,
            fed.zero_point,
        )
    frames = noise("new.npy", 40, 8)
    assert decibels(looped(frames), run(report, [frames])[0]) > 24


@pytest.mark.slow
def test_data_may_give_the_state_that_a_sequence_starts_from(build):
    frames, start = noise("x.npy", 30, 8), np.full((30, 16), 0.5, np.float32)
    np.savez("steps.npz", x=frames, h=start, c=start)
    report = build("stateful:passed_state", M4, data={"calibration": "steps.npz"}, interface=TIED)
    assert not report.findings
    assert decibels(looped(frames, 0.5)[:2], run(report, [frames, start, start])[0][:2]) > 24


def looped(frames, start=0.0):
    module, state, results = zoo("stateful").passed_state()[0], [torch.full((1, 16), start)] * 2, []
    for frame in torch.from_numpy(frames):
        result, *state = module(frame[None], *state)
        results.append(result.detach())
    return np.stack(results)


@pytest.mark.slow
def test_the_c_interface_feeds_state_back(build):
    frames = noise("steps.npy", 60, 8)
    keys = {"data": {"calibration": "steps.npy"}, "interface": TIED, "quantizer": {"io": "int8"}, "outputs": ["c-api"]}
    steps = [("forward", [frame]) for frame in frames]
    outputs = called_from_c(build("stateful:passed_state", M4, **keys), [*steps, (None, []), *steps]).reshape(2, 60, 36)
    assert decibels(looped(frames)[:, 0], outputs[0, :, :4]) > 24
    np.testing.assert_array_equal(*outputs)


@pytest.mark.slow
def test_state_that_is_not_tied_gets_the_yaml_that_ties_it(spec):
    report = qpipe.build(spec("stateful:passed_state", M4, quantizer={"io": "int8"}))
    assert (report.passed, len(report.findings)) == (True, 2)
    assert "interface: {outputs: {output_1: {feeds: h}}}" in finding(report, "state").hint
    assert "{output_2: {feeds: c}}" in report.findings[1].hint


@pytest.mark.parametrize(
    ("interface", "text"),
    [
        (
            {"outputs": {"output_1": {"feeds": "h", "dtype": "int8"}}, "inputs": {"h": {"dtype": "float"}}},
            "is int8, and",
        ),
        slow({"outputs": {"output_1": {"feeds": "hidden"}}}, 'no input "hidden"'),
        slow({"outputs": {"output_0": {"feeds": "h"}}}, 'float32[1, 4], so it cannot feed "h"'),
        slow({"outputs": {"output_1": {"feeds": "h"}, "output_2": {"feeds": "h"}}}, 'both feed "h"'),
    ],
)
def test_a_tie_that_cannot_hold(build, interface, text):
    with pytest.raises(qpipe.UsageError) as error:
        build("stateful:passed_state", M4, interface=interface)
    assert text in error.value.message
    assert "feeds" in error.value.location.snippet


@pytest.mark.parametrize("target", [U55, slow("ethos-u85-256"), slow(STANDALONE)], ids=["u55", "u85", "standalone"])
@pytest.mark.parametrize("model", ["long_count", *map(slow, COUNTING)])
def test_a_counter_builds_right(build, model, target):
    report = build(f"counting:{model}", target)
    assert (report.passed, fired(report) - {"cpu-fallback"}) == (True, set())
    assert sqnr_on_new_inputs(report, f"counting:{model}") >= 24


@pytest.mark.slow
@pytest.mark.parametrize("target", [U55, STANDALONE], ids=["u55", "standalone"])
def test_a_counter_that_a_method_resets(build, target):
    report = build("counting:restarted_positions", target, methods={"reset": {}})
    assert (report.passed, fired(report) - {"cpu-fallback"}) == (True, set())
    assert sqnr_on_new_inputs(report, "counting:restarted_positions") >= 24


@pytest.mark.slow
@pytest.mark.parametrize("target", [U55, STANDALONE], ids=["u55", "standalone"])
def test_a_counter_that_is_fed_back(build, target):
    noise("steps.npy", 4, 30, 1, 8)
    keys = {"data": {"calibration": "steps.npy"}, "interface": {"outputs": {"output_1": {"feeds": "y"}}}}
    report, (module, *_) = build("counting:passed_position", target, **keys), zoo("counting").passed_position()
    frames = torch.from_numpy(noise("new.npy", 200, 1, 8))
    expected = [module(frame, torch.tensor([at]))[0].detach() for at, frame in enumerate(frames)]
    assert decibels(np.stack(expected), run(report, [frames])[0]) >= 24


@pytest.mark.slow
@pytest.mark.parametrize("target", [U55, STANDALONE], ids=["u55", "standalone"])
def test_a_timestamp_keeps_its_64_bits(build, target):
    frames, times = noise("frames.npy", 64, 1, 8), 2**33 + 37 * np.arange(64)[:, None]
    np.savez("steps.npz", x=frames, y=times)
    report = build("counting:timestamped", target, data={"calibration": "steps.npz"})
    expected, _ = zoo("counting").timestamped()[0](torch.from_numpy(frames), torch.from_numpy(times[..., None]))
    results, next_times = run(report, [frames, times])
    assert decibels(expected.detach(), results) >= 24
    np.testing.assert_array_equal(next_times, times + 10)


@pytest.mark.parametrize("target", [M4, slow(U55)])
def test_a_counter_goes_on_past_the_end_of_calibration(build, target):
    module, _ = zoo("counting").positions()
    frames = noise("frames.npy", 500, 1, 8)
    with torch.no_grad():
        expected = np.stack([module(frame) for frame in torch.from_numpy(frames)])

    def on_a_long_run(report):
        return decibels(expected, *run(report, [frames]))

    report = build("counting:positions", target)
    assert (fired(report), on_a_long_run(report) >= 24) == (set(), True)
    assert on_a_long_run(build("counting:positions", target, fixes={"disable": ["counter-range"]})) < 10

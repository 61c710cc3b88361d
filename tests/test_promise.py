"""The promise itself, on random graphs: a build is refused, says that it is inexact, or is right.

The first seeds have their outcomes pinned, so that refusing everything does not pass. For a long run:
make test ARGS="tests/test_promise.py --slow --graphs 0:600"
"""

from pathlib import Path

import yaml

import qpipe
from qpipe import targets
from qpipe.fixes.catalog import catalog
from tests.support import fired, slow, sqnr_on_new_inputs, zoo_spec

MODEL = "random_graphs:graph"
TARGETS = (
    *("cortex-m55", "ethos-u55-128", "cortex-m4", "ethos-u85-256", "cortex-m55", "tosa-1.0+int+fp", "xnnpack"),
    *("vgf", "portable", "ethos-u65-256", "cortex-m0plus"),
)
STANDALONE = (0, 4, 10)
"""Seeds for these places in `TARGETS` are built as plain C too."""
OUTCOMES = dict.fromkeys(range(14), "right") | {2: "refused by cpu-fallback"}


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        chosen = metafunc.config.getoption("graphs")
        seeds = range(*map(int, chosen.split(":"))) if chosen else OUTCOMES
        metafunc.parametrize("seed", [seed if seed == 0 else slow(seed) for seed in seeds])


def optimized(seed, target):
    """A goal, and in turns all else that changes only the program."""
    goals = ("cycles", "ram", "flash") if target.npu or not target.delegates else ("ram", "flash")
    last = {"layout": "channels-last"}
    return {
        "goal": goals[seed // 2 % len(goals)],
        "firmware": {"overlay": True, "constant_methods": seed % 2 == 0},
        "interface": {
            "inputs": {"x": last} if seed % 5 < 3 else {},
            "outputs": {"output": last} if seed % 5 > 1 else {},
        },
    }


def outcome(seed, runtime="executorch"):
    target = TARGETS[seed % len(TARGETS)]
    settings = {"fixes": "none" if seed % 3 == 2 else "auto"}
    if seed % 4 == 3 and "int8" in targets.find(target).io:
        settings["quantizer"] = {"io": "int8"}
    if seed >= 4:
        settings |= optimized(seed, targets.find(target))
    if seed >= 4 and seed % 3 == 1:  # a search takes these only where they pay, which in so small a graph is seldom
        settings["fixes"] = {"enable": [name for name, fix in catalog().items() if fix.searched]}
    Path("spec.yaml").write_text(
        yaml.safe_dump(zoo_spec(MODEL, {"name": target, "runtime": runtime}, args={"seed": seed}) | settings)
    )
    try:
        report = qpipe.build("spec.yaml")
    except qpipe.StageError as error:
        return f"stops in {error.stage}"
    if not report.passed:
        return f"refused by {', '.join(sorted(fired(report, 'error')))}"
    # A warning about speed is no excuse for a wrong result.
    if fired(report) & {"quantization-error", "saturation"}:
        return "says that it is inexact"
    # The check warns under 20 dB on its own samples, and these are others.
    return "right" if sqnr_on_new_inputs(report, MODEL, args={"seed": seed}) > 17 else "silently wrong"


def test_a_build_is_refused_warns_or_is_right(seed):
    found = outcome(seed)
    assert found != "silently wrong"
    if seed in OUTCOMES:
        assert found == OUTCOMES[seed]
    if seed % len(TARGETS) in STANDALONE:
        assert outcome(seed, "standalone") in (
            ("right",) if seed in OUTCOMES else ("right", "says that it is inexact", found)
        )


def test_every_target_has_a_seed_that_is_right():
    assert {TARGETS[seed % len(TARGETS)] for seed, pinned in OUTCOMES.items() if pinned == "right"} == set(TARGETS)
    assert {targets.find(name).family for name in TARGETS} | {"standalone"} == {
        family.name for family in targets.FAMILIES
    }

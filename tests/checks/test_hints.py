"""No hint proposes what the spec has already. Each proposal is followed, and the same facts are judged again."""

import re
from pathlib import Path

import pytest
import yaml

from qpipe import checks
from qpipe.checks import Finding
from qpipe.facts import Origin
from qpipe.facts.diagnosis import Loss, LossFacts
from qpipe.facts.model import ExportFacts
from qpipe.facts.numerics import BaselineFacts, Clipping, Layer, MeasureFacts, Overrun, SampleErrors, TraceFacts
from qpipe.facts.precision import Choice, Precision, PrecisionFacts, RecoveryFacts
from qpipe.report.views import tracing
from tests.checks.stored import FAULTY, Stored, load_project
from tests.checks.test_on_facts import RECOVERED, scored

SECTIONS = "quantizer|checks|firmware|interface|data"
SHORT = {"scheme": "quantizer", "per_channel": "quantizer", "goal": None, "fixes": None}
"""A hint gives these keys in backticks, without their sections."""


def proposals(text):
    """Lists the settings in a hint, each as the keys of a spec."""
    found = []
    for start in re.finditer(rf"\b({SECTIONS}): \{{", text):
        rest = text[start.start() :]
        end = next(at for at in range(len(rest) + 1) if 0 < rest[:at].count("{") == rest[:at].count("}"))
        found.append(yaml.safe_load(rest[:end]))
    for key, value in re.findall(rf"`({'|'.join(SHORT)}): (\w+)`", text):
        setting = {key: yaml.safe_load(value)}
        found.append({SHORT[key]: setting} if SHORT[key] else setting)
    return found


def merged(keys, more):
    both = (key for key in more if isinstance(keys.get(key), dict) and isinstance(more[key], dict))
    return keys | more | {key: merged(keys[key], more[key]) for key in both}


def coarse(stored, weights_share=0.1, **fields):
    output = stored.evidence[MeasureFacts].outputs[0].model_copy(update=fields or {"sqnr_db": 9})
    return stored.change(MeasureFacts, outputs=[output], weights_share=weights_share)


def adding(stored, facts):
    stored.evidence.add(facts)
    return stored


def blaming(cause):
    loss = Loss(origin=None, what="it", cause=cause, why="", shares=[1])
    return lambda stored: adding(coarse(stored), LossFacts(losses=[loss]))


def overrunning(method):
    overrun = Overrun(state="sum", method=method, calibrated_calls=8, range=(0, 1), calls=99, reached=9)
    return lambda stored: stored.change(BaselineFacts, overruns=[overrun])


CLIPS = Clipping(origin=None, tensor="it", share=0.4, range=(-1, 1), seen=(-3, 3))
OUTLIERS = SampleErrors(elements=8, lost=0, outliers=4, lost_outliers=4)
QUIET = SampleErrors(elements=8, lost=9, outliers=0, lost_outliers=0)
BUDGETS = {"budget": {"pte": 1, "ram": 1, "total_ram": 1, "npu_cycles": 1}}
CASES = {
    **{name: (name, {}, lambda stored: stored) for name in FAULTY},
    "activations": ("npu", {}, coarse),
    "on a host": ("npu", {"target": "xnnpack"}, coarse),
    "weights": ("npu", {"quantizer": {"weight_bits": 4}}, lambda x: coarse(x, 0.9)),
    "unrecoverable": ("npu", {}, lambda x: adding(coarse(x, 0.9), RecoveryFacts())),
    "recovered": ("npu", {"quantizer": {"weight_bits": 2}}, lambda x: adding(coarse(x, 0.9), RECOVERED)),
    "per tensor": ("npu", {"quantizer": {"per_channel": False}}, lambda x: adding(coarse(x, 0.9), RECOVERED)),
    "trimmed": ("npu", {}, blaming("trimmed")),
    "zeros": ("npu", {}, blaming("zeros")),
    "outliers": ("npu", {}, lambda x: coarse(x, samples=OUTLIERS)),
    "quiet": ("npu", {}, lambda x: coarse(x, samples=QUIET)),
    "saturation": ("npu", {}, lambda x: x.change(MeasureFacts, clipping=[CLIPS])),
    "accuracy": ("npu", {"checks": {"accuracy": {"max_drop": 0.02}}}, lambda x: scored(x, 0.9, 0.8, 0.8)),
    "budgets": ("npu", {"checks": BUDGETS}, lambda x: x),
    "budgets of kernels": ("kernels", {"checks": BUDGETS}, lambda x: x),
    "budgets of C": ("standalone", {"checks": BUDGETS}, lambda x: x),
    "long runs": ("state", {}, overrunning(None)),
    "runs of a method": ("state", {}, overrunning("forward")),
    "untied": ("npu", {}, lambda x: x.change(ExportFacts, untied={"output": "input_1"})),
}


@pytest.mark.parametrize("case", CASES)
def test_a_proposal_that_is_followed_is_not_made_again(case):
    name, keys, edit = CASES[case]
    assert edit(Stored(name, **keys)).verdict().findings
    pending, seen = [keys], []
    while pending:
        seen.append(keys := pending.pop())
        stored = edit(Stored(name, **keys))
        for proposal in (x for finding in stored.verdict().findings for x in proposals(finding.hint)):
            followed = merged(keys, proposal)
            assert load_project(name, **followed).spec != stored.project.spec, proposal
            # Facts cannot follow a change of the ports, and each budget stands alone.
            if followed not in (*seen, *pending) and "interface" not in proposal and len(seen) + len(pending) < 12:
                pending.append(followed)


def test_those_cases_reach_every_setting_that_a_check_proposes():
    sources = "".join(file.read_text() for file in Path(checks.__file__).parent.glob("*.py"))
    written = set(re.findall(rf"\b(?:{SECTIONS}): \{{+([\w-]+)", sources))
    hints = " ".join(
        x.hint for name, keys, edit in CASES.values() for x in edit(Stored(name, **keys)).verdict().findings
    )
    # These name the user's files, turn their own check off, or have a test below.
    others = {"calibration", "evaluation", "calibration-data", "overrides"}
    assert written - others <= set(re.findall(r": \{([\w-]+)", hints))


def test_an_operator_that_is_kept_in_float_already_gets_other_advice():
    def hint(**keys):
        return Stored("relu_on_codes", fixes="auto", **keys).text("kernel-dtype")

    (proposal,) = proposals(hint())
    assert hint(**proposal)
    assert not proposals(hint(**proposal))


@pytest.mark.parametrize("edit", [coarse, blaming("channels"), lambda x: coarse(x, samples=QUIET)])
def test_after_a_search_no_hint_proposes_what_it_has_tried(edit):
    assert "a16w8" in edit(Stored("npu", quantizer="a8w8")).text()
    text = adding(edit(Stored("npu")), PrecisionFacts(chosen=Precision())).text()
    assert text
    assert not re.search("a16w8|auto", text)


def traced(scheme, per_channel=True, bits=8, weights_db=None):
    def layer(name, inputs, alone_db):
        settings = {"choice": Choice(scheme, per_channel), "weight_bits": bits, "weights_db": weights_db}
        members = [Origin(node=name, op="linear", module=name)]
        return Layer(members=members, inputs=inputs, runs_on="npu", alone_db=alone_db, **settings)

    return TraceFacts(samples=8, layers=[layer("a", [], 9), layer("b", ["a"], 45)])


@pytest.mark.parametrize(
    ("trace", "rules"),
    [
        (traced("a8w8"), [{"module": "a", "scheme": "a16w8"}, {"module": "b", "scheme": "a16w8"}]),
        (traced("a16w8"), [{"module": "a", "scheme": "float"}, {"module": "b", "scheme": "float"}]),
        (traced("a8w8", per_channel=False, bits=4, weights_db=9), [{"module": "a", "per_channel": True}]),
        (traced("a8w8", bits=4, weights_db=9), [{"module": "a", "weight_bits": 8}]),
    ],
)
def test_the_trace_goes_by_what_each_layer_has_and_leaves_a_healthy_build_alone(trace, rules):
    spec = load_project("npu").spec
    assert tracing.suggestion(trace, spec, [Finding(check="quantization-error", message="", hint="")]) == rules
    assert not tracing.suggestion(trace, spec, [Finding(check="budget", message="", hint="")])

"""Each of Vela's faults is there, is caught and is repaired. When one is not there, Arm may have mended it."""

import pytest

from qpipe import StageError
from tests.npu import reproducers
from tests.npu.support import U55, VELA_FIXES, repaired, trials
from tests.support import ROOT, slow
from tests.zoo import random_tosa
from tests.zoo.vela_faults import FAULTS

SEARCH = "equivalent-form"


def test_every_fix_has_a_reproducer():
    assert {fault.fix for fault in FAULTS} == set(VELA_FIXES) - {SEARCH}


def test_the_manual_has_the_current_reproducers():
    stale = [name for name, data in reproducers.files().items() if (ROOT / name).read_bytes() != data]
    assert not stale, "run `make generate`"


@pytest.mark.parametrize("fault", FAULTS, ids=str)
def test_a_fault_is_repaired_by_its_own_fix(fault):
    asked = trials(fault.graph, fault.flags)
    assert repaired(asked, fault.target, []).fault()
    outcome = repaired(asked, fault.target)
    assert (outcome.fault(), [*outcome.repairs, *outcome.edits]) == (None, [fault.fix])


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS, ids=str)
def test_the_search_alone_repairs_all_but_faults_of_arithmetic_order_and_constants(fault):
    outcome = repaired(trials(fault.graph, fault.flags), fault.target, [SEARCH])
    if fault.fix in ("summand-scales", "block-dependency", "constant-part"):
        assert (bool(outcome.fault()), outcome.repairs) == (True, {})
    else:
        assert (outcome.fault(), len(outcome.repairs[SEARCH])) == (None, 1)


@pytest.mark.slow
def test_a_crash_is_avoided_by_the_fix_for_its_pattern():
    graph = next(fault.graph for fault in FAULTS if fault.layers.__name__ == "scaled_query")
    asked = trials(graph, random_tosa.vela_flags(U55))
    with pytest.raises(StageError, match=r"it crashed \(SIGSEGV\)"):
        repaired(asked, U55, [])
    outcome = repaired(asked, U55)
    assert (outcome.fault(), list(outcome.repairs)) == (None, ["sliced-input"])


@pytest.mark.parametrize("seed", [*range(6), *map(slow, range(6, 60))])
def test_a_random_graph_is_exact_or_is_made_so(seed):
    drawn = random_tosa.draw(seed)
    asked = trials(drawn.graph, drawn.flags)
    was_exact = asked.is_exact([])
    outcome = repaired(asked, drawn.target)
    assert len(asked.expected)
    assert outcome.fault() is None
    if was_exact and "transposed-weights" not in outcome.repairs:
        assert outcome.graph == drawn.graph.serialized()

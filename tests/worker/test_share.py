"""Work that a job has done beside it."""

import os
import time

import psutil
import pytest

from qpipe.worker.process import share


@pytest.fixture(params=[1, 2], autouse=True)
def cores(request, monkeypatch):
    monkeypatch.setattr(share, "cores", request.param)
    return request.param


def test_the_fork_sees_things_as_they_were_and_changes_none():
    seen = ["before"]

    def work():
        seen.append("fork")
        return seen

    with share.aside(work) as result:
        seen.append("after")
        assert result() == ["before", "fork"]
    assert seen == ["before", "after"]


def test_work_that_is_not_asked_for_is_stopped():
    others = set(psutil.Process().children())
    with share.aside(lambda: time.sleep(600)):
        (fork,) = set(psutil.Process().children()) - others
    assert not fork.is_running()


def test_an_error_comes_from_here_with_its_traceback():
    def work():
        raise LookupError(os.getpid())

    with share.aside(work) as result, pytest.raises(LookupError, match=str(os.getpid())) as raised:
        result()
    assert raised.traceback[-1].name == "work"


def test_a_fork_that_dies_loses_nothing():
    here = os.getpid()
    with share.aside(lambda: "done" if os.getpid() == here else os._exit(1)) as result:
        assert result() == "done"


def test_items_are_consumed_in_order_and_only_a_few_wait():
    consumed, leads = [], []

    def items():
        for number in range(50):
            leads.append(number - len(consumed))
            yield number

    def consume(number):
        time.sleep(0.001)
        consumed.append(number)

    share.pipelined(consume, items())
    assert consumed == list(range(50))
    assert max(leads) <= 4


@pytest.mark.parametrize("bad", [0, 9])
def test_a_consumers_error_is_raised(bad):
    with pytest.raises(ZeroDivisionError):
        share.pipelined(lambda number: 1 / (number - bad), range(10))

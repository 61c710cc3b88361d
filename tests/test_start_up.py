"""A dataclass whose methods are compiled on first use behaves as any other."""

import dataclasses
import inspect

import pytest

from qpipe.host import start_up


@pytest.mark.parametrize("slots", [False, True])
def test_its_methods_are_the_same(slots):
    with start_up.dataclass_methods_on_first_use():

        @dataclasses.dataclass(frozen=True, order=True, slots=slots)
        class Point:
            x: int
            note: str = dataclasses.field(default="", compare=False)

    assert list(inspect.signature(Point).parameters) == ["x", "note"]
    assert repr(Point(1, "a")).endswith("Point(x=1, note='a')")
    assert sorted({Point(2), Point(1, "a"), Point(1, "b")}) == [Point(1), Point(2)]
    assert Point(1) != Point(2)
    with pytest.raises(dataclasses.FrozenInstanceError, match="assign"):
        Point(1).x = 2
    with pytest.raises(dataclasses.FrozenInstanceError, match="delete"):
        del Point(1).x


def test_later_classes_are_left_alone(monkeypatch):
    before = dict(vars(dataclasses))
    with pytest.raises(KeyError), start_up.dataclass_methods_on_first_use():
        raise KeyError
    assert vars(dataclasses) == before
    monkeypatch.setenv("QPIPE_SPEED_UPS", "0")
    with start_up.dataclass_methods_on_first_use():
        assert vars(dataclasses) == before

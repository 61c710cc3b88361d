"""Liveness and multiplications, against values that were worked out by hand."""

import pytest

from qpipe.facts.dataflow import Access, Dataflow, Product

RESIDUAL = Dataflow("xu", [Access("xw", "a"), Access("a", "b"), Access("xb", "yz")], "y")


def test_a_value_lives_from_its_first_write_to_its_last_read():
    assert RESIDUAL.live_ranges() == {"x": (-1, 2), "u": (-1, -1), "a": (0, 1), "b": (1, 2), "y": (2, 3), "z": (2, 2)}
    assert RESIDUAL.live_sets() == [set("x"), set("xa"), set("xb"), set("y")]


@pytest.mark.parametrize(
    ("product", "macs"),
    [
        (Product("convolution", (1, 8, 8, 3), (16, 3, 3, 3), (1, 6, 6, 16)), 6 * 6 * 16 * 27),
        (Product("convolution", (1, 4, 8, 8), (4, 1, 3, 3), (1, 4, 6, 6), 1), 6 * 6 * 4 * 9),
        (Product("transposed", (1, 4, 4, 3), (5, 2, 2, 3), (1, 8, 8, 5)), 4 * 4 * 3 * 20),
        (Product("matrix", (2, 7, 5), (5, 3), (2, 7, 3)), 2 * 7 * 3 * 5),
        (Product("convolution", (1, 8, 8, 3), (0, 3, 3, 3), (1, 6, 6, 0)), 0),
    ],
)
def test_multiplications(product, macs):
    assert product.macs == macs

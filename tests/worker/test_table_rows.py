"""No row of a table is lost to a hash sign or a quotation mark, and no comment becomes a sample."""

from pathlib import Path

import numpy as np
import pytest

import qpipe
from tests.worker.reading import records, values

ROWS = [[at + 0.5, -at - 0.25] for at in range(6)]


def table(names, row="{name},{x},{y}", top="name,x,y\n"):
    lines = (row.format(name=name, x=x, y=y) for name, (x, y) in zip(names, ROWS, strict=True))
    Path("a.csv").write_text(top + "\n".join(lines) + "\n")
    return "a.csv"


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    "names",
    [
        ["#ff0000", "red", "#00ff00", "#00f", "blue", "#fff"],
        ["#1", "#2", "#3", "#4", "#5", "#6"],
        ["left", "# 2", "right", '"# spare"', "#9 west", "left"],
        ["1", '"#2"', "3", "4", "5", "6"],
    ],
)
def test_a_name_may_begin_with_a_hash_sign(names, delimiter):
    top = "#rate,100,Hz\nname,x,y\n# calibrated on the 3rd\n"
    table(names, "{name},{x},{y}".replace(",", delimiter), top.replace(",", delimiter))
    assert values("a.csv", [1, 2], columns=["x", "y"]).tolist() == ROWS


@pytest.mark.parametrize("comment", ["#9.5,9.5", "# 9,9", "# rate,100", "#", '"# one, two"', '# a 5" disk, "new'])
def test_a_comment_among_numbers_is_no_sample(comment):
    table(["", "", f"{comment}\n", "", "", ""], "{name}{x},{y}", f"{comment}\n")
    assert values("a.csv", [1, 2]).tolist() == ROWS


@pytest.mark.parametrize(("usual", "other"), [("7", "#8"), ("10:15:00", "# 10:15:01"), ("walk", "#walk")])
def test_a_row_that_may_have_been_commented_out_is_asked_about(usual, other):
    with pytest.raises(qpipe.UsageError, match="could be a comment, or a sample") as failure:
        records(table([usual, usual, other, usual, usual, usual]), [1, 2], columns=["x", "y"])
    assert failure.value.location.line == 4


@pytest.mark.parametrize("delimiter", ", ")
@pytest.mark.parametrize("keys", [{}, {"header": True}])
def test_numpys_header_names_the_columns(delimiter, keys):
    np.savetxt("a.csv", np.fliplr(ROWS), delimiter=delimiter, header=f"y{delimiter}x")
    assert values("a.csv", [1, 2], columns=["x", "y"], **keys).tolist() == ROWS


def test_a_file_of_labels_may_name_a_file_with_a_hash_sign():
    Path("all").mkdir()
    for name in ("#1", "2"):
        np.save(f"all/{name}.npy", ROWS[0])
    Path("labels.csv").write_text("file,kind\n#1.npy,dog\n2.npy,cat\n")
    assert [x.label for x in records("all", [1, 2], labels="labels.csv")] == [1, 0]


@pytest.mark.parametrize(("row", "top"), [("{name},{x},{y}", "name,x,y\n"), ("{x};{y};{name}", "x;y;name\n")])
@pytest.mark.parametrize(
    "remarks",
    [
        ['"open', "ok", "ok", 'shut"', "ok", "ok"],
        ["ok", '"never shut', "ok", "ok", "ok", "ok"],
        ["ok", '"', '"', '"', "ok", '"'],
        ["ok", '"two\nlines"', '"1\n\nand a ""quotation"""', '5" disk', "ok", "ok"],
    ],
)
def test_a_quotation_mark_swallows_no_row(row, top, remarks):
    assert values(table(remarks, row, top), [1, 2], columns=["x", "y"]).tolist() == ROWS


def test_a_quotation_that_is_never_closed_in_a_long_file():
    Path("a.csv").write_text('x,y,note\n0.5,1.5,"oops\n' + f"2.5,3.5,{'long ' * 200}\n" * 200)
    assert len(records("a.csv", [1, 2], columns=["x", "y"])) == 201

from pathlib import Path

import pytest

from qpipe.cache import code

FILES = ["layers/__init__.py,sha256=a,1", "layers/deep/conv.py,sha256=b,2", "fast.cpython-311.so,sha256=c,3"]


@pytest.fixture
def installed(tmp_path, monkeypatch):
    (info := tmp_path / "site" / "my_layers-1.0.dist-info").mkdir(parents=True)
    monkeypatch.setenv("PYTHONPATH", str(info.parent))

    def with_record(*lines):
        (info / "RECORD").write_text("".join(f"{line}\n" for line in lines))
        code.look_again()
        return code.package_digest("my-layers")

    yield with_record
    code.look_again()


@pytest.mark.parametrize("place", range(len(FILES) + 1))
@pytest.mark.parametrize(
    "line",
    [
        "../../../bin/layers,sha256=x,9",
        "my_layers-1.0.dist-info/INSTALLER,sha256=x,2",
        "layers/__pycache__/__init__.cpython-311.pyc,,",
    ],
)
def test_what_an_installer_adds_leaves_a_package_the_same(installed, line, place):
    assert installed(*FILES[:place], line, *FILES[place:]) == installed(*FILES)


def test_each_of_its_own_files_counts(installed):
    edits = [[line.replace(f"={digest},", "=z,") for line in FILES] for digest in "abc"]
    assert len({installed(*lines) for lines in (FILES, *edits)}) == 4


def test_it_provides_its_top_levels_and_what_its_path_file_points_at(installed, tmp_path):
    Path(tmp_path, "checkout", "edited").mkdir(parents=True)
    Path(tmp_path, "site", "my_layers.pth").write_text(f"{tmp_path / 'checkout'}\n")
    installed(*FILES, "my_layers.pth,sha256=d,4")
    names = ("layers", "fast", "edited", "deep", "conv", "")
    provided = [name for name in names if "my_layers" in (x.name for x in code.providers(name))]
    assert provided == ["layers", "fast", "edited"]

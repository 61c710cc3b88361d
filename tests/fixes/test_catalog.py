"""The driver knows each fix as Python would, without importing torch where the source is plain."""

import pkgutil
import sys
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest

from qpipe import ToolError, checks, plugins
from qpipe.fixes import catalog
from qpipe.fixes.order import ORDER, PLUGINS
from tests.support import ROOT

HEAD = "from typing import ClassVar\nfrom qpipe.fixes import Fix, Point\n"
PLAIN = {
    "assigned": "class Mine(Fix):\n name = 'mine'\n point = 'edge'",
    "class variable": "class Mine(Fix):\n name: ClassVar[str] = 'mine'\n point: ClassVar[Point] = 'edge'",
    "annotated": "class Mine(Fix):\n name = 'mine'\n point: Point = 'edge'",
    "inherited": "class Base(Fix):\n point = 'edge'\nclass Mine(Base):\n name = 'mine'",
    "overridden": "class Base(Fix):\n point = 'tosa'\nclass Mine(Base):\n name = 'mine'\n point = 'edge'",
    "imported": "from my_bases import AtEdge as Base\nclass Mine(Base):\n name = 'mine'",
    "from a built-in": "from qpipe.worker.passes.repairs.cmsis.thin_padding import ThinPadding\n"
    "class Mine(ThinPadding):\n name = 'mine'",
}
COMPUTED = {
    "constant": "WHERE = 'edge'\nclass Mine(Fix):\n name = 'mine'\n point = WHERE",
    "mixin": "class AtEdge:\n point = 'edge'\nclass Mine(AtEdge, Fix):\n name = 'mine'",
    "conditional": "class Mine(Fix):\n name = 'mine'\n if True:\n  point = 'edge'",
    "unpacked": "class Mine(Fix):\n name, point = 'mine', 'edge'",
    "set later": "class Mine(Fix):\n name = 'mine'\nMine.point = 'edge'",
    "decorated": "def late(fix):\n fix.point = 'edge'\n return fix\n@late\nclass Mine(Fix):\n name = 'mine'",
}


@pytest.fixture
def with_plugin(monkeypatch, tmp_path):
    """Gives the catalog with the classes of one source file in it."""
    module = f"plugin_{tmp_path.name}"
    Path("my_bases.py").write_text(f"{HEAD}class AtEdge(Fix):\n point = 'edge'")

    def load(source, names=("Mine",)):
        Path(f"{module}.py").write_text(HEAD + source)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(
            plugins, "declared", lambda _: [EntryPoint(x, f"{module}:{x}", "qpipe.fixes") for x in names]
        )
        return catalog.catalog.__wrapped__()

    load.was_imported = lambda: module in sys.modules
    return load


@pytest.mark.parametrize("how", PLAIN | COMPUTED)
def test_a_declaration_is_never_misread(with_plugin, how):
    assert with_plugin((PLAIN | COMPUTED)[how])["mine"].point == "edge"
    assert with_plugin.was_imported() == (how in COMPUTED)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("class Mine(Fix):\n name = 'mine'\n point = 'egde'", 'has the point "egde"'),
        ("class Mine(Fix):\n point = 'edge'", "does not load"),
        ("class Mine:\n name = 'mine'", "is not a Fix"),
        ("class Other(Fix):\n name = 'mine'", "does not load"),
    ],
)
def test_a_plugin_that_could_never_run_is_an_error(with_plugin, source, message):
    with pytest.raises(ToolError, match=message):
        with_plugin(source)


def test_a_plugin_runs_at_its_place_or_after_what_it_names(with_plugin):
    afters = {"A": ("b",), "B": ("pooling", "absent"), "C": ()}
    source = "".join(f"class {x}(Fix):\n name = '{x.lower()}'\n after = {after}\n" for x, after in afters.items())
    order = " ".join(with_plugin(source, afters))
    assert order.startswith("functionalize c large-mask")
    assert "pooling b a batch-pooling" in order


def test_every_built_in_pass_has_its_place_in_the_order():
    files = {file.stem.replace("_", "-") for file in ROOT.glob("qpipe/worker/passes/*/**/[!_]*.py")}
    listed = [(point, name) for point, names in ORDER.items() for name in names if name != PLUGINS]
    assert listed == [(fix.point, name) for name, fix in catalog.catalog().items()]
    assert files == set(catalog.catalog())


@pytest.mark.parametrize("name", catalog.catalog())
def test_a_built_in_pass_is_what_the_catalog_says(name):
    read = catalog.catalog()[name]
    imported = pkgutil.resolve_name(read.reference)
    assert (read.name, read.point, read.targets) == (imported.name, imported.point, imported.targets)
    assert f".{read.kind}s." in read.reference
    assert read.satisfies in checks.registry()

"""The driver knows each pass, and its place in the order, without importing torch."""

from importlib.metadata import EntryPoint
from pathlib import Path

import pytest

from qpipe import ToolError, checks, plugins, targets
from qpipe.fixes import catalog

HEAD = "from qpipe.fixes import Fix\n"


@pytest.fixture
def with_plugin(monkeypatch, tmp_path):
    """Gives the catalog with the classes of one source file in it."""
    module = f"plugin_{tmp_path.name}"

    def load(source, names=("Mine",)):
        Path(f"{module}.py").write_text(HEAD + source)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(
            plugins, "declared", lambda _: [EntryPoint(x, f"{module}:{x}", "qpipe.fixes") for x in names]
        )
        return catalog.catalog.__wrapped__()

    return load


def test_a_plugin_inherits_declarations_and_has_options(with_plugin):
    fix = with_plugin("class Base(Fix):\n point = 'edge'\nclass Mine(Base):\n name = 'mine'\n most: int = 3")["mine"]
    assert (fix.point, fix.options["most"].default) == ("edge", "3")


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
    assert "new-tensor negative-index c large-mask" in order
    assert "pooling b a batch-pooling" in order


@pytest.mark.parametrize("name", catalog.catalog())
def test_the_order_keeps_what_a_pass_declares(name):
    fix, order = catalog.catalog()[name], list(catalog.catalog())
    earlier, later = order[: order.index(name)], order[order.index(name) + 1 :]
    assert set(fix.after) <= {*earlier, catalog.PLUGINS}
    assert set(fix.before) <= {*later, catalog.PLUGINS}
    assert fix.satisfies in checks.registry()


@pytest.mark.parametrize("name", catalog.catalog())
def test_some_target_has_what_a_pass_requires_and_only_a_backend_names_one(name):
    fix = catalog.catalog()[name]
    assert any(set(fix.requires) <= set(family.features) for family in targets.FAMILIES)
    assert not fix.targets or fix.reference.startswith("qpipe.worker.backends.")

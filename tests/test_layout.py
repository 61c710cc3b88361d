"""What the import contracts in pyproject.toml cannot say."""

import ast
from collections import Counter

from qpipe import targets
from tests.support import ROOT

PACKAGE = ROOT / "qpipe"
HOMES = (PACKAGE / "targets", PACKAGE / "worker" / "backends", PACKAGE / "npu")
NAMES = {
    *(family.name for family in targets.FAMILIES),
    *(family.delegate.id for family in targets.FAMILIES if family.delegate),
    *("u55", "u65", "u85", "cortex_m", "cortex_m::"),
}
OTHER_MEANINGS = {
    # A point of the build.
    *((file, "tosa") for file in ("fixes/__init__.py", "fixes/order.py", "pipeline/steps.py")),
    *((file, "tosa") for file in ("worker/passes/manager.py", "worker/steps/lower.py")),
    ("spec/target_section.py", "tosa"),  # a key of the spec
    ("host/doctor.py", "vgf"),  # an extra of the package
}


def texts(node):
    """Every string, but for those in which a pass declares where it applies."""
    if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) in ("targets", "point"):
        return
    if isinstance(node, ast.AnnAssign) and ast.unparse(node.target) == "targets":
        return
    if isinstance(node, ast.Constant):
        yield node.value
    for child in ast.iter_child_nodes(node):
        yield from texts(child)


def test_only_a_backends_own_files_name_it():
    files = [file for file in PACKAGE.rglob("*.py") if not any(map(file.is_relative_to, HOMES))]
    found = {(file.relative_to(PACKAGE).as_posix(), x) for file in files for x in texts(ast.parse(file.read_bytes()))}
    assert {(file, text) for file, text in found if text in NAMES} == OTHER_MEANINGS


def test_no_two_modules_share_a_name_that_says_nothing():
    names = Counter(file.stem for file in PACKAGE.rglob("*.py"))
    assert [name for name in ("layers", "model", "reader", "reference", "sources") if names[name] > 1] == []
    assert not names["target"]

"""What the import contracts in pyproject.toml cannot say."""

import ast
import os
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from qpipe import targets
from tests.support import QPIPE, ROOT

PACKAGE = ROOT / "qpipe"
HOMES = (PACKAGE / "targets", PACKAGE / "worker" / "backends")
NAMES = {
    *(family.name for family in targets.FAMILIES),
    *(family.delegate.id for family in targets.FAMILIES if family.delegate),
    *("u55", "u65", "u85", "cortex_m", "cortex_m::"),
}
OTHER_MEANINGS = {
    # A point of the build.
    *((file, "tosa") for file in ("fixes/__init__.py", "fixes/catalog.py", "pipeline/steps.py")),
    *((file, "tosa") for file in ("worker/passes/graph.py", "worker/steps/lower.py")),
    *((file, "standalone") for file in ("spec/target_section.py", "cli/init.py", "outputs/lock_file.py")),  # a runtime
    ("host/doctor.py", "vgf"),  # an extra of the package
}


def texts(tree):
    return (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))


def test_only_a_backends_own_files_name_it():
    files = [file for file in PACKAGE.rglob("*.py") if not any(map(file.is_relative_to, HOMES))]
    found = {(file.relative_to(PACKAGE).as_posix(), x) for file in files for x in texts(ast.parse(file.read_bytes()))}
    assert {(file, text) for file, text in found if text in NAMES} == OTHER_MEANINGS


def test_no_two_modules_share_a_name_that_says_nothing():
    names = Counter(file.stem for file in PACKAGE.rglob("*.py"))
    assert [name for name in ("layers", "model", "reader", "reference", "sources") if names[name] > 1] == []
    assert not names["target"]


def test_no_two_public_classes_share_a_name():
    classes = (x for file in PACKAGE.rglob("*.py") for x in ast.parse(file.read_bytes()).body)
    names = Counter(x.name for x in classes if isinstance(x, ast.ClassDef) and not x.name.startswith("_"))
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.slow
@pytest.mark.parametrize(("family", "deleted"), [("vgf", "vgf"), ("cortex_m", "cortex-m4")])
def test_a_family_can_be_deleted(family, deleted, spec):
    copy = shutil.copytree(PACKAGE, Path("checkout/qpipe"))
    (copy / "targets" / f"{family}.py").unlink()
    shutil.rmtree(copy / "worker" / "backends" / family)
    environment = os.environ | {"PYTHONPATH": str(copy.parent.absolute())}

    def build(target):
        file = spec(target=target, quantizer={"io": "int8"})  # to convert from float, it would need CMSIS-NN
        return subprocess.run([*QPIPE, "build", file], env=environment, capture_output=True, text=True)

    assert build("ethos-u55-128").returncode == 0
    assert "unknown target" in build(deleted).stderr

"""Finds out what this installation can do."""

import os
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version
from typing import Literal

from qpipe import targets
from qpipe.cache import store
from qpipe.facts import Facts
from qpipe.host import qemu, shim

_NEEDED = ("qpipe", "torch", "executorch", "torchao", "ethos-u-vela", "tosa-tools", "ziglang", "unicorn")
_EXTRAS = {
    "ai-ml-sdk-model-converter": "vgf",
    "timm": "timm",
    "torchvision": "torchvision",
    "s3fs": "s3",
    "optuna": "optuna",
    "distributed": "dask",
}


class Diagnosis(Facts):
    name: str
    status: Literal["ok", "absent", "failed"]
    """`absent` is for what only some builds need."""
    detail: str


def examine() -> Iterator[Diagnosis]:
    for package in (*_NEEDED, *_EXTRAS):
        try:
            yield Diagnosis(name=package, status="ok", detail=version(package))
        except PackageNotFoundError:
            extra = _EXTRAS.get(package)
            yield Diagnosis(
                name=package,
                status="absent" if extra else "failed",
                detail=f"comes with the `{extra}` extra" if extra else "install qpipe again",
            )
    compiler = shim.compiler()
    yield Diagnosis(
        name="C++ compiler",
        status="ok" if compiler else "failed",
        detail=" ".join(compiler or ["install g++ or clang++, or set CXX"]),
    )
    found = qemu.version()
    lacking = f"standalone programs with MVE need it: {qemu.HOW_TO_GET}"
    yield Diagnosis(name="QEMU", status="ok" if found else "absent", detail=found or lacking)
    for driver in targets.host_drivers():
        yield Diagnosis(name=driver.name, status="ok" if driver.is_available() else "absent", detail=driver.describe())
    folder = store.default_folder()
    writable = os.access(next(parent for parent in (folder, *folder.parents) if parent.exists()), os.W_OK)
    yield Diagnosis(
        name="cache",
        status="ok" if writable else "absent",
        detail=str(folder) if writable else f"{folder} is read-only",
    )

"""Find out what this installation can do."""

import os
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version
from typing import Literal

from qpipe.cache import store
from qpipe.errors import QpipeError
from qpipe.facts import Facts
from qpipe.pipeline import project, shim, vulkan
from qpipe.pipeline.builder import Build
from qpipe.pipeline.session import Session

_NEEDED = ("qpipe", "torch", "executorch", "torchao", "ethos-u-vela", "tosa-tools")
_EXTRAS = {
    "ai-ml-sdk-model-converter": "vgf",
    "timm": "timm",
    "torchvision": "torchvision",
    "optuna": "optuna",
    "distributed": "dask",
}
_SPEC = """
qpipe: 1
model: {source: "torch.nn:Linear", args: {in_features: 8, out_features: 4}, inputs: [{shape: [1, 8]}]}
data: {calibration: random}
target: ethos-u55-128
"""


class Result(Facts):
    name: str
    status: Literal["ok", "absent", "failed"]
    """`absent` is for what only some builds need."""
    detail: str


def examine() -> Iterator[Result]:
    for package in (*_NEEDED, *_EXTRAS):
        try:
            yield Result(name=package, status="ok", detail=version(package))
        except PackageNotFoundError:
            extra = _EXTRAS.get(package)
            yield Result(
                name=package,
                status="absent" if extra else "failed",
                detail=f"comes with the `{extra}` extra" if extra else "install qpipe again",
            )
    compiler = shim.compiler()
    yield Result(
        name="C++ compiler",
        status="ok" if compiler else "failed",
        detail=" ".join(compiler or ["install g++ or clang++, or set CXX"]),
    )
    native = vulkan.available()
    yield Result(
        name="Vulkan",
        status="ok" if native else "absent",
        detail="VGF runs natively" if native else "VGF runs through its TOSA graph",
    )
    folder = store.default_folder()
    writable = os.access(next(parent for parent in (folder, *folder.parents) if parent.exists()), os.W_OK)
    yield Result(
        name="cache", status="ok" if writable else "absent", detail=str(folder) + " is read-only" * (not writable)
    )
    yield _trial_build()


def _trial_build() -> Result:
    name = "a verified build"
    try:
        with Session(cache=False) as session:
            (spec := session.new_folder() / "doctor.yaml").write_text(_SPEC)
            verdict = Build(project.load(spec), session).run()
    except QpipeError as error:
        return Result(name=name, status="failed", detail=error.message)
    detail = "a linear layer for ethos-u55-128" if verdict.passed else verdict.findings[0].message
    return Result(name=name, status="ok" if verdict.passed else "failed", detail=detail)

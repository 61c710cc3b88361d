"""Generates the C, headers and CMake through which a program gets into firmware."""

import functools
import zlib
from pathlib import Path
from typing import Any

from qpipe import c_api, targets
from qpipe.c_api.names import Naming
from qpipe.checks import Evidence
from qpipe.facts import requirements
from qpipe.facts.lifetimes import ALIGNMENT
from qpipe.facts.model import LowerFacts
from qpipe.facts.numerics import FeedFacts, SelfTestFacts
from qpipe.facts.program import ProgramFacts
from qpipe.outputs.firmware import arrays
from qpipe.outputs.folder import Content, Stored
from qpipe.pipeline.session import Session

_CACHE_LINE = 32


def render(evidence: Evidence, pte: Stored, calls: Path | None, session: Session) -> dict[str, Content]:
    """Renders the files that the spec's `outputs` ask for, by name. `calls` is the self-test's file."""
    spec, program, lowered = evidence.spec, evidence[ProgramFacts], evidence[LowerFacts]
    naming = Naming.of(spec)
    stem, header = naming.stem, naming.header
    npu = spec.target.family.npu_setting(spec.target) if program.delegates else None
    release, lacking = requirements.executorch(program)
    values = c_api.describe(naming, program, lowered, evidence.get(FeedFacts)) | _linking(program)
    values |= {
        "target": spec.target,
        "npu": npu,
        "temp_alignment": _CACHE_LINE if npu else ALIGNMENT,
        "bytes": arrays.PLACE,
        "requires": requirements.of(program),
        "release": release,
        "lacking": lacking,
        "too_new": requirements.too_new(program),
        "firmware": spec.firmware,
        "has_api": bool(calls),
    }
    files = {}
    if calls or "c-array" in spec.outputs:
        files = {header: "model.h", f"{stem}.c": "model.c", f"{stem}.cmake": "model.cmake"}
    if calls:
        files |= {f"{stem}_api.h": "api.h", f"{stem}_api.cpp": "api.cpp"}
        test, crc = evidence[SelfTestFacts], functools.reduce(lambda so_far, x: zlib.crc32(x, so_far), pte.chunks(), 0)
        values |= {"self_test": test, "calls": calls.read_bytes() if test.calls else b"", "crc": crc}
    if "model-pte-header" in spec.outputs:
        files["model_pte.h"] = "model_pte.h"
    texts = {name: c_api.TEMPLATES.get_template(f"{template}.jinja").render(values) for name, template in files.items()}
    return {name: arrays.filled(x, pte, session) if arrays.PLACE in x else x.encode() for name, x in texts.items()}


def beside_sources(evidence: Evidence, calls: Path) -> dict[str, Content]:
    """Renders the self-test and the CMake file of a standalone program."""
    program, naming = evidence[ProgramFacts], Naming.of(evidence.spec)
    assert program.firmware
    files = {f"{naming.stem}_self_test.c": "self_test.c", f"{naming.stem}.cmake": "sources.cmake"}
    values = c_api.describe(naming, program, evidence[LowerFacts], None) | {
        "target": evidence.target,
        "self_test": evidence[SelfTestFacts],
        "calls": calls.read_bytes(),
        "sources": [name for name in (*program.firmware.files, *files) if name.endswith(".c")],
    }
    return {name: c_api.TEMPLATES.get_template(f"{x}.jinja").render(values).encode() for name, x in files.items()}


def _linking(program: ProgramFacts) -> dict[str, Any]:
    used = {delegate.backend for delegate in program.delegates}
    return {
        "kernels": {op: library for op in program.operators if (library := targets.kernel_library(op))},
        "kernel_libraries": [x for x in targets.KERNEL_LIBRARIES if any(map(x.has, program.operators))],
        "backends": [x for x in targets.delegate_kinds().values() if x.id in used and x.library],
        "has_primitives": any(call.is_primitive for call in program.instructions()),
    }

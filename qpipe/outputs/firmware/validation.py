"""Renders the firmware that answers `verify.port`."""

from pathlib import Path

from qpipe import c_api
from qpipe.c_api.names import Naming
from qpipe.checks import Evidence
from qpipe.facts.model import LowerFacts
from qpipe.facts.program import ProgramFacts
from qpipe.outputs.firmware import beside_sources
from qpipe.outputs.folder import Content

_FOLDER = "validation"
_TEMPLATES = {"main.c": "validation_main.c", "qpipe_validation.c": "validation.c", "qpipe_validation.h": "validation.h"}


def render(evidence: Evidence, calls: Path) -> dict[str, Content]:
    """Includes the self-test, which the firmware calls and a rejected build would not have. `calls` is its file."""
    program = evidence[ProgramFacts]
    assert program.firmware
    values = c_api.describe(Naming.of(evidence.spec), program, evidence[LowerFacts], None)
    values |= {"target": evidence.target, "weights_file": program.firmware.weights_file}
    return beside_sources(evidence, calls) | {
        f"{_FOLDER}/{name}": c_api.TEMPLATES.get_template(f"{template}.jinja").render(values).encode()
        for name, template in _TEMPLATES.items()
    }

"""Lowers BLOCKDEP in a stream where it is too high, and notes where that was."""

from dataclasses import dataclass, replace

from qpipe.worker.backends.ethos_u.interpreter.editing import with_safe_blockdep
from qpipe.worker.backends.ethos_u.interpreter.hazards import EarlyStart
from qpipe.worker.backends.ethos_u.vela.compiler import Stream


@dataclass(frozen=True)
class Edit:
    """Holds a change to the commands that Vela gave."""

    stream: Stream
    notes: dict[int, str]
    """Each note goes by the offset of its operation in Vela's listing."""


def lowered_blockdep(stream: Stream) -> Edit | None:
    """Gives None if no operation starts too early."""
    if not (early := [hazard for hazard in stream.interpreter.hazards if isinstance(hazard, EarlyStart)]):
        return None
    blob = with_safe_blockdep(stream.blob, early)
    lowest_last = sorted(early, key=lambda hazard: -hazard.safe)
    notes = {x.chain[0].command.offset: f"BLOCKDEP {x.safe} in place of {x.blockdep}" for x in lowest_last}
    return Edit(replace(stream, blob=blob, other_blob=blob), notes)

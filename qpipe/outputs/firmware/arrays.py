"""Writes source files that hold the program's bytes. They are six times its size, so they are streamed and cached."""

from pathlib import Path

from qpipe.c_api import literals
from qpipe.cache import code, keys
from qpipe.outputs.folder import Stored
from qpipe.pipeline.session import Session

PLACE = "\0"
"""This marks where a template has the bytes. No name may contain this character."""
_TEXT, _DIGEST = "array.txt", "array.sha256"


def filled(text: str, program: Stored, session: Session) -> Stored:
    head, tail = text.split(PLACE)

    def produce(folder: Path) -> None:
        with (folder / _TEXT).open("w", encoding="utf-8") as file:
            file.write(head)
            for index, chunk in enumerate(program.chunks()):
                file.write(("\n" if index else "") + literals.byte_rows(chunk))
            file.write(tail)
        (folder / _DIGEST).write_text(keys.file_digest(folder / _TEXT))

    makers = [code.source_of(file) for file in (__file__, literals.__file__)]
    folder = session.made_here(keys.digest([head, tail, program.sha256, makers]), produce).folder
    return Stored(folder / _TEXT, (folder / _DIGEST).read_text())

from collections.abc import Iterator

from qpipe.checks._base import Check, Evidence, Finding, Skip
from qpipe.facts.board import BoardFacts, Cause

_FLASH = "flash this build's C files with those in its folder validation/ (a failed build has both under rejected/)"
_HINTS: dict[Cause, str] = {
    "port": f"check the cable, verify.port and your right to use it, and close any terminal on it; then {_FLASH}",
    "no-firmware": f"{_FLASH}, and check verify.baud",
    "build": f"{_FLASH}, and build again",
    "link": "lower verify.baud, and see that nothing else prints to the port or translates line ends",
    "silence": "check the cable, the board's stack and its watchdog, or raise verify.timeout if it only needs longer",
    "status": f"compile every file again, and {_FLASH}",
    "outputs": "check the compiler's flags, the size of the stack, the memory map and the caches",
}


class BoardMismatch(Check):
    """The board on `verify.port` runs this very build, and gets the results that the host gets.

    The board runs the firmware of the output `validation`. It has to report this build's SHA-256 and pass the
    self-test, which checks every byte of the weights. It then gets `verify.samples` samples. A program without float
    arithmetic has to give the host's integers bit for bit. Other results are judged by `lowering-mismatch` and
    `accuracy`. Every message has a CRC and a time limit, so a link that loses bytes or goes silent is an error too.

    The board is asked in every build, once all other checks have passed. If this check fails, `rejected/` has the whole
    program with its validation firmware, so you can flash that and build again.
    """

    name = "board-mismatch"

    def run(self, evidence: Evidence) -> Iterator[Finding]:
        if not evidence.spec.verify.port:
            raise Skip("it needs a board, on verify.port")
        if not evidence.spec.verify.enabled:
            raise Skip("verification is off")
        if not (board := evidence.get(BoardFacts)):
            raise Skip("only a build that passes every other check asks the board, and a sweep never does")
        if fault := board.fault:
            yield Finding(message=fault.problem, hint=_HINTS[fault.cause], method=fault.method)

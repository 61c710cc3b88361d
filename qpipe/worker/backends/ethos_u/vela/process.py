"""Vela's command line, in a process that stays for more than one graph: starting it costs more than most graphs do."""

import json
import os
import signal
import subprocess
import sys
import traceback
from pathlib import Path

LOG = "log.txt"
BAD_FLAGS, SEE_LOG, CRASHED = "bad flags", "see the log", "it crashed"


class VelaProcess:
    """Its heap is filled with one byte wherever Vela has not written, on systems with glibc.

    A fork would not do. It shares its parent's addresses and leftovers, so two forks leak the same bytes.
    """

    def __init__(self, filling: int) -> None:
        self.environment = {"MALLOC_PERTURB_": str(filling), "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
        self._child: subprocess.Popen[str] | None = None
        self._is_busy = False
        self._failure: str | None = None

    def start(self, folder: Path, arguments: list[str]) -> None:
        if self._child is None or self._child.poll() is not None:
            self._child = subprocess.Popen(
                [sys.executable, "-P", __file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                env=os.environ | self.environment,
            )
        print(json.dumps([str(folder), arguments]), file=self._child.stdin, flush=True)
        self._is_busy = True

    def finish(self) -> str | None:
        """Wait for the last graph, and say why it failed, if it did."""
        if self._is_busy:
            self._is_busy, self._failure = False, self._answer()
        return self._failure

    def _answer(self) -> str | None:
        assert self._child and self._child.stdout
        if answer := self._child.stdout.readline():
            failure: str | None = json.loads(answer)
            return failure
        from qpipe.errors import KILLS, Killed  # not at the top, since Vela's process runs this file by itself

        status = self._child.wait()
        if -status in KILLS:
            raise Killed("Vela")
        return f"{CRASHED} ({signal.Signals(-status).name})" if status < 0 else SEE_LOG


def _serve() -> None:
    from ethosu.vela import vela

    answers = os.fdopen(os.dup(1), "w")
    for request in sys.stdin:
        folder, arguments = json.loads(request)
        os.chdir(folder)
        with Path(LOG).open("w") as log:
            for stream in (1, 2):  # by descriptor, since Vela writes from C++
                os.dup2(log.fileno(), stream)
        try:
            failure = SEE_LOG if vela.main(arguments) else None
        except SystemExit:
            failure = BAD_FLAGS
        except Exception as error:
            traceback.print_exc()
            failure = " ".join(str(error).split()) or SEE_LOG
        sys.stdout.flush()
        sys.stderr.flush()
        print(json.dumps(failure), file=answers, flush=True)


if __name__ == "__main__":
    _serve()

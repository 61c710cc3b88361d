"""Starts Vela's programs ahead of time. The server does so before it has loaded the toolchain, so this imports none."""

from qpipe.worker.backends.ethos_u.vela.process import HEAPS


def start() -> None:
    for heap in HEAPS:
        heap.start()

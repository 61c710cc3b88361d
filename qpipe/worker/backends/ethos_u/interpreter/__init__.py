"""Interprets Ethos-U command streams for their results. It needs numpy and Vela's weight codec, and no torch.

A blob is read (`blob`), its commands are decoded (`commands`), and each operation is planned once from the registers
that it would see (`planner`, `operations`). The `Interpreter` then runs those operations on batches of inputs,
and `hazards` finds where the NPU would overlap them wrongly.
"""

from qpipe.worker.backends.ethos_u.interpreter.errors import StreamError
from qpipe.worker.backends.ethos_u.interpreter.interpreter import Interpreter

__all__ = ["Interpreter", "StreamError"]

"""Defines how the steps run a built program on the host, whichever runtime it is for."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from qpipe.facts.program import Instruction, Method
from qpipe.facts.signature import ProgramSignature
from qpipe.worker.ir.caller import Caller

Watcher = Callable[[Instruction, list[Any]], None]
"""A watcher is given an instruction that has just run, and its arguments. The results come last."""


class Executable(ABC):
    @property
    @abstractmethod
    def engines(self) -> list[str]:
        """Names what computes the outputs, for the report."""

    @property
    @abstractmethod
    def has_state(self) -> bool: ...

    @property
    def error(self) -> Exception | None:
        """Gives the exception of qpipe's own that made the last call fail, if there was one."""
        return None

    def unproven(self) -> str | None:
        """Says why what would run is not what ships, if it is not."""
        return None

    @abstractmethod
    def prepare(self) -> None:
        """Finds all that the host needs, once for any number of forks."""

    @abstractmethod
    def load(self) -> None: ...

    @abstractmethod
    def load_watched(self, methods: Sequence[Method], watcher: Watcher) -> None:
        """Loads the program so that the watcher sees each instruction whose results the host can read."""

    @abstractmethod
    def restart(self) -> None:
        """Gives state its initial value."""

    @abstractmethod
    def call(self, method: str, inputs: Sequence[Tensor]) -> list[Tensor]: ...

    def caller(self, signature: ProgramSignature) -> Caller:
        return Caller(signature, self.call, self.restart)

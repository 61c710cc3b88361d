"""Calls each method in turn as firmware does, on the user's module or on a program."""

from collections.abc import Callable, Sequence

from torch import Tensor

from qpipe.facts import places
from qpipe.facts.signature import ProgramSignature
from qpipe.worker.ir.handovers import RESTART


class Caller:
    """Runs one iteration at a time. `call` takes a method's name and its inputs, and `restart` resets all state."""

    def __init__(
        self,
        signature: ProgramSignature,
        call: Callable[[str, list[Tensor]], Sequence[Tensor]],
        restart: Callable[[], None],
    ) -> None:
        self._call, self._restart, self._commands, self._feeds = call, restart, signature.commands, signature.feeds
        self._in_an_iteration = [name for name in signature.methods if name not in self._commands]
        self._inputs = {name: places(signature.inputs, name) for name in signature.methods}
        self._outputs = {name: places(signature.outputs, name) for name in signature.methods}
        self.fed: dict[int, Tensor] = {}
        """This holds the latest value of each output that feeds an input, by the input's position."""

    def __call__(self, inputs: Sequence[Tensor], event: int = 0) -> list[Tensor]:
        if event == RESTART:
            self._restart()
            self.fed.clear()
        elif event:
            self._call(self._commands[event - 1], [])
        return [result for method in self._in_an_iteration for result in self.one(method, inputs)]

    def one(self, method: str, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Calls one method, on its part of an iteration's inputs."""
        results = self._call(method, [self.fed.get(at, inputs[at]).clone() for at in self._inputs[method]])
        for at, result in zip(self._outputs[method], results, strict=False):
            if at in self._feeds:
                self.fed[self._feeds[at]] = result.clone()
        return [result.clone() for result in results]

"""Make the calls of a round as firmware does, on the user's module or on a program."""

from collections.abc import Callable, Sequence

from torch import Tensor

from qpipe.facts import places
from qpipe.facts.signature import Signature
from qpipe.worker.ir.handovers import RESTART


class Caller:
    """`call` takes a method's name and its inputs. `restart` gives all state its initial value."""

    def __init__(
        self, signature: Signature, call: Callable[[str, list[Tensor]], Sequence[Tensor]], restart: Callable[[], None]
    ) -> None:
        self._call, self._restart, self._commands, self._feeds = call, restart, signature.commands, signature.feeds
        methods = (name for name in signature.methods if name not in self._commands)
        self._inputs = {name: places(signature.inputs, name) for name in methods}
        self._fed: dict[int, Tensor] = {}

    def __call__(self, inputs: Sequence[Tensor], cue: int = 0) -> list[Tensor]:
        if cue == RESTART:
            self._restart()
            self._fed.clear()
        elif cue:
            self._call(self._commands[cue - 1], [])
        outputs: list[Tensor] = []
        for method, positions in self._inputs.items():
            for result in self._call(method, [self._fed.get(at, inputs[at]).clone() for at in positions]):
                if len(outputs) in self._feeds:
                    self._fed[self._feeds[len(outputs)]] = result.clone()
                outputs.append(result.clone())
        return outputs

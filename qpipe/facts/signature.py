"""Describes the methods of a model or a program, with their inputs and outputs."""

from typing import Self

from qpipe.errors import UsageError, suggest
from qpipe.facts import FORWARD, Facts, Port, own


class ProgramSignature(Facts):
    """Lists the ports of all methods, in the order of the methods."""

    methods: list[str] = [FORWARD]
    inputs: list[Port]
    outputs: list[Port]

    @property
    def commands(self) -> list[str]:
        """Lists the methods, such as `reset`, that have no inputs or outputs and only change state."""
        return [name for name in self.methods if not own([*self.inputs, *self.outputs], name)]

    @property
    def feeds(self) -> dict[int, int]:
        """Maps the index of each output that feeds an input to the index of that input."""
        inputs = {port.label: index for index, port in enumerate(self.inputs)}
        return {index: inputs[port.feeds] for index, port in enumerate(self.outputs) if port.feeds in inputs}

    @property
    def varies(self) -> bool:
        return any(port.varies for port in self.inputs)

    def only(self, method: str) -> Self:
        ports = {"inputs": own(self.inputs, method), "outputs": own(self.outputs, method)}
        return self.model_copy(update={"methods": [method], **ports})


def choose_method(name: str | None, known: list[str]) -> str:
    """Validates the name of the method that a user asks for. None means the main one."""
    if name is not None and name not in known:
        raise UsageError(f'the program has no method "{name}"', hint=suggest(name, known))
    return name or (FORWARD if FORWARD in known else known[0])

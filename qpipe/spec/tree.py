"""Represents a YAML document in which every value remembers where it was written."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from qpipe.errors import Key, Location


class Text(str):
    """Keeps a string with the folder of its file, in case it turns out to be a path."""

    folder: Path


@dataclass(frozen=True)
class Node:
    """Holds a scalar, a list of nodes or a map of nodes."""

    value: Any
    location: Location
    folder: Path
    key_location: Location | None = None

    def plain(self) -> Any:
        match self.value:
            case dict():
                return {key: child.plain() for key, child in self.value.items()}
            case list():
                return [child.plain() for child in self.value]
            case str():
                text = Text(self.value)
                text.folder = self.folder
                return text
        return self.value

    def holding(self, value: Any) -> Self:
        """Makes a node for another value, as if it were written here. Nodes inside it keep their own positions."""

        def wrap(item: Any) -> Node:
            return item if isinstance(item, Node) else self.holding(item)

        if isinstance(value, dict):
            value = {key: wrap(item) for key, item in value.items()}
        elif isinstance(value, list):
            value = [wrap(item) for item in value]
        return replace(self, value=value)

    def child(self, part: str | int) -> "Node | None":
        children = dict(enumerate(self.value)) if isinstance(self.value, list) else self.value
        return children.get(part) if isinstance(children, dict) else None

    def nearest(self, key: Key) -> "Node":
        """Finds the node at `key`, or else the deepest one on the way to it."""
        child = self.child(key[0]) if key else None
        return child.nearest(key[1:]) if child else self

    def items(self) -> Iterator[tuple[str, "Node"]]:
        yield from self.value.items() if isinstance(self.value, dict) else ()

    def merge(self, newer: "Node") -> "Node":
        """Merges two maps key by key. Any other value is replaced by the newer one."""
        if not (isinstance(self.value, dict) and isinstance(newer.value, dict)):
            return newer
        merged = {key: self.value[key].merge(child) if key in self.value else child for key, child in newer.items()}
        return replace(self, value=self.value | merged)

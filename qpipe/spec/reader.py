"""Reads YAML as people save it, within limits, into a tree with positions.

Only PyYAML's parser is used. Its constructors can run code, read `1e-3` as text and `off` as false, and accept
duplicate keys; scalars here follow the YAML 1.2 core schema instead. Its composer has no limits, and refuses an anchor
that is defined again.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from qpipe.errors import Location, UsageError
from qpipe.spec.tree import Node
from qpipe.text import decode, display

MAX_BYTES = 1 << 20
MAX_DEPTH = 64
MAX_NODES = 100_000

_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_INTEGER = re.compile(r"[-+]?[0-9]{1,30}(_[0-9]{3}){0,10}")
_HEXADECIMAL = re.compile(r"0x[0-9a-fA-F]{1,30}")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_STRING_TAG = "tag:yaml.org,2002:str"


def read(path: Path) -> Node:
    name = display(path)
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {name}: {getattr(error, 'strerror', error)}") from None
    if len(raw) > MAX_BYTES:
        raise UsageError("the file is larger than 1 MiB, which no spec needs", location=Location(name, 1, 1))
    # Text that was copied from a web page has no-break spaces, which YAML does not count as spaces.
    text = re.sub(r"(?m)^[ \xa0-]+|:\xa0+", lambda spaces: spaces[0].replace("\xa0", " "), decode(raw, name))
    return parse(text, name, path.parent)


def parse(text: str, name: str, folder: Path) -> Node:
    return _Composer(text, name, folder).document()


def _scalar(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    if _HEXADECIMAL.fullmatch(text):
        return int(text, 16)
    return float(text) if _FLOAT.fullmatch(text) else text


def _height(node: Node) -> int:
    children = node.value.values() if isinstance(node.value, dict) else node.value
    return 1 + max(map(_height, children), default=0) if isinstance(node.value, dict | list) else 0


class _Composer:
    def __init__(self, text: str, name: str, folder: Path) -> None:
        self.text, self.name, self.folder = text, name, folder
        self.lines = text.split("\n")
        self.anchors: dict[str, tuple[Node, int]] = {}
        self.count = 0
        self.events: Iterator[Any] = yaml.parse(text, yaml.SafeLoader)

    def at(self, line: int, column: int) -> Location:
        return Location(self.name, line + 1, column + 1, self.lines[line] if line < len(self.lines) else "")

    def document(self) -> Node:
        root = None
        try:
            for event in self.events:
                if isinstance(event, yaml.NodeEvent):
                    node = self.node(event, 1)
                    if root and node.value is not None:
                        raise UsageError("a file may hold only one YAML document", location=node.location)
                    root = root or node
        except yaml.MarkedYAMLError as error:
            mark: Any = error.problem_mark
            where = self.at(mark.line, mark.column)
            if "\t" in (where.snippet or ""):
                raise UsageError("YAML does not allow a tab here", hint="use spaces", location=where) from None
            opened = error.context_mark
            hint = f"found {error.context}, from line {opened.line + 1}" if opened else "check indentation and colons"
            raise UsageError(f"not valid YAML: {error.problem}", hint=hint, location=where) from None
        except yaml.reader.ReaderError as error:
            before = self.text[: error.position].split("\n")
            where = self.at(len(before) - 1, len(before[-1]))
            raise UsageError(f"the character U+{error.character:04X} is not allowed in YAML", location=where) from None
        except (ValueError, OverflowError) as error:  # PyYAML's scanner, on an escape such as "\UFFFFFFFF"
            raise UsageError(f"not valid YAML: {error}", location=self.at(0, 0)) from None
        return root or Node(None, self.at(0, 0), self.folder)

    def node(self, event: Any, depth: int) -> Node:
        where = self.at(event.start_mark.line, event.start_mark.column)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise UsageError(
                    f'no anchor "{event.anchor}" is defined above',
                    hint="put text that starts with * in quotes",
                    location=where,
                )
            node, size = self.anchors[event.anchor]
            self.spend(size, depth + _height(node), where)
            return node
        before = self.count
        self.spend(1, depth, where)
        if event.tag not in (None, _STRING_TAG):
            raise UsageError(f"YAML tags such as {event.tag} are not supported", location=where)
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            if re.search("[\0\ud800-\udfff]", event.value):
                hint = "a backslash is plain text within single quotes"
                raise UsageError("this text has an escape that is no character", hint=hint, location=where)
            value = event.value if event.style or event.tag else _scalar(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = list(self.children(depth))
        else:
            value = self.mapping(self.children(depth))
        node = Node(value, where, self.folder)
        if event.anchor:
            self.anchors[event.anchor] = node, self.count - before
        return node

    def spend(self, nodes: int, depth: int, where: Location) -> None:
        self.count += nodes
        if depth > MAX_DEPTH:
            raise UsageError(f"the file is nested more than {MAX_DEPTH} levels deep", location=where)
        if self.count > MAX_NODES:
            raise UsageError(f"the file holds more than {MAX_NODES:,} values, counting aliases", location=where)

    def children(self, depth: int) -> Iterator[Node]:
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            yield self.node(event, depth + 1)

    def mapping(self, children: Iterator[Node]) -> dict[str, Node]:
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for key, value in zip(children, children, strict=True):
            if isinstance(key.value, dict | list):
                raise UsageError("a key must be plain text", location=key.location)
            name = str(key.value)
            if name == "<<":
                for source in value.value if isinstance(value.value, list) else [value]:
                    if not isinstance(source.value, dict):
                        raise UsageError('"<<" merges maps only', location=source.location)
                    merged = source.value | merged
            elif name in own:
                first = own[name].key_location or own[name].location
                hint = f"it is also on line {first.line}; keep one"
                raise UsageError(f'duplicate key "{name}"', hint=hint, location=key.location)
            else:
                own[name] = replace(value, key_location=key.location)
        return merged | own

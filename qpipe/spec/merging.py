"""Combines a spec file, the files that it extends and `--set` into one tree."""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from qpipe.errors import Location, UsageError, suggest
from qpipe.spec import reader
from qpipe.spec.tree import Node

MAX_EXTENDS = 64


def shipped(name: str) -> Path:
    """Finds a data folder, which is inside the package when installed and beside it in a checkout."""
    package = Path(__file__).parent.parent
    return package / name if (package / name).is_dir() else package.parent / name


def presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(shipped("configs").glob("*.yaml"))}


def _is_off(value: object) -> bool:
    return value is False or (isinstance(value, str) and value.lower() in ("none", "off"))


def _fixes(node: Node) -> Any:
    if isinstance(node.value, list):
        return {"auto": False, "enable": node, "disable": []}
    if _is_off(node.value) or str(node.value).lower() == "auto":
        return {"auto": not _is_off(node.value), "enable": [], "disable": []}
    raise UsageError(
        f'fixes cannot be "{node.value}"',
        hint="write auto, none, a [list] of fixes, or {enable: [], disable: []}",
        location=node.location,
    )


_SHORTHANDS: dict[tuple[str, ...], Callable[[Node], Any]] = {
    ("model",): lambda node: {"source": node},
    ("data", "*"): lambda node: {"path": node},
    ("target",): lambda node: {"name": node},
    ("quantizer",): lambda node: "none" if _is_off(node.value) else {"scheme": node},
    ("fixes",): _fixes,
    ("checks", "*"): lambda node: {"severity": "off" if _is_off(node.value) else node},
    ("verify",): lambda node: {"enabled": False if _is_off(node.value) else node},
}


def expand(node: Node, key: tuple[str, ...] = ()) -> Node:
    """Rewrites each shorthand, such as `target: NAME`, as a map, so that it merges with other maps."""
    if isinstance(node.value, dict):
        return node.holding({name: expand(child, (*key, name)) for name, child in node.items()})
    if key[:1] == ("methods",) and key[2:3] == ("data",):
        key = key[2:]
    spell_out = _SHORTHANDS.get(key) or _SHORTHANDS.get((*key[:-1], "*"))
    return node.holding(spell_out(node)) if spell_out and node.value is not None else node


def read_map(path: Path) -> Node:
    root = reader.read(path)
    if not isinstance(root.value, dict):
        raise UsageError(
            "the file is empty" if root.value is None else "expected a map of keys and values",
            hint='a spec starts with "qpipe: 1"; `qpipe init` writes one',
            location=root.location,
        )
    return root


def load(path: Path, visited: list[Path] | None = None, chain: tuple[Path, ...] = ()) -> Node:
    """Reads a file, and merges it over everything that it extends. `visited` collects the files, even if one fails."""
    visited = [] if visited is None else visited
    visited.append(path)
    chain = (*chain, path.resolve())
    root = expand(read_map(path))
    extends = root.value.pop("extends", None) or root.holding(None)
    parents = extends.value if isinstance(extends.value, list) else [extends]
    merged = root.holding({})
    for parent in parents if extends.value is not None else ():
        file = _find(parent)
        if file.resolve() in chain:
            cycle = " -> ".join(link.name for link in (*chain, file))
            raise UsageError(f"extends goes round in a cycle: {cycle}", location=parent.location)
        if len(visited) > MAX_EXTENDS:
            raise UsageError(f"extends brings in more than {MAX_EXTENDS} files", location=parent.location)
        merged = merged.merge(load(file, visited, chain))
    return merged.merge(root)


def _find(parent: Node) -> Path:
    if isinstance(parent.value, dict | list):
        raise UsageError("extends takes file names and preset:NAME", location=parent.location)
    text = str(parent.value)
    if text.lower().startswith("preset:"):
        name = text.partition(":")[2].strip().lower()
        if name not in presets():
            raise UsageError(f'unknown preset "{name}"', hint=suggest(name, presets()), location=parent.location)
        return presets()[name]
    file = parent.folder / text.replace("\\", "/")
    if os.path.isfile(file):  # noqa: PTH113 (Path.is_file raises on an overlong name)
        return file
    hint = f"for the preset, write preset:{text}" if text in presets() else None
    raise UsageError(f'cannot extend "{text}": no such file', hint=hint, location=parent.location)


def assign(root: Node, dotted: str, value: Node) -> Node:
    """Merges one value into the tree. A number in the dotted path picks an item of a list."""

    def put(node: Node | None, done: tuple[str, ...], rest: list[str]) -> Node:
        if not rest:
            expanded = expand(value, done)
            return node.merge(expanded) if node else expanded
        part = rest[0]
        if node and isinstance(node.value, list):
            if not (part.isdecimal() and int(part) < len(node.value)):
                message = f'{".".join(done)} is a list of {len(node.value)}, which has no item "{part}"'
                raise UsageError(message, location=value.location)
            items = list(node.value)
            items[int(part)] = put(items[int(part)], (*done, part), rest[1:])
            return node.holding(items)
        parent = node if node and isinstance(node.value, dict) else value.holding({})
        return parent.holding(parent.value | {part: put(parent.child(part), (*done, part), rest[1:])})

    parts = dotted.split(".")
    if not all(parts) or len(parts) > reader.MAX_DEPTH or parts[0] == "extends":
        raise UsageError(f'"{dotted}" is not a key that can be set', location=value.key_location or value.location)
    return put(root, (), parts)


def apply_settings(root: Node, settings: Iterable[str]) -> Node:
    """Applies `KEY=VALUE` arguments. A value is YAML, and a path in it starts from the working folder."""
    for setting in settings:
        dotted, equals, text = setting.partition("=")
        if not equals:
            raise UsageError(f'--set needs KEY=VALUE, not "{setting}"', hint="for example, --set target=cortex-m4")
        value = reader.parse(text, "--set", Path.cwd())
        located = replace(
            value,
            location=Location("--set", 1, len(dotted) + 2, setting),
            key_location=Location("--set", 1, 1, setting),
        )
        root = assign(root, dotted.strip(), located)
    return root

"""Loads the user's code, and runs it in its own folder."""

import importlib
import importlib.util
import random
import sys
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from qpipe.errors import Key, UsageError, suggest
from qpipe.spec.fields import Reference
from qpipe.worker.process import local


@contextmanager
def running(reference: Reference) -> Iterator[None]:
    """Wraps any call of the user's code, so that the paths which it opens start from its own folder."""
    local.running.append(reference.folder)
    try:
        with chdir(reference.folder):
            yield
    finally:
        local.running.pop()


def _import_file(file: Path) -> ModuleType:
    """Imports a file by its place in its package, so that relative, sibling and package imports all work."""
    root = file.parent
    while (root / "__init__.py").exists() and root.parent != root:
        root = root.parent
    relative_imports = any(line.lstrip().startswith(b"from .") for line in file.read_bytes().splitlines())
    if root == file.parent and relative_imports:
        root = root.parent  # a package without __init__.py
    sys.path[:0] = [str(root)] if root == file.parent else [str(root), str(file.parent)]
    # In a training repository, `models/net.py` often imports `models.layers` or `utils` from the top.
    sys.path += [str(parent) for parent in root.parents[:2]]
    name = ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    if root != file.parent:
        return importlib.import_module(name)
    if name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(file):
            return sys.modules[name]
        name = f"_local_{name}"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def load(reference: Reference, key: Key) -> Any:
    """Returns what a reference names, or its module if it names nothing. `key` is where the spec has it."""
    with running(reference):
        sys.argv = [str(reference)]  # training scripts often parse their arguments on import
        if reference.file:
            found = _import_file(reference.file)
        else:
            assert reference.module
            sys.path.insert(0, str(reference.folder))
            try:
                found = importlib.import_module(reference.module)
            except ModuleNotFoundError as error:
                if not f"{reference.module}.".startswith(f"{error.name}."):
                    raise
                hint = "install it, or name a file as file.py:name"
                raise UsageError(f'there is no module "{reference.module}"', hint=hint, key=key) from None
    for part in filter(None, (reference.name or "").split(".")):
        if not hasattr(found, part):
            public = [name for name, value in vars(found).items() if callable(value) and not name.startswith("_")]
            raise UsageError(f'{reference} does not exist: there is no "{part}"', hint=suggest(part, public), key=key)
        found = getattr(found, part)
    return found


def seed(value: int) -> None:
    random.seed(value)
    np.random.seed(value)
    torch.manual_seed(value)

"""What a fix declares. The driver reads that from its source, because importing a fix would import torch.

Where the source leaves any doubt, the class is imported after all, so that a declaration is never misread.
"""

import ast
import functools
import importlib.util
import inspect
import pkgutil
import re
from dataclasses import dataclass, field, fields
from itertools import pairwise
from pathlib import Path
from typing import Any

from qpipe.fixes import Fix


@dataclass(frozen=True)
class Option:
    default: str
    doc: str = ""


@dataclass(frozen=True)
class FixInfo:
    reference: str
    name: str
    doc: str = ""
    kind: str = Fix.kind
    point: str = Fix.point
    targets: tuple[str, ...] = Fix.targets
    satisfies: str | None = Fix.satisfies
    exact: bool = Fix.exact
    float_builds: bool = Fix.float_builds
    essential: bool = Fix.essential
    searched: bool = Fix.searched
    after: tuple[str, ...] = Fix.after
    options: dict[str, Option] = field(default_factory=dict)

    @property
    def only_improves(self) -> bool:
        """Whether it also changes programs that have no fault and no fallback."""
        return self.kind in ("refinement", "optimization")


_DECLARATIONS = {field.name for field in fields(FixInfo)} - {"reference", "doc", "options"}
_FUNCTION = re.compile(rb"^( *)def (\w+)\(.*\n(?:\1[ )].*\n|\n)*+", re.MULTILINE)
"""As qpipe's own are formatted. They declare nothing, and parsing them would take a fifth of a cached build."""


class _Doubt(Exception):
    """Only running the code would tell."""


def read(reference: str) -> FixInfo:
    try:
        return FixInfo(reference, **_from_source(*reference.split(":")))
    except _Doubt:
        return FixInfo(reference, **_from_class(pkgutil.resolve_name(reference)))


def option_names(fix: type) -> list[str]:
    annotations = {key: x for owner in reversed(fix.__mro__) for key, x in inspect.get_annotations(owner).items()}
    return [key for key, x in annotations.items() if hasattr(fix, key) and _is_option(key, str(x))]


def _is_option(key: str, annotation: str) -> bool:
    return key not in _DECLARATIONS and not key.startswith("_") and "ClassVar" not in annotation


def _from_class(fix: type) -> dict[str, Any]:
    if not issubclass(fix, Fix):
        raise TypeError(f"{fix.__name__} is not a Fix")
    declared = {key: getattr(fix, key) for key in _DECLARATIONS if hasattr(fix, key)}
    options = {key: Option(repr(getattr(fix, key))) for key in option_names(fix)}
    return declared | {"doc": inspect.getdoc(fix) or "", "options": options}


def _from_source(module: str, name: str) -> dict[str, Any]:
    if (module, name) == ("qpipe.fixes", "Fix"):
        return {}
    match _definition(module, name):
        case ast.ImportFrom(module=str(home), level=0, names=names):
            return _from_source(home, next(x.name for x in names if (x.asname or x.name) == name))
        case ast.ClassDef(bases=[ast.Name(id=base)], keywords=[]) as definition:
            return _extended(_from_source(module, base), definition)
        case ast.ClassDef(bases=[]) as definition if module.startswith("qpipe."):
            return _extended({}, definition)
    raise _Doubt


def _extended(inherited: dict[str, Any], definition: ast.ClassDef) -> dict[str, Any]:
    if any(
        ast.unparse(x).partition("(")[0] not in ("dataclass", "dataclasses.dataclass")
        for x in definition.decorator_list
    ):
        raise _Doubt
    declared = inherited | {"doc": ast.get_docstring(definition) or inherited.get("doc", "")}
    options = dict(inherited.get("options", {}))
    for line, following in pairwise([*definition.body, ast.Pass()]):
        match line:
            case (
                ast.Assign(targets=[ast.Name(id=key)], value=value)
                | ast.AnnAssign(target=ast.Name(id=key), value=ast.expr() as value)
            ):
                if key in _DECLARATIONS:
                    declared[key] = _literal(value)
                elif key in options or (
                    isinstance(line, ast.AnnAssign) and _is_option(key, ast.unparse(line.annotation))
                ):
                    options[key] = Option(ast.unparse(value), _text(following))
            case ast.FunctionDef(name=key) if key not in _DECLARATIONS:
                pass
            case ast.Expr(value=ast.Constant()) | ast.AnnAssign(value=None) | ast.Pass():
                pass
            case _:
                raise _Doubt
    return declared | {"options": options}


def _text(line: ast.stmt) -> str:
    match line:
        case ast.Expr(value=ast.Constant(value=str(text))):
            return " ".join(text.split())
    return ""


def _literal(value: ast.expr) -> Any:
    try:
        return ast.literal_eval(value)
    except ValueError:
        raise _Doubt from None


def _definition(module: str, name: str) -> ast.stmt:
    """The one statement that gives a name its value, if nothing changes that value afterwards."""
    found: list[ast.stmt] = []
    for line in _statements(module):
        if isinstance(line, ast.ImportFrom) and name in (x.asname or x.name for x in line.names):
            found.append(line)
        elif isinstance(line, ast.ClassDef | ast.FunctionDef):
            if line.name == name:
                found.append(line)
        elif any(getattr(part, "id", getattr(part, "name", None)) == name for part in ast.walk(line)):
            raise _Doubt
    if len(found) != 1:
        raise _Doubt
    return found[0]


@functools.cache
def _statements(module: str) -> list[ast.stmt]:
    """The file is found by its path, since `find_spec` would import the packages around it."""
    top, *inner = module.split(".")
    if not (package := importlib.util.find_spec(top)):
        raise _Doubt
    stems = [Path(folder, *inner) for folder in package.submodule_search_locations or ()]
    files = [file for stem in stems for file in (stem / "__init__.py", stem.with_suffix(".py"))]
    for file in files or [Path(package.origin or "")]:
        if file.suffix == ".py" and file.is_file():
            source = file.read_bytes()
            return ast.parse(_FUNCTION.sub(rb"\1def \2(): ...\n", source) if top == "qpipe" else source).body
    raise _Doubt

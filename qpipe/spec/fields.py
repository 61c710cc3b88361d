"""Field types that the spec, the sweep spec and the checks' options share."""

import ast
import inspect
import itertools
import json
import os
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    InstanceOf,
    PlainSerializer,
    SerializationInfo,
    WithJsonSchema,
    model_serializer,
    model_validator,
)

from qpipe.errors import Invalid, suggest
from qpipe.text import display


class Section(BaseModel):
    """A map in a spec. Unknown keys are errors, and `null` restores a key's default."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        known = cls.__pydantic_fields__
        for key in data:
            if key not in known and cls.model_config["extra"] == "forbid":
                raise UnknownKey(f'unknown key "{key}"', suggest(key, known), (key,))
        return {key: value for key, value in data.items() if value is not None}

    def __deepcopy__(self, memo: dict[int, Any] | None = None) -> Self:
        """It is frozen, and pydantic copies each default for each spec."""
        return self

    @classmethod
    def descriptions(cls) -> dict[str, str]:
        """The docstrings of its keys. Pydantic would read them in every command, which takes a tenth of a second."""
        found = {name: text for owner in reversed(cls.__mro__) for name, text in _attribute_docstrings(owner)}
        described = {name: field.description or found.get(name) for name, field in cls.model_fields.items()}
        return {name: text for name, text in described.items() if text}

    @classmethod
    def __get_pydantic_json_schema__(cls, core: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        schema = handler(core)
        keys = handler.resolve_ref_schema(schema).get("properties", {})
        for name, text in cls.descriptions().items():
            keys.get(cls.model_fields[name].alias or name, {})["description"] = text
        return schema


def _attribute_docstrings(owner: type) -> Iterator[tuple[str, str]]:
    try:
        source = textwrap.dedent(inspect.getsource(owner)) if issubclass(owner, Section) else ""
    except (OSError, TypeError):  # it was not defined in a file
        return
    statements = (x for made in ast.parse(source).body if isinstance(made, ast.ClassDef) for x in made.body)
    for pair in itertools.pairwise(statements):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                yield name, inspect.cleandoc(text)


class UnknownKey(Invalid):
    """The fault is in the key, not in its value."""


def existing_path(value: Any) -> Path:
    if isinstance(value, Path):
        return value
    if not isinstance(value, str) or not value:
        raise Invalid("expected a path")
    folder = getattr(value, "folder", Path.cwd())
    # Not resolve(): a link's own name and folder are what the user means.
    path = Path(os.path.normpath(folder / os.path.expanduser(value.replace("\\", "/"))))  # noqa: PTH111
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on an overlong name)
        siblings = os.listdir(path.parent) if os.path.isdir(path.parent) else []  # noqa: PTH112, PTH208
        hint = suggest(path.name, siblings)
        hint = hint if hint.startswith("did") else "a path is relative to the file that holds it"
        raise Invalid(f"{display(path)} does not exist", hint)
    return path


def _file(path: Path) -> Path:
    if not path.is_file():
        raise Invalid(f"{display(path)} is not a file")
    return path


def _write_path(path: Path | str, info: SerializationInfo) -> str:
    """Relative to the folder in the serialization context, where there is one."""
    return os.path.relpath(path, info.context) if info.context and isinstance(path, Path) else str(path)


ExistingPath = Annotated[Path, BeforeValidator(existing_path), PlainSerializer(_write_path, when_used="json")]
ExistingFile = Annotated[ExistingPath, AfterValidator(_file)]
Labels = Annotated[
    str | InstanceOf[Path], PlainSerializer(_write_path, when_used="json"), WithJsonSchema({"type": "string"})
]
"""A name, or a file."""

Lower = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
"""For a choice that may be written in any letter case."""

Listed = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
"""For a list whose one item may be written bare."""

Arguments = Annotated[dict[str, Any], AfterValidator(lambda value: json.loads(json.dumps(value)))]
"""Keyword arguments for the user's code, as plain values."""

_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}


def _size(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if not (match := re.fullmatch(r"(\d{1,15}(?:\.\d+)?)\s*(?:([kmg])i?)?(?:b|bytes?)?", value.strip().lower())):
        raise Invalid(f'"{value}" is not a size', "write it like 65536, 64k, 64 KiB or 1.5 MiB")
    return round(float(match[1]) * _UNITS[match[2] or ""])


Size = Annotated[int, Field(ge=0), BeforeValidator(_size), WithJsonSchema({"type": ["integer", "string"]})]
"""Bytes. `k`, `KB` and `KiB` all mean 1024, as they do in a linker script."""


class Reference(BaseModel):
    """Something in the user's code: `file.py:name`, `package.module:name`, or a bare file."""

    model_config = ConfigDict(frozen=True)

    file: Path | None = None
    module: str | None = None
    name: str | None = None
    folder: Path = Field(exclude=True)
    """Where the code runs, and where the local modules that it imports are looked for."""

    @model_validator(mode="before")
    @classmethod
    def _parse(cls, text: Any) -> dict[str, Any]:
        if not isinstance(text, str):
            raise Invalid("expected file.py:name or package.module:name")
        if match := re.fullmatch(r"(.+\.(?:py|pt2))(?::([\w.]+))?", text):
            file = _file(existing_path(getattr(text, "folder", Path.cwd()).joinpath(match[1]).as_posix()))
            return {"file": file, "name": match[2], "folder": file.parent}
        if match := re.fullmatch(r"([^\W\d][\w.]*):([\w.:/-]+)", text):
            return {"module": match[1], "name": match[2], "folder": getattr(text, "folder", Path.cwd())}
        raise Invalid(f'"{text}" does not name anything to load', "write file.py:name or package.module:name")

    @model_serializer(when_used="json")
    def _write(self, info: SerializationInfo) -> str:
        file = self.file or self.local_file()
        return ":".join(filter(None, (_write_path(file, info) if file else self.module, self.name)))

    def local_file(self) -> Path | None:
        """A module beside the spec is written as its file, so that a spec kept elsewhere still finds it."""
        stem = self.folder.joinpath(*(self.module or "").split("."))
        return next(
            (file for file in (stem.with_suffix(".py"), stem / "__init__.py") if self.module and file.is_file()), None
        )

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        return {"type": "string"}

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls.model_validate(text)

    def __str__(self) -> str:
        return ":".join(filter(None, (self.file.name if self.file else self.module, self.name)))

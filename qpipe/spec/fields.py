"""Defines the field types that specs, sweep specs and the options of checks share."""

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
    """Models a map in a spec. Unknown keys are errors, and `null` restores a key's default."""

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
        """Skips the copy that pydantic makes of each default for each spec, since a section is frozen."""
        return self

    @classmethod
    def descriptions(cls) -> dict[str, str]:
        """Reads the docstring of each key. Pydantic's own option would add 0.1 s to every command."""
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
    """Blames a key rather than its value."""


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
    """Writes a path relative to the folder in the serialization context, if there is one."""
    return os.path.relpath(path, info.context) if info.context and isinstance(path, Path) else str(path)


ExistingPath = Annotated[Path, BeforeValidator(existing_path), PlainSerializer(_write_path, when_used="json")]
ExistingFile = Annotated[ExistingPath, AfterValidator(_file)]
Labels = Annotated[
    str | InstanceOf[Path], PlainSerializer(_write_path, when_used="json"), WithJsonSchema({"type": "string"})
]
"""Labels are given by a name, or by the path of a file."""

Lower = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
"""Accepts a choice in any letter case."""

Listed = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
"""Accepts a single item in place of a list."""

Arguments = Annotated[dict[str, Any], AfterValidator(lambda value: json.loads(json.dumps(value)))]
"""Keyword arguments for the user's code are reduced to plain values."""

_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}


def _size(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if not (match := re.fullmatch(r"(\d{1,15}(?:\.\d+)?)\s*(?:([kmg])i?)?(?:b|bytes?)?", value.strip().lower())):
        raise Invalid(f'"{value}" is not a size', "write it like 65536, 64k, 64 KiB or 1.5 MiB")
    return round(float(match[1]) * _UNITS[match[2] or ""])


Size = Annotated[int, Field(ge=0), BeforeValidator(_size), WithJsonSchema({"type": ["integer", "string"]})]
"""A size counts bytes. `k`, `KB` and `KiB` all mean 1024, as they do in a linker script."""


def _quantity(what: str, units: dict[str, float], examples: str) -> BeforeValidator:
    """Reads a number with a unit. A bare number is refused, since users would mean different units by it."""

    def read(value: Any) -> float:
        match = re.fullmatch(r"(\d{1,12}(?:\.\d+)?(?:e-?\d\d?)?)\s*(\w+)", str(value).strip().casefold())
        if not match or match[2] not in units or not float(match[1]):
            raise Invalid(f'"{value}" is not a {what}', f"write it with its unit, like {examples}")
        return float(match[1]) * units[match[2]]

    return BeforeValidator(read)


_AS_TEXT = WithJsonSchema({"type": "string"})
Frequency = Annotated[
    float,
    _quantity("frequency", {"hz": 1, "khz": 1e3, "mhz": 1e6, "ghz": 1e9}, "80MHz"),
    PlainSerializer(lambda hertz: f"{hertz / 1e6:.12g}MHz"),
    _AS_TEXT,
]
"""A frequency counts hertz."""
Duration = Annotated[
    float,
    _quantity("time", {"s": 1e3, "ms": 1, "us": 1e-3, "\N{GREEK SMALL LETTER MU}s": 1e-3}, "50ms, 800us or 1.5s"),
    PlainSerializer(lambda milliseconds: f"{milliseconds:.12g}ms"),
    _AS_TEXT,
]
"""A duration counts milliseconds."""


KERAS_HINT = "convert it to a .tflite file with tf.lite.TFLiteConverter, and name that"
TORCH_HINT = (
    "name the model's class as file.py:name, with the checkpoint under `weights`; or save it with torch.export.save"
)


class Reference(BaseModel):
    """Names something in the user's code, as `file.py:name`, `package.module:name` or a bare file."""

    model_config = ConfigDict(frozen=True)

    file: Path | None = None
    module: str | None = None
    name: str | None = None
    folder: Path = Field(exclude=True)
    """The code runs in this folder, and its local imports are looked for there."""

    @model_validator(mode="before")
    @classmethod
    def _parse(cls, text: Any) -> dict[str, Any]:
        if not isinstance(text, str):
            raise Invalid("expected file.py:name or package.module:name")
        if match := re.fullmatch(r"(.+\.(?:py|pt2|onnx|tflite))(?::([\w.]+))?", text):
            file = _file(existing_path(getattr(text, "folder", Path.cwd()).joinpath(match[1]).as_posix()))
            return {"file": file, "name": match[2], "folder": file.parent}
        if match := re.fullmatch(r"([^\W\d][\w.]*):([\w.:/-]+)", text):
            return {"module": match[1], "name": match[2], "folder": getattr(text, "folder", Path.cwd())}
        if text.lower().endswith((".h5", ".hdf5", ".keras", ".pb")):
            raise Invalid(f'"{text}" is a model of Keras or TensorFlow', KERAS_HINT)
        if text.lower().endswith((".pt", ".pth", ".ptl", ".ts", ".torchscript")):
            raise Invalid(f'"{text}" is a checkpoint or TorchScript, and has no graph that qpipe can read', TORCH_HINT)
        raise Invalid(f'"{text}" does not name anything to load', "write file.py:name or package.module:name")

    @model_serializer(when_used="json")
    def _write(self, info: SerializationInfo) -> str:
        file = self.file or self.local_file()
        return ":".join(filter(None, (_write_path(file, info) if file else self.module, self.name)))

    def local_file(self) -> Path | None:
        """Finds the file of a module beside the spec, by which a spec that is saved elsewhere can still name it."""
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

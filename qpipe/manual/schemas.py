"""Generates JSON Schemas for editors. They describe files as written, so they allow shorthands and partial specs."""

from collections.abc import Callable
from typing import Any

from pydantic import BaseModel

from qpipe import checks, targets
from qpipe.fixes.catalog import catalog
from qpipe.report.documents import Report
from qpipe.spec import merging
from qpipe.spec.sections import Spec
from qpipe.sweep.space import SweepSpec

Schema = dict[str, Any]
_TEXT: Schema = {"type": "string"}


def _of(model: type[BaseModel]) -> Schema:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **model.model_json_schema()}


def _also(schema: Schema, *alternatives: Schema) -> Schema:
    about: Schema = {key: schema.pop(key) for key in ("description", "default", "title") if key in schema}
    return {"anyOf": [*schema.get("anyOf", [schema]), *alternatives], **about}


def _offering(names: list[str]) -> Schema:
    """Allows any text, and offers the names as completions."""
    return {"anyOf": [{"enum": names}, _TEXT]}


def _spec() -> Schema:
    schema = _of(Spec)
    keys, parts = schema["properties"], schema["$defs"]
    names, off = _offering(list(targets.targets())), {"enum": ["off", "none", False]}
    parts["TargetSpec"]["properties"]["name"] |= names
    parent = _offering([f"preset:{name}" for name in merging.presets()])
    keys["extends"] = {
        "anyOf": [parent, {"type": "array", "items": parent}],
        "description": "Files and presets to start from.",
    }
    fix_names = {
        "type": "array",
        "items": _offering(sorted(name for name, fix in catalog().items() if fix.reference.startswith("qpipe."))),
    }
    shorthands: dict[str, list[Schema]] = {
        "model": [_TEXT],
        "target": [names],
        "quantizer": [{"enum": ["a8w8", "a16w8", "a8w4", "auto"]}],
        "fixes": [{"enum": ["auto", "none"]}, fix_names],
        "verify": [off, {"enum": ["on", True]}],
    }
    for key, alternatives in shorthands.items():
        keys[key] = _also(keys[key], *alternatives)
    for role, data in parts["DataSection"]["properties"].items():
        parts["DataSection"]["properties"][role] = _also(data, _TEXT)
    for section in (parts["Preprocess"]["properties"], parts["InputInterface"]["properties"]):
        section |= {key: _also(section[key], {"type": "number"}) for key in ("mean", "std")}
    parts["ModelSpec"]["properties"]["until"] = _also(parts["ModelSpec"]["properties"]["until"], _TEXT)
    built_in = {name: check for name, check in checks.registry().items() if check.__module__.startswith("qpipe.")}
    severity = {"enum": ["off", "warning", "error", False]}
    keys["checks"]["properties"] = {
        name: _also(check.model_json_schema(), severity) for name, check in built_in.items()
    }
    keys["checks"]["additionalProperties"] = True  # a plugin's
    for name in ("ModelSpec", "TargetSpec"):
        del parts[name]["required"]
    del schema["required"]
    return schema | {"if": {"required": ["extends"]}, "else": {"required": ["qpipe", "model", "target"]}}


def _sweep() -> Schema:
    schema = _of(SweepSpec)
    schema["properties"]["search"] = _also(schema["properties"]["search"], {"enum": ["grid", "random", "tpe"]})
    return schema


SCHEMAS: dict[str, Callable[[], Schema]] = {"spec": _spec, "sweep": _sweep, "report": lambda: _of(Report)}

"""Turns docstrings into the manual's reference pages, and into what `qpipe explain` prints."""

import inspect
import json
from collections.abc import Iterator
from typing import Any, get_args

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from qpipe import checks, targets
from qpipe.errors import UsageError, suggest
from qpipe.fixes.catalog import catalog
from qpipe.fixes.declarations import Declaration
from qpipe.spec.fields import Section
from qpipe.spec.sections import CheckSpec, Spec

_GENERATED = "<!-- Generated from the code by `make generate`. -->\n"
_INTRODUCTIONS = {
    "spec": "# Spec keys\n\nHow specs are read and combined is in [Writing a spec](../spec.md).\n",
    "checks": "# Checks\n\nHow to configure them is in [Verification](../verification.md).\n",
    "fixes": "# Fixes\n\nHow to choose them, or write your own, is in [Fixes](../fixes.md).\n",
}


def _parts(annotation: Any) -> Iterator[Any]:
    """Yields a type annotation and everything within it, such as a union's members and a literal's values."""
    yield annotation
    for argument in get_args(annotation):
        yield from _parts(argument)


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    is_empty = field.default in (None, [], {}) or isinstance(field.default, BaseModel)
    return "" if is_empty else f"`{json.dumps(field.default)}`".replace('"', "")


def _fields(model: type[Section], without: tuple[str, ...] = ()) -> list[str]:
    model.model_rebuild()
    rows, descriptions = [], model.descriptions()
    for name, field in model.model_fields.items():
        choices = dict.fromkeys(f"`{part}`" for part in _parts(field.annotation) if isinstance(part, str | int))
        about = " ".join(descriptions.get(name, "").split())
        if len(choices) > 1:
            about += f" One of {', '.join(choices)}."
        if about and name not in without:
            rows.append(f"| `{name}` | {_default(field)} | {about.strip()} |")
    return ["| Key | Default | Meaning |", "|---|---|---|", *rows] if rows else []


def _check_page(check: type[checks.Check]) -> str:
    lines = [f"## {check.name}", "", inspect.getdoc(check) or "", "", *_fields(check, ("severity",))]
    return "\n".join(lines).rstrip() + "\n"


def _fix_page(fix: Declaration) -> str:
    able = [family.name for family in targets.FAMILIES if fix.requires and set(fix.requires) <= set(family.features)]
    facts = [f"Kind: {fix.kind}.", f"Targets: {', '.join(fix.targets or able) or 'all'}.", f"Point: `{fix.point}`."]
    if fix.satisfies:
        facts.append(f"Satisfies: `{fix.satisfies}`.")
    facts.append("Keeps the float function exactly." if fix.exact else "Approximates.")
    if fix.searched:
        facts.append("`auto` leaves it for a `goal` to try.")
    if fix.essential:
        facts.append("`fixes: none` leaves it on.")
    lines = [f"## {fix.name}", "", fix.doc, "", " ".join(facts)]
    if fix.options:
        lines += ["", "| Option | Default | Meaning |", "|---|---|---|"]
        lines += [f"| `{name}` | `{option.default}` | {option.doc} |" for name, option in fix.options.items()]
    return "\n".join(lines) + "\n"


def explain(name: str) -> dict[str, str]:
    known = {key: ("check", _check_page(check)) for key, check in checks.registry().items()}
    known |= {key: ("fix", _fix_page(fix)) for key, fix in catalog().items()}
    if (key := name.lower().replace("_", "-")) not in known:
        raise UsageError(f'there is no check or fix "{name}"', hint=suggest(key, known))
    return {"name": key, "kind": known[key][0], "text": known[key][1]}


def summaries() -> Iterator[tuple[str, str, str]]:
    for name, check in checks.registry().items():
        yield "check", name, (inspect.getdoc(check) or "").partition("\n")[0]
    for name in sorted(catalog()):
        yield "fix", name, catalog()[name].doc.partition("\n")[0]


def _sections(model: type[Section], path: str, seen: set[type]) -> Iterator[str]:
    seen.add(model)
    yield "\n".join([f"## {path or 'Top level'}", "", inspect.getdoc(model) or "", "", *_fields(model), ""])
    for name, field in model.model_fields.items():
        for section in (x for x in _parts(field.annotation) if isinstance(x, type) and issubclass(x, Section)):
            if section not in seen and section is not CheckSpec:
                twins = [other for other, x in model.model_fields.items() if section in _parts(x.annotation)]
                keys = [f"{path}.{twin}" for twin in twins] if len(twins) > 1 else [f"{path.partition(' ')[0]}.{name}"]
                yield from _sections(section, " and ".join(key.lstrip(".") for key in keys), seen)


def pages() -> dict[str, str]:
    """Returns the text of each page by its path in the repository."""
    built_in = [check for check in checks.registry().values() if check.__module__.startswith("qpipe.")]
    fixes = [fix for _, fix in sorted(catalog().items()) if fix.reference.startswith("qpipe.")]
    bodies = {"spec": _sections(Spec, "", set()), "checks": map(_check_page, built_in), "fixes": map(_fix_page, fixes)}
    return {f"docs/reference/{x}.md": "\n".join([_GENERATED, _INTRODUCTIONS[x], *body]) for x, body in bodies.items()}

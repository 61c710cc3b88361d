"""The manual's generated pages, and what `qpipe explain` prints: both come from the code's own docstrings."""

import inspect
import json
from collections.abc import Iterator
from typing import Any, get_args

from pydantic import BaseModel

from qpipe import checks, targets
from qpipe.errors import UsageError, suggest
from qpipe.fixes.catalog import catalog
from qpipe.fixes.declarations import Declaration
from qpipe.spec.fields import Section
from qpipe.spec.sections import CheckSpec, Spec

_GENERATED = "<!-- Generated from the code by `make generate`. -->\n"


def _choices(annotation: Any) -> list[str]:
    found = [
        choice
        for part in get_args(annotation)
        for choice in ([str(part)] if isinstance(part, str | int) else _choices(part))
    ]
    return list(dict.fromkeys(found))


def _fields(model: type[Section], without: tuple[str, ...] = ()) -> list[str]:
    model.model_rebuild()
    rows, descriptions = [], model.descriptions()
    for name, field in model.model_fields.items():
        default = "required" if field.is_required() else field.default
        plain = (
            default
            if field.is_required()
            else ""
            if default in (None, [], {}) or isinstance(default, BaseModel)
            else f"`{json.dumps(default)}`".replace('"', "")
        )
        choices = ", ".join(f"`{choice}`" for choice in _choices(field.annotation))
        about = " ".join(descriptions.get(name, "").split())
        if "," in choices:
            about += f" One of {choices}."
        if about and name not in without:
            rows.append(f"| `{name}` | {plain} | {about.strip()} |")
    return ["| Key | Default | Meaning |", "|---|---|---|", *rows] if rows else []


def check_page(check: type[checks.Check]) -> str:
    return (
        "\n".join([f"## {check.name}", "", inspect.getdoc(check) or "", "", *_fields(check, ("severity",))]).rstrip()
        + "\n"
    )


def _families_with(features: tuple[str, ...]) -> list[str]:
    return [family.name for family in targets.FAMILIES if features and set(features) <= set(family.features)]


def fix_page(fix: Declaration) -> str:
    facts = [
        f"Kind: {fix.kind}.",
        f"Targets: {', '.join(fix.targets or _families_with(fix.requires)) or 'all'}.",
        f"Point: `{fix.point}`.",
    ]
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
    known = {key: ("check", check_page(check)) for key, check in checks.registry().items()}
    known |= {key: ("fix", fix_page(fix)) for key, fix in catalog().items()}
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

    def nested(annotation: Any) -> Iterator[type[Section]]:
        if isinstance(annotation, type) and issubclass(annotation, Section):
            yield annotation
        for part in get_args(annotation):
            yield from nested(part)

    for name, field in model.model_fields.items():
        for section in nested(field.annotation):
            if section not in seen and section is not CheckSpec:
                twins = [other for other, x in model.model_fields.items() if section in nested(x.annotation)]
                yield from _sections(
                    section,
                    " and ".join(f"{path}.{twin}".lstrip(".") for twin in twins)
                    if len(twins) > 1
                    else f"{path.partition(' ')[0]}.{name}".lstrip("."),
                    seen,
                )


def pages() -> dict[str, str]:
    """By their paths in the repository."""
    built_in = [check for check in checks.registry().values() if check.__module__.startswith("qpipe.")]
    bodies = {
        "spec": [
            "# Spec keys\n\nHow specs are read and combined is in [Writing a spec](../spec.md).\n",
            *_sections(Spec, "", set()),
        ],
        "checks": [
            "# Checks\n\nHow to configure them is in [Verification](../verification.md).\n",
            *map(check_page, built_in),
        ],
        "fixes": [
            "# Fixes\n\nHow to choose them, or write your own, is in [Fixes](../fixes.md).\n",
            *(
                fix_page(catalog()[name])
                for name in sorted(catalog())
                if catalog()[name].reference.startswith("qpipe.")
            ),
        ],
    }
    return {f"docs/reference/{name}.md": "\n".join([_GENERATED, *parts]) for name, parts in bodies.items()}

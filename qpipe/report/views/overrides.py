"""Formats rules for the quantizer as YAML to paste into a spec."""

import json
from collections.abc import Iterable
from typing import Any


def block(rules: Iterable[dict[str, Any]], scheme: str | None = None) -> str:
    lines = ["quantizer:", *([f"  scheme: {scheme}"] if scheme else [])]
    if rows := [f"    - {_flow(rule)}" for rule in rules]:
        lines += ["  overrides:", *rows]
    return "\n".join(lines)


def _flow(rule: dict[str, Any]) -> str:
    def spelled(key: str, value: Any) -> str:
        is_word = key != "module" and isinstance(value, str) and value.isidentifier()
        return str(value) if is_word else json.dumps(value, ensure_ascii=False)

    return "{" + ", ".join(f"{key}: {spelled(key, value)}" for key, value in rule.items()) + "}"

"""Puts a partitioner's reason for refusing an operator into the words of the model."""

import re
from collections.abc import Iterable

_SCHEMA = re.compile(r"<EdgeOpOverload: [\w.]*?(\w+)\.\w+>: schema = .*?\) -> (\([^)]*\)|Tensor(\[\]|\(a!?\))?)")
_ONLY_FLOAT = re.compile(
    r"were not quantized|not marked as quantized|had fp dtype|dtype (torch\.)?float|not enabled precision",
    re.IGNORECASE,
)
_PHRASES = {
    r"Not included in BaseTOSASupportList|Op is not supported on|Target \w+ is not": "{target} has no such operator",
    r"Had torch\.bool (input|output)": "{target} has no masks, or other tensors of bool",
    r"int64": "{target} has no 64-bit integers, which is what indices are in PyTorch",
    r"Partition contained only ops which are removed": "it computes nothing, and has no delegated work beside it",
    r"invalid dtype": "{target} does not compute it on {types}",
}


def is_about_floats(refusal: str) -> bool:
    """Tells whether it only says that the operator is in float, which leaves open why it is."""
    return bool(_ONLY_FLOAT.search(refusal))


def in_plain_words(refusal: str, target: str, types: Iterable[str]) -> str:
    text = _SCHEMA.sub(r"\1", " ".join(refusal.split()))
    if is_about_floats(text):
        return f"it is left in float, and {target} takes only quantized tensors there"
    if phrase := next((phrase for pattern, phrase in _PHRASES.items() if re.search(pattern, text)), None):
        return phrase.format(target=target, types=" and ".join(dict.fromkeys(types)))
    text = re.sub(r"^\w+: |\btorch\.|\baten_|_default(_\d+)?\b", "", text).rstrip(". ")
    return f"{target} refuses it: {text}"

"""Holds the passes for every target whose delegate takes TOSA graphs."""

ORDER = (
    "negative-index",
    "coded-softmax",
    "token-scales",
    "negation-scale",
    "idle-partition",
    "steep-table",
    "tosa-table",
    "float-boundary",
    "selected-table",
)

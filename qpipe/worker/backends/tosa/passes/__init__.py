"""Holds the passes for every target whose delegate takes TOSA graphs."""

ORDER = "token-scales", "negation-scale", "steep-table", "tosa-table", "float-boundary", "selected-table"

"""Reads Vela's debug database, which traces each command back to an operator of the graph."""

import csv
from pathlib import Path
from xml.etree import ElementTree


def sources(file: Path) -> dict[int, int]:
    """Maps the offset of each operator's last command to that operator's index in its block."""
    tables = {
        table.get("name"): list(csv.DictReader((table.text or "").strip().splitlines()))
        for table in ElementTree.parse(file).iter("table")
    }
    indices = {row["id"]: int(row["ext_key"]) for row in tables["source"] if row["ext_key"].isdigit()}
    by_optimised = {row["id"]: indices[row["source_id"]] for row in tables["optimised"] if row["source_id"] in indices}
    known = (row for row in tables["queue"] if row["optimised_id"] in by_optimised)
    return {int(row["offset"]): by_optimised[row["optimised_id"]] for row in known}

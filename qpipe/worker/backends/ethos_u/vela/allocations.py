"""Reads what Vela prints with `--verbose-allocation`."""

import re
from collections.abc import Collection

from qpipe.worker.pte.support import ScratchUse

_TABLE = re.compile(r"^Allocation, memory \w+, usage mask: (\S+)\n(.*?)^Allocation Peak", re.MULTILINE | re.DOTALL)
_ROW = re.compile(r"^ *(\d+) - +(\d+): +(0x\w+) - +0x\w+: +(\d+): +\d+: \w+ *: (.*)$", re.MULTILINE)
_WEIGHT_BUFFER, _UNNAMED = "WB_", "#"


def read(listing: str, inputs: Collection[str]) -> dict[str, list[ScratchUse]]:
    """Gives the contents of the scratch, and of the fast scratch, which holds only what is staged."""
    tables = {
        "the NPU's scratch" if "FeatureMap" in usage else "the NPU's fast scratch": [
            (int(first), int(last), address, int(size), name.strip())
            for first, last, address, size, name in _ROW.findall(rows)
        ]
        for usage, rows in _TABLE.findall(listing)
    }
    everything = sorted(row for rows in tables.values() for row in rows)
    named = [(first, name) for first, *_, name in everything if not name.startswith((_WEIGHT_BUFFER, _UNNAMED))]
    named = [(first, name) for first, name in named if name not in inputs]

    def allocation(first: int, last: int, size: int, name: str) -> ScratchUse:
        if name in inputs:
            return ScratchUse("input", name, size, first, last)
        if name.startswith(_WEIGHT_BUFFER):  # it is filled early, and lives until its layer has run
            return ScratchUse("weights", next((x for at, x in reversed(named) if at <= last), name), size, first, last)
        if name.startswith(_UNNAMED):  # Vela has split an operator, and only the last part has the name
            name = next((x for at, x in named if at >= first), name)
        return ScratchUse("result", name, size, first, last)

    return {
        memory: [allocation(first, last, size, name) for first, last, _, size, name in rows]
        for memory, rows in tables.items()
    }

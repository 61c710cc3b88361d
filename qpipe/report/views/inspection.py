"""Describes a program for `qpipe inspect`."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from rich.text import Text

from qpipe.facts import Port
from qpipe.facts.program import Method, ProgramFacts
from qpipe.report.views import terminal

_DELEGATE_KEYS = ("backend", "bytes", "scratch_bytes", "npu", "options")


def describe(program: ProgramFacts, only: str | None = None) -> dict[str, Any]:
    methods = (program.only(program.choose(only)) if only else program).methods
    return {
        "format": 1,
        "sha256": program.sha256,
        "bytes": program.bytes,
        "methods": [_method(method, program) for method in methods],
        "constants": program.constants,
    }


def _method(method: Method, program: ProgramFacts) -> dict[str, Any]:
    return {
        "name": method.name,
        "inputs": program.ports(method, "input"),
        "outputs": program.ports(method, "output"),
        "operators": Counter(call.op for call in method.instructions if call.namespace),
        "delegates": [{key: getattr(x, key) for key in _DELEGATE_KEYS} for x in method.delegates],
        "arenas": method.arenas[1:],
        "state_bytes": sum(tensor.bytes for tensor in method.state),
    }


def _port(port: Port) -> str:
    order = port.dim_order or []
    layout = "contiguous" if order == sorted(order) else "channels-last" if order == [0, 2, 3, 1] else "permuted"
    codes = f", scale {port.scale:.9g}, zero point {port.zero_point}" if port.scale else ""
    return f"{'at most ' if port.varies else ''}{port.dtype}{port.shape}, {layout} (dim order {order}){codes}"


def _rows(method: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for port in (*method["inputs"], *method["outputs"]):
        yield port.name.replace("_", " "), _port(port)
    for op, count in method["operators"].items():
        yield "operator", f"{op} x{count}" if count > 1 else op
    for index, delegate in enumerate(method["delegates"]):
        scratch = terminal.size(delegate["scratch_bytes"])
        npu = f", for {delegate['npu']}, {scratch} of scratch" if delegate["npu"] else ""
        yield f"delegate {index}", f"{delegate['backend']}, {terminal.size(delegate['bytes'])}{npu}"
    state = f", {terminal.size(method['state_bytes'])} of it state" if method["state_bytes"] else ""
    yield "memory", f"{' + '.join(map(terminal.size, method['arenas'])) or 'nothing'} planned{state}"


def render(described: dict[str, Any], name: str) -> Text:
    lines = [Text(f"{name}: {terminal.size(described['bytes'])}, sha256 {described['sha256']}")]
    for method in described["methods"]:
        lines += [Text(f"method {method['name']}", "bold"), terminal.table(_rows(method), indent="  ")]
    if described["constants"]:
        lines += [Text("constant methods", "bold"), terminal.table(described["constants"].items(), indent="  ")]
    return Text("\n").join(lines)

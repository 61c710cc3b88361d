"""The manual's page of Vela's faults, and a TOSA file for each. `make generate` writes them."""

from qpipe.fixes.catalog import catalog
from qpipe.worker.backends.ethos_u.vela import blame, comparison
from tests.npu.support import trials
from tests.zoo.vela_faults import FAULTS

_INTRODUCTION = """<!-- Generated from the code by `make generate`. -->
# Vela's faults

Each of these graphs is valid TOSA, and Vela 5.2.0 compiles it without a warning into a wrong command stream. They are
named after the [fixes](fixes.md) that repair them. To report one to Arm, send its file and its section. The command
lists the stream, with the offsets that are given here. Results are those of qpipe's
[interpreter](../verification.md#ethos-u-command-streams) on four random inputs, beside the TOSA reference model,
or of its search for hazards. Listings leave out weights, scales and tables.
"""


def files():
    firsts = {fault.fix: fault for fault in reversed(FAULTS)}
    sections = [_section(firsts[fix]) for fix in sorted(firsts)]
    graphs = {f"docs/reference/vela-faults/{fix}.tosa": fault.graph.serialized() for fix, fault in firsts.items()}
    return graphs | {"docs/reference/vela-faults.md": "\n".join([_INTRODUCTION, *sections]).encode()}


def _section(fault):
    asked = trials(fault.graph, fault.flags)
    stream = asked.compile([])
    result = f"The stream is wrong: {comparison.fault(stream, asked.block, asked.expected)}."
    if operation := blame.first_wrong_operation(stream, asked.expected):
        result += f" The first operation that differs is {operation}."
    file, about = f"{fault.fix}.tosa", catalog()[fault.fix].doc
    flags = " ".join(fault.flags[:3]), " ".join([*fault.flags[3:], "--verbose-register-command-stream"])
    return (
        f"## {fault.fix}\n\nThe fix {about[0].lower()}{about[1:]}\n\n```text\n{asked.block}\n```\n\n"
        f"```console\nvela {file} {flags[0]} \\\n  {flags[1]}\n```\n\n"
        f"[{file}](vela-faults/{file}). {result}\n"
    )

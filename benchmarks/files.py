"""Programs from quantized .tflite files, against Vela, TFLite Micro and LiteRT.

    python -m benchmarks.files --costs SUITE
    python -m benchmarks.files --codes FILE ...

SUITE is as for benchmarks.standalone.
"""

import argparse
import csv
import json
import statistics
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import qpipe
from benchmarks.tiny import INPUTS, through_vela
from qpipe.pipeline import project, steps
from qpipe.pipeline.builder import Build
from qpipe.pipeline.session import Session
from qpipe.worker.frontend.tflite import schema, walker

NPUS, CORES = ("ethos-u55-128", "ethos-u85-256"), ("cortex-m4", "cortex-m55")
TARGETS = (NPUS[0], "cortex-m55", {"name": "cortex-m4", "runtime": "standalone"})


@contextmanager
def spec(model: dict, target: str | dict, **keys) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.yaml")).write_text(
            json.dumps({"qpipe": 1, "model": model, "target": target, **keys})
        )
        yield path


def metrics(file: Path, target: str | dict, **keys) -> dict:
    with spec({"source": str(file.absolute())}, target, **keys) as path:
        report = qpipe.build(path, out=path.with_name("out"))
    assert report.passed, report.findings
    return report.metrics


def show_costs(suite: Path) -> None:
    files = [suite / name / "reference_int8.tflite" for name in INPUTS]
    rows = csv.DictReader((suite / "tflite_micro.tsv").read_text().splitlines(), delimiter="\t")
    peer = {(row["core"], row["model"]): row for row in rows}

    def show(target: str, figure: str, pairs: list[tuple[int, int]]) -> None:
        cells = " | ".join(f"{own:,} ({own / theirs:.3f})" for own, theirs in pairs)
        print(
            f"| {target} | {figure} | {cells} | {statistics.geometric_mean(x / y for x, y in pairs):.3f} |", flush=True
        )

    print("| Target | Figure |", " | ".join(INPUTS), "| Mean |\n" + "|---" * (len(INPUTS) + 3) + "|")
    for npu in NPUS:
        show(
            npu,
            "Cycles",
            [(metrics(x, npu)["npu_cycles"], through_vela(x, npu, "Performance")["cycles"]) for x in files],
        )
    for core in CORES:
        target, firmware = {"name": core, "runtime": "standalone"}, {"compiler": "arm-none-eabi-gcc"}
        built = {name: metrics(file, target, firmware=firmware) for name, file in zip(INPUTS, files, strict=True)}
        for figure, key in (("Instructions", "instructions"), ("Flash", "flash_bytes"), ("RAM", "total_ram_bytes")):
            show(core, figure, [(own[key], int(peer[core, name][key])) for name, own in built.items()])


def codes_off(file: Path, target: str | dict) -> str:
    """Gives the greatest distance at the outputs, and in brackets that before any softmax."""
    graph = schema.subgraphs(file.read_bytes())[0]
    logits = [x.inputs[0] for x in graph.operators if x.kind == "SOFTMAX"]
    until = [walker.names_of(graph)[at] for at in (*graph.outputs, *logits)]
    with spec({"source": str(file.absolute()), "until": until}, target) as path, Session() as session:
        build = Build(project.load(path, []), session)
        if errors := {x.check for x in build.verify().findings if x.severity == "error"}:
            return ", ".join(sorted(errors))
        distances = [x.codes_off for x in build.need(steps.evaluate).outputs]
    if None in distances:
        return "not compared"
    return f"{max(distances[: len(graph.outputs)])}" + (f" ({max(distances[len(graph.outputs) :])})" if logits else "")


def show_codes(files: list[Path]) -> None:
    print("| File | Ethos-U55 | Cortex-M55 | Standalone |\n" + "|---" * 4 + "|")
    with ThreadPoolExecutor(2) as threads:
        for file in files:
            print(f"| {file} |", " | ".join(threads.map(codes_off, [file] * len(TARGETS), TARGETS)), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    given = parser.add_mutually_exclusive_group(required=True)
    given.add_argument("--costs", type=Path, metavar="SUITE")
    given.add_argument("--codes", type=Path, metavar="FILE", nargs="+")
    arguments = parser.parse_args()
    if arguments.costs:
        show_costs(arguments.costs)
    else:
        show_codes(arguments.codes)

"""Standalone firmware against TFLite Micro's, on MLPerf Tiny's five models.

    python -m benchmarks.standalone SUITE [--cold] [--compiler GCC] [CORE ...]

SUITE has a folder for each model, and tflite_micro.tsv. `--cold` times cold builds beside an Ethos-U's instead.
"""

import argparse
import csv
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import qpipe
from benchmarks.tiny import INPUTS

METRICS = ("flash_bytes", "total_ram_bytes", "instructions")


def build(suite: Path, name: str, core: str, compiler: str) -> qpipe.Report:
    """The peer takes channels-last inputs."""
    settings = {"target": {"name": core, "runtime": "standalone"}, "firmware.compiler": compiler}
    settings |= {f"interface.inputs.{INPUTS[name]}.layout": "channels-last"} if INPUTS[name] else {}
    with tempfile.TemporaryDirectory() as out:
        report = qpipe.build(suite / name / f"{name}.yaml", set=settings, out=out)
    assert report.passed, report.findings
    return report


def show_figures(suite: Path, cores: list[str], compiler: str) -> None:
    rows = csv.DictReader((suite / "tflite_micro.tsv").read_text().splitlines(), delimiter="\t")
    peer = {(row["core"], row["model"]): row for row in rows}
    print("| Core | Model | Flash | RAM | Instructions |\n|---|---|---|---|---|")
    for core in cores:
        with ThreadPoolExecutor(2) as threads:
            reports = dict(
                zip(INPUTS, threads.map(lambda x, core=core: build(suite, x, core, compiler), INPUTS), strict=True)
            )
        ratios = {name: [x.metrics[key] / int(peer[core, name][key]) for key in METRICS] for name, x in reports.items()}
        for name, report in reports.items():
            cells = (f"{report.metrics[key]:,} ({ratio:.2f})" for key, ratio in zip(METRICS, ratios[name], strict=True))
            print(f"| {core} | {name} |", " | ".join(cells), "|")
        means = (f"{statistics.geometric_mean(column):.2f}" for column in zip(*ratios.values(), strict=True))
        print(f"| {core} | Geometric mean |", " | ".join(means), "|", flush=True)


def show_times(suite: Path, cores: list[str]) -> None:
    def seconds(target: str) -> float:
        with tempfile.TemporaryDirectory() as out:
            command = [sys.executable, "-m", "qpipe", "build", suite / "kws" / "kws.yaml", "--no-cache", "--out", out]
            start = time.perf_counter()
            subprocess.run([*command, "--set", f"target={target}"], check=True, capture_output=True)
            return time.perf_counter() - start

    targets = ["ethos-u55-128", *(f"{{name: {core}, runtime: standalone}}" for core in cores)]
    npu, *others = map(statistics.median, zip(*(list(map(seconds, targets)) for _ in range(3)), strict=True))
    for core, own in zip(cores, others, strict=True):
        print(f"{core}: {own:.1f} s, against {npu:.1f} s for an Ethos-U55: {own / npu:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", type=Path)
    parser.add_argument("cores", nargs="*", default=["cortex-m4", "cortex-m55"])
    parser.add_argument("--compiler", default="arm-none-eabi-gcc")
    parser.add_argument("--cold", action="store_true")
    arguments = parser.parse_intermixed_args()
    if arguments.cold:
        show_times(arguments.suite, arguments.cores)
    else:
        show_figures(arguments.suite, arguments.cores, arguments.compiler)

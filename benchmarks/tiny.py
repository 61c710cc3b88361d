"""qpipe with each goal against the TFLite route, on MLPerf Tiny's five models.

    python -m benchmarks.tiny SUITE [--cold] [TARGET ...]

SUITE has a folder for each model, with NAME.yaml and reference_int8.tflite. `--cold` times cold builds instead.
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
from qpipe.spec.target_section import TargetSpec
from qpipe.targets.ethos_u import vela_system

INPUTS = {"kws": "mfcc", "ic": "image", "vww": "image", "ad": None, "sww": "energies"}
TARGETS = ("ethos-u55-128", "ethos-u85-256", "cortex-m55")
MICRO_ARENAS = {"kws": 20_464, "ic": 49_728, "vww": 73_728, "ad": 768, "sww": 9_952}
"""TFLite Micro's on a Cortex-M55, with CMSIS-NN's scratch."""
METRICS = {"cycles": "npu_cycles", "ram": "ram_bytes", "flash": "pte_bytes"}


def settings(name: str, target: str, goal: str | None) -> list[str]:
    """The peer takes channels-last, has no methods for its scales, and has one scale for each weight of `ad`."""
    own = f"interface.inputs.{INPUTS[name]}.layout=channels-last" if INPUTS[name] else "quantizer.per_channel=false"
    return [f"target={target}", own, "firmware={overlay: true, constant_methods: false}", f"goal={goal or 'null'}"]


def through_vela(model: Path, target: str, strategy: str) -> dict[str, int]:
    system, memory = vela_system(TargetSpec(name=target))
    with tempfile.TemporaryDirectory() as out:
        flags = [f"--accelerator-config={target}", f"--system-config={system}", f"--memory-mode={memory}"]
        flags += ["--config=Arm/vela.ini", f"--optimise={strategy}", f"--output-dir={out}"]
        subprocess.run([sys.executable, "-m", "ethosu.vela", model, *flags], check=True, capture_output=True)
        summary = next(csv.DictReader(next(Path(out).glob("*_summary_*.csv")).read_text().splitlines()))
        return {
            "cycles": round(float(summary["cycles_total"])),
            "ram": round(float(summary["sram_memory_used"]) * 1024),
            "flash": next(Path(out).glob("*_vela.tflite")).stat().st_size,
        }


def peer(suite: Path, name: str, target: str) -> dict[str, int]:
    model = suite / name / "reference_int8.tflite"
    if not target.startswith("ethos-u"):
        return {"ram": MICRO_ARENAS[name], "flash": model.stat().st_size}
    both = [through_vela(model, target, strategy) for strategy in ("Performance", "Size")]
    return {goal: min(figures[goal] for figures in both) for goal in METRICS}


def compare(suite: Path, name: str, target: str) -> dict[str, tuple[int, int, float]]:
    """For each goal: our figure, the peer's, and the decibels lost to the default build."""

    def metrics(goal: str | None) -> dict:
        with tempfile.TemporaryDirectory() as out:
            report = qpipe.build(suite / name / f"{name}.yaml", set=settings(name, target, goal), out=out)
        assert report.passed, report.findings
        return report.metrics

    default, theirs = metrics(None), peer(suite, name, target)
    ours = {goal: metrics(goal) for goal in theirs}
    return {goal: (x[METRICS[goal]], theirs[goal], default["sqnr_db"] - x["sqnr_db"]) for goal, x in ours.items()}


def show_figures(suite: Path, targets: list[str]) -> None:
    print("| Target | Goal |", " | ".join(INPUTS), "| Mean | Without vww | dB lost |")
    print("|---" * (len(INPUTS) + 5) + "|")
    for target in targets:
        with ThreadPoolExecutor(2) as threads:
            results = dict(zip(INPUTS, threads.map(compare, [suite] * 5, INPUTS, [target] * 5), strict=True))
        for goal in results["kws"]:
            row = {name: result[goal] for name, result in results.items()}
            ratios = {name: ours / theirs for name, (ours, theirs, _) in row.items()}
            means = (statistics.geometric_mean(x for name, x in ratios.items() if name != left) for left in ("", "vww"))
            cells = [
                *(f"{row[name][0]:,} ({ratio:.3f})" for name, ratio in ratios.items()),
                *(f"{x:.3f}" for x in means),
            ]
            print(f"| {target} | {goal} |", " | ".join(cells), f"| {max(x[2] for x in row.values()):.1f} |", flush=True)


def show_times(suite: Path, targets: list[str]) -> None:
    def seconds(name: str, target: str, goal: str | None) -> float:
        flags = [word for setting in settings(name, target, goal) for word in ("--set", setting)]
        with tempfile.TemporaryDirectory() as out:
            start = time.perf_counter()
            command = [
                sys.executable,
                "-m",
                "qpipe",
                "build",
                suite / name / f"{name}.yaml",
                "--no-cache",
                "--out",
                out,
            ]
            subprocess.run([*command, *flags], check=True, capture_output=True)
            return time.perf_counter() - start

    for target in targets:
        plain = {name: seconds(name, target, None) for name in INPUTS}
        for goal in ("cycles", "ram", "flash"):
            ratios = (f"{name} {seconds(name, target, goal) / plain[name]:.2f}" for name in INPUTS)
            print(target, goal, ", ".join(ratios), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", type=Path)
    parser.add_argument("targets", nargs="*", default=TARGETS)
    parser.add_argument("--cold", action="store_true")
    arguments = parser.parse_intermixed_args()
    (show_times if arguments.cold else show_figures)(arguments.suite, arguments.targets)

"""What recovery, the refinements and `scheme: auto` gain, and what they cost in time.

python -m benchmarks.accuracy SUITE [tiny | resnet | minilm | time ...]

SUITE has a folder for each of MLPerf Tiny's models, with NAME.yaml.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import yaml

import qpipe
from qpipe.facts.numerics import MeasureFacts
from qpipe.fixes.catalog import catalog
from qpipe.pipeline import project, steps
from qpipe.pipeline.builder import Build
from qpipe.pipeline.session import Session
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.steps.baseline import OUTPUTS

NETWORKS = Path(__file__).with_name("networks.py")
REFINEMENTS = [name for name, fix in catalog().items() if fix.kind == "refinement"]
PLAIN = ["quantizer.recover=off", f"fixes.disable={REFINEMENTS}"]
TINY = (
    ("kws", []),
    ("kws", ["quantizer.scheme=a8w4"]),
    ("kws", ["quantizer.scheme=auto", "goal=flash"]),
    ("ic", []),
    ("ic", ["quantizer.scheme=auto", "checks.budget.pte=56KiB"]),
    ("ad", ["target=cortex-m55"]),
)
SEARCHES = {"kws": ["goal=flash"], "ic": ["checks.budget.pte=56KiB"]}


def tiny(suite: Path) -> None:
    def row(name: str, settings: list[str]) -> str:
        def metrics(*more: str) -> dict:
            with tempfile.TemporaryDirectory() as out:
                report = qpipe.build(
                    suite / name / f"{name}.yaml", set=["quantizer.io=float", *settings, *more], out=out
                )
            assert report.passed or more, report.findings
            return report.metrics

        def cell(key: str, style: str, *builds: dict) -> str:
            figures = [f"{value:{style}}" for x in builds if (value := x.get(key) or x.get(f"quantized_{key}"))]
            return " ".join([*figures[:1], *(f"({x})" for x in figures[1:])])

        builds = [metrics()] if "quantizer.scheme=auto" in settings else [metrics(), metrics(*PLAIN)]
        columns = {"top1": ".4f", "sqnr_db": ".1f", "pte_bytes": ",", "npu_cycles": ","}
        cells = [cell("float_top1", ".4f", builds[0]), *(cell(*column, *builds) for column in columns.items())]
        return f"| {name} | {', '.join(settings) or 'default'} | {' | '.join(cells)} |"

    print("| Model | Spec | Float top-1 | Top-1 | dB | Bytes | Cycles |\n" + "|---" * 7 + "|")
    with ThreadPoolExecutor(2) as threads:
        print(*threads.map(row, *zip(*TINY, strict=True)), sep="\n", flush=True)


def write_spec(folder: Path, network: str, samples: str, size: int, counts: tuple[int, int]) -> Path:
    def data(count: int, seed: int) -> dict:
        return {"source": f"{NETWORKS}:{samples}", "args": {"size": size, "count": count, "seed": seed}}

    spec = {
        "qpipe": 1,
        "model": {"source": f"{NETWORKS}:{network}", "args": {"size": size}},
        "data": {"calibration": data(counts[0], 1), "evaluation": data(counts[1], 2)},
        "target": "ethos-u55-128",
    }
    (file := folder / f"{network}.yaml").write_text(yaml.safe_dump(spec))
    return file


def as_graph(title: str, network: str, samples: str, size: int, counts: tuple[int, int], scheme: str) -> None:
    """The quantized graph, which is not lowered."""
    with tempfile.TemporaryDirectory() as folder, Session() as session:
        file = write_spec(Path(folder), network, samples, size, counts)
        for recover in ("off", "auto"):
            build = Build(project.load(file, [f"quantizer={{scheme: {scheme}, recover: {recover}}}"]), session)
            measured: MeasureFacts = build.need(steps.measure)
            series = Series(build.folder(steps.baseline) / OUTPUTS), Series(build.folder(steps.measure) / "quantized")
            floats, ours = (np.stack([output for (output,) in x]) for x in series)
            agreement = (
                f", the same class on {np.mean(floats.argmax(-1) == ours.argmax(-1)):.0%}"
                if samples == "pictures"
                else ""
            )
            print(f"{title}, {scheme}, recover: {recover}: {measured.outputs[0].sqnr_db:.1f} dB{agreement}", flush=True)


def resnet(_: Path) -> None:
    as_graph("ResNet-18", "resnet18", "pictures", 224, (64, 100), "a8w4")


def minilm(_: Path) -> None:
    as_graph("MiniLM", "minilm", "sentences", 32, (128, 64), "a16w8")


def cold(spec: Path, *settings: str) -> float:
    with tempfile.TemporaryDirectory() as out:
        start, flags = time.perf_counter(), [word for setting in settings for word in ("--set", setting)]
        subprocess.run(
            [sys.executable, "-m", "qpipe", "build", spec, "--no-cache", "--out", out, *flags],
            check=True,
            capture_output=True,
        )
        return time.perf_counter() - start


def times(suite: Path) -> None:
    def row(title: str, spec: Path, *search: str) -> None:
        common = "quantizer.io=float", "checks.quantization-error=warning"
        builds = ["quantizer.recover=off"], ["quantizer.recover=on"], ["quantizer.scheme=auto", *search]
        # In turns, so that a slow spell of the machine falls on all three.
        rounds = [[cold(spec, *common, *build) for build in builds] for _ in range(3)]
        plain, recovered, searched = map(statistics.median, zip(*rounds, strict=True))
        print(f"| {title} | {plain:.1f} | {recovered / plain:.2f} | {searched / plain:.2f} |", flush=True)

    print("| Model | Cold build, s | With recovery | With `scheme: auto` |\n" + "|---" * 4 + "|")
    for name in ("kws", "ic", "vww", "ad", "sww"):
        row(name, suite / name / f"{name}.yaml", *SEARCHES.get(name, ["goal=flash"]))
    with tempfile.TemporaryDirectory() as folder:
        for depth in (6, 60):
            row(f"{depth} layers", write_spec(Path(folder), "stack", "noise", depth, (64, 16)), "goal=flash")


if __name__ == "__main__":
    parts = {"tiny": tiny, "resnet": resnet, "minilm": minilm, "time": times}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", type=Path)
    parser.add_argument("parts", nargs="*", default=parts)
    arguments = parser.parse_args()
    for part in arguments.parts:
        parts[part](arguments.suite)

"""Standalone firmware against TFLite Micro's, on MLPerf Tiny's five models.

    python -m benchmarks.standalone SUITE [--layers | --others | --narrow | --cold] [--compiler GCC] [CORE ...]

SUITE has a folder for each model, and tflite_micro.tsv. `--layers` gives each layer's instructions for a MAC, and
`--others` those of networks of other shapes. `--narrow` compares widths of weights. `--cold` times cold builds.
"""

import argparse
import csv
import functools
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import yaml

import qpipe
from benchmarks.tiny import INPUTS
from qpipe.facts.program import ProgramFacts
from qpipe.pipeline import project, steps
from qpipe.pipeline.builder import Build
from qpipe.pipeline.session import Session
from qpipe.targets.cores import CORES

HERE = Path(__file__).parent.absolute()
METRICS = ("flash_bytes", "total_ram_bytes", "instructions")
LIMITS = {"scalar": 1, "dsp": 1 / 2, "mve": 1 / 16}
"""The multiplier takes so many instructions for a MAC."""
OTHERS = {
    "mobilenet_v2": ("networks.py", "pictures", {"size": 96}, [1, 3, 96, 96]),
    **{
        name: ("embedded.py", "noise", {"shape": shape}, shape)
        for name, shape in (("gru", [1, 16, 40]), ("resnet_1d", [1, 6, 256]), ("odd_channels", [1, 3, 36, 36]))
    },
}


def settings(core: str, compiler: str, image: str | None) -> dict:
    """The peer takes channels-last inputs."""
    common = {"target": {"name": core, "runtime": "standalone"}, "firmware.compiler": compiler}
    return common | ({f"interface.inputs.{image}.layout": "channels-last"} if image else {})


def metrics(suite: Path, core: str, compiler: str, name: str, **more) -> dict:
    with tempfile.TemporaryDirectory() as out:
        report = qpipe.build(suite / name / f"{name}.yaml", set=settings(core, compiler, INPUTS[name]) | more, out=out)
    return report.metrics | {"passed": report.passed}


def program(spec: Path, keys: dict) -> ProgramFacts:
    overrides = [
        f"{key}={yaml.safe_dump(value, default_flow_style=True).splitlines()[0]}" for key, value in keys.items()
    ]
    with Session() as session:
        return Build(project.load(spec, overrides), session).need(steps.serialize)


def show_figures(suite: Path, cores: list[str], compiler: str) -> None:
    rows = csv.DictReader((suite / "tflite_micro.tsv").read_text().splitlines(), delimiter="\t")
    peer = {(row["core"], row["model"]): row for row in rows}
    print(
        "| Core | Model | Flash | RAM | Instructions | RAM under `goal: ram` | Its instructions |\n" + "|---" * 7 + "|"
    )
    for core in cores:
        build, ratios = functools.partial(metrics, suite, core, compiler), []
        with ThreadPoolExecutor(2) as threads:
            pairs = list(threads.map(lambda name, build=build: (build(name), build(name, goal="ram")), INPUTS))
        for name, (default, least) in zip(INPUTS, pairs, strict=True):
            assert default["passed"] and least["passed"], name
            figures = [
                (x[key], int(peer[core, name][key]))
                for x, keys in ((default, METRICS), (least, METRICS[1:]))
                for key in keys
            ]
            ratios.append([own / theirs for own, theirs in figures])
            print(f"| {core} | {name} |", " | ".join(f"{own:,} ({own / theirs:.2f})" for own, theirs in figures), "|")
        means = (f"{statistics.geometric_mean(column):.2f}" for column in zip(*ratios, strict=True))
        print(f"| {core} | Geometric mean |", " | ".join(means), "|", flush=True)


def show_layers(suite: Path, cores: list[str], compiler: str) -> None:
    print(
        "| Core | Model | Layer | Kernel | MACs | Instructions | For a MAC | The multiplier's limit |\n"
        + "|---" * 8
        + "|"
    )
    for core in cores:
        for name, image in INPUTS.items():
            for call in program(suite / name / f"{name}.yaml", settings(core, compiler, image)).instructions():
                if (kernel := call.kernel).macs:
                    layer, count = kernel.origins[0].module or kernel.origins[0].op, kernel.cost.instructions
                    figures = f"{kernel.macs:,} | {count:,} | {count / kernel.macs:.3f} | {LIMITS[CORES[core][-1]]}"
                    print(f"| {core} | {name} | {layer} | {call.op} | {figures} |")


def show_others(suite: Path, cores: list[str], compiler: str) -> None:
    print("| Core | Model | MACs | Instructions | For a MAC |\n" + "|---" * 5 + "|")
    for name, (file, data, arguments, shape) in OTHERS.items():
        model = {"source": f"{HERE / file}:{name}", "args": arguments, "inputs": [{"name": "x", "shape": shape}]}
        calibration = {"source": f"{HERE / file}:{data}", "args": {**arguments, "count": 16, "seed": 1}}
        spec = {"qpipe": 1, "model": model, "data": {"calibration": calibration}, "quantizer": {"io": "int8"}}
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, f"{name}.yaml")).write_text(yaml.safe_dump(spec))
            for core in cores:
                method = program(path, settings(core, compiler, None if name == "gru" else "x")).main
                macs, count = sum(call.kernel.macs for call in method.instructions), method.cost.instructions
                print(f"| {core} | {name} | {macs:,} | {count:,} | {count / macs:.3f} |", flush=True)


def show_narrow(suite: Path, cores: list[str], compiler: str) -> None:
    print("| Core | Bits | Top-1 | Of float | Flash | Instructions |\n" + "|---" * 6 + "|")
    for core in cores:
        widths = {bits: metrics(suite, core, compiler, "kws", **{"quantizer.weight_bits": bits}) for bits in (8, 4)}
        for bits, own in widths.items():
            assert own["passed"], bits
            cells = (f"{own[key]:,} ({own[key] / widths[8][key]:.2f})" for key in METRICS[::2])
            print(f"| {core} | {bits} | {own['top1']} | {own['float_top1']} |", " | ".join(cells), "|")


def show_times(suite: Path, cores: list[str], compiler: str) -> None:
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
    for flag, show in (("layers", show_layers), ("others", show_others), ("narrow", show_narrow), ("cold", show_times)):
        parser.add_argument(f"--{flag}", dest="show", action="store_const", const=show)
    arguments = parser.parse_intermixed_args()
    (arguments.show or show_figures)(arguments.suite, arguments.cores, arguments.compiler)

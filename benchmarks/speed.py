"""Time qpipe beside ExecuTorch's own Arm compiler script, and print Markdown tables of the ratios.

Usage: python benchmarks/speed.py KWS [--runs N] [--only builds|sweep|scaling]

KWS is a folder with the keyword spotter: model.py, weights.safetensors, calibration.npz and evaluation.npz.
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import torch
import yaml
from networks import mobilenet_v2, pictures

TARGET = "ethos-u55-128"
UPSTREAM = [sys.executable, "-m", "executorch.backends.arm.scripts.aot_arm_compiler", "--quantize", "--delegate"]
QPIPE = [sys.executable, "-m", "qpipe"]
NPUS = [*(f"ethos-u55-{macs}" for macs in (32, 64, 128, 256)), "ethos-u85-128", "ethos-u85-256"]

KWS = """
import torch
from safetensors.torch import load_file
import sys; sys.path.insert(0, {folder!r})
from model import DsCnn
ModelUnderTest, ModelInputs = DsCnn(), (torch.zeros(1, 1, 49, 10),)
ModelUnderTest.load_state_dict(load_file({folder!r} + "/weights.safetensors"))
"""
MOBILENET = """
import torch, torchvision
ModelUnderTest, ModelInputs = torchvision.models.mobilenet_v2(), (torch.zeros(1, 3, 96, 96),)
ModelUnderTest.load_state_dict(torch.load("weights.pt"))
"""
STACK = """
import torch
torch.manual_seed(0)
layers = [layer for _ in range({depth}) for layer in (torch.nn.Conv2d(8, 8, 3, padding=1), torch.nn.ReLU())]
ModelUnderTest, ModelInputs = torch.nn.Sequential(*layers), (torch.zeros(1, 8, 32, 32),)
"""


@dataclass
class Cost:
    seconds: float
    megabytes: float


def measure(command, folder):
    """The whole process's time, and the peak resident memory of the largest process under it."""
    environment = os.environ | {"QPIPE_CACHE_DIR": str(folder / "cache")}
    started, peak = time.perf_counter(), 0
    with (
        (folder / "log").open("w") as log,
        psutil.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log) as run,
    ):
        while True:
            try:
                status = run.wait(0.1)
                break
            except psutil.TimeoutExpired:
                peak = max(peak, _largest(run))
    assert status == 0, (folder / "log").read_text()[-2000:]
    return Cost(time.perf_counter() - started, peak / 1024)


def _largest(process):
    try:
        statuses = [Path(f"/proc/{x.pid}/status").read_text() for x in (process, *process.children(recursive=True))]
    except (OSError, psutil.Error):
        return 0
    return max(int(status.partition("VmHWM:")[2].partition("kB")[0] or 0) for status in statuses)


def median(costs):
    return Cost(statistics.median(x.seconds for x in costs), statistics.median(x.megabytes for x in costs))


def project(folder, model, samples, evaluation):
    """Both tools get the same model file and the same folder of calibration samples."""
    (folder / "calibration").mkdir(parents=True)
    for index, sample in enumerate(samples):
        torch.save(torch.as_tensor(sample).clone(), folder / "calibration" / f"{index:04d}.pt")
    (folder / "network.py").write_text(model)
    spec = {"qpipe": 1, "model": "network.py", "data": {"calibration": "calibration", "evaluation": evaluation}}
    (folder / "spec.yaml").write_text(yaml.safe_dump(spec | {"target": TARGET}))
    return folder


def keyword_spotter(folder, kws):
    samples = np.load(kws / "calibration.npz")["mfcc"][:, None]
    return project(
        folder, KWS.format(folder=str(kws)), samples, {"path": str(kws / "evaluation.npz"), "labels": "label"}
    )


def mobilenet(folder):
    project(folder, MOBILENET, pictures(96, 32, seed=1), "evaluation.npy")
    torch.save(mobilenet_v2(96)[0].state_dict(), folder / "weights.pt")
    np.save(folder / "evaluation.npy", torch.cat(list(pictures(96, 16, seed=2))))
    return folder


def upstream(folder, target=TARGET):
    return measure([*UPSTREAM, "-m", "network.py", "-t", target, "--calibration_data", "calibration"], folder)


def cold(folder, *arguments):
    shutil.rmtree(folder / "cache", ignore_errors=True)
    return measure([*QPIPE, *arguments], folder)


def builds(folders, runs):
    print("| Model | Build | qpipe, s | Upstream, s | Ratio | qpipe, MB | Upstream, MB |\n" + "|---" * 7 + "|")
    changes = {
        "Nothing changed": [],
        "Only a threshold": ["--set", "checks.quantization-error.warning_db=15"],
        "Only the MAC count": ["--set", "target=ethos-u55-256"],
    }
    for name, folder in folders.items():
        rounds = [
            [
                upstream(folder),
                cold(folder, "build", "spec.yaml"),
                *(measure([*QPIPE, "build", "spec.yaml", *change], folder) for change in changes.values()),
            ]
            for _ in range(runs)
        ]
        theirs, *ours = map(median, zip(*rounds, strict=True))
        for label, cost in zip(["Cold cache", *changes], ours, strict=True):
            memory = f"{cost.megabytes:.0f} | {theirs.megabytes:.0f}" if cost is ours[0] else " | "
            times = f"{cost.seconds:.2f} | {theirs.seconds:.1f} | {cost.seconds / theirs.seconds:.3f}"
            print(f"| {name} | {label} | {times} | {memory} |", flush=True)


def sweep(folder, runs):
    """Upstream's script has no flag for Vela's --optimise, so it builds each NPU twice."""
    axes = {"target.name": NPUS, "target.optimise": ["performance", "size"]}
    (folder / "sweep.yaml").write_text(yaml.safe_dump({"qpipe": 1, "base": "spec.yaml", "axes": axes}))
    theirs = sum(upstream(folder, target).seconds for target in NPUS * 2)
    rounds = [
        [cold(folder, "sweep", "sweep.yaml"), measure([*QPIPE, "sweep", "sweep.yaml"], folder)] for _ in range(runs)
    ]
    print("| Sweep of 12 | qpipe, s | 12 runs of upstream, s | Ratio |\n|---|---|---|---|")
    for label, cost in zip(("Cold cache", "Again"), map(median, zip(*rounds, strict=True)), strict=True):
        print(f"| {label} | {cost.seconds:.2f} | {theirs:.0f} | 1/{theirs / cost.seconds:.1f} |", flush=True)


def scaling(root):
    print("| Layers | Samples | s | MB |\n|---|---|---|---|")
    for depth, count in ((8, 100), (80, 100), (8, 1000)):
        samples = torch.randn(count, 1, 8, 32, 32, generator=torch.manual_seed(0))
        folder = project(root / f"stack-{depth}-{count}", STACK.format(depth=depth), samples, "calibration")
        cost = cold(folder, "build", "spec.yaml")
        print(f"| {depth} | {count} | {cost.seconds:.1f} | {cost.megabytes:.0f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kws", type=lambda text: Path(text).absolute())
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", choices=["builds", "sweep", "scaling"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        kws = keyword_spotter(Path(name, "kws"), options.kws)
        if options.only in (None, "builds"):
            builds({"Keyword spotter": kws, "MobileNetV2, 96 px": mobilenet(Path(name, "mobilenet"))}, options.runs)
        if options.only in (None, "sweep"):
            sweep(kws, options.runs)
        if options.only in (None, "scaling"):
            scaling(Path(name))


if __name__ == "__main__":
    main()

"""Time qpipe beside ExecuTorch's own Arm compiler script, and print Markdown tables of the ratios.

Usage: python benchmarks/speed.py KWS [--runs N] [--only builds|sweep|large|scaling]

KWS is a folder with the keyword spotter: model.py, weights.safetensors and calibration.npz.
"""

import argparse
import functools
import json
import os
import select
import shutil
import statistics
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import psutil
import torch
import yaml
from networks import mobilenet_v2, pictures

TARGET = "ethos-u55-128"
UPSTREAM = [sys.executable, "-m", "executorch.backends.arm.scripts.aot_arm_compiler", "--quantize", "--delegate"]
QPIPE = [sys.executable, "-m", "qpipe"]
HERMETIC = "model.hermetic=true"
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
LARGE = """
import torch
torch.manual_seed(0)
layers = [layer for _ in range(12) for layer in (torch.nn.Linear(2048, 2048), torch.nn.ReLU())]
ModelUnderTest, ModelInputs = torch.nn.Sequential(*layers), (torch.zeros(1, 2048),)
"""


@dataclass
class Cost:
    seconds: float
    megabytes: float


def measure(command, folder, **variables):
    """The whole process's time, and the peak resident memory of the largest process under it."""
    environment = os.environ | {"QPIPE_CACHE_DIR": str(folder / "cache")} | variables
    started, peak = time.perf_counter(), 0
    with (
        (folder / "log").open("w") as log,
        psutil.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log) as run,
    ):
        ended = os.pidfd_open(run.pid)
        while not select.select([ended], [], [], 0.1)[0]:
            peak = max(peak, _largest(run))
        seconds = time.perf_counter() - started
        os.close(ended)
    assert run.returncode == 0, (folder / "log").read_text()[-2000:]
    return Cost(seconds, peak / 1024)


def _largest(process):
    try:
        statuses = [Path(f"/proc/{x.pid}/status").read_text() for x in (process, *process.children(recursive=True))]
    except (OSError, psutil.Error):
        return 0
    return max(int(status.partition("VmHWM:")[2].partition("kB")[0] or 0) for status in statuses)


def median(costs):
    return Cost(statistics.median(x.seconds for x in costs), statistics.median(x.megabytes for x in costs))


def mean(costs):
    return Cost(statistics.mean(x.seconds for x in costs), max(x.megabytes for x in costs))


def project(folder, model, samples, depends=()):
    """Both tools get the same model file and the same folder of calibration samples, on which qpipe also verifies."""
    (folder / "calibration").mkdir(parents=True)
    for index, sample in enumerate(samples):
        torch.save(torch.as_tensor(sample).clone(), folder / "calibration" / f"{index:04d}.pt")
    (folder / "network.py").write_text(model)
    source = {"source": "network.py", "depends": list(map(str, depends))}
    spec = {"qpipe": 1, "model": source, "data": {"calibration": "calibration"}, "target": TARGET}
    (folder / "spec.yaml").write_text(yaml.safe_dump(spec))
    return folder


def keyword_spotter(folder, kws):
    samples = np.load(kws / "calibration.npz")["mfcc"][:, None]
    return project(folder, KWS.format(folder=str(kws)), samples, [kws / "model.py", kws / "weights.safetensors"])


def mobilenet(folder):
    project(folder, MOBILENET, pictures(96, 32, seed=1), ["weights.pt"])
    torch.save(mobilenet_v2(96)[0].state_dict(), folder / "weights.pt")
    return folder


def upstream(folder, target=TARGET):
    return measure([*UPSTREAM, "-m", "network.py", "-t", target, "--calibration_data", "calibration"], folder)


def forget(folder):
    for name in ("cache", "build"):
        shutil.rmtree(folder / name, ignore_errors=True)


def cold(folder, *settings, **variables):
    forget(folder)
    return build(folder, *settings, **variables)


def build(folder, *settings, **variables):
    flags = (word for setting in settings for word in ("--set", setting))
    return measure([*QPIPE, "build", "spec.yaml", *flags], folder, **variables)


def report(folder):
    return json.loads((folder / "build" / "spec" / "report.json").read_text())


def stages_run(folder):
    return [stage["name"] for stage in report(folder)["stages"] if not stage["cached"]]


def cold_and_verified(folder):
    cost = cold(folder)
    assert "npu-mismatch" in [check["name"] for check in report(folder)["checks"] if check["status"] == "passed"]
    return cost


def unchanged(folder):
    """The model's code runs, and is seen to give the same."""
    costs = []
    for _ in range(3):
        costs.append(build(folder))
        assert stages_run(folder) == ["export"]
    return mean(costs)


def unchanged_and_hermetic(folder):
    """One is too short to time. Their mean keeps the machine's slow spells in, as a long run of upstream does."""
    build(folder, HERMETIC)
    costs = []
    for _ in range(10):
        costs.append(build(folder, HERMETIC))
        assert not stages_run(folder)
    return mean(costs)


def after_a_comment(folder):
    (folder / "network.py").write_text("# A comment.\n" + (folder / "network.py").read_text())
    cost = build(folder)
    assert stages_run(folder) == ["export"]
    return cost


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextmanager
def served(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(QuietHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def from_a_remote(folder, *settings):
    build(folder, *settings)
    with tempfile.TemporaryDirectory() as shared, served(shared) as url:
        measure([*QPIPE, "cache", "push"], folder, QPIPE_REMOTE_CACHE=shared)
        cost = cold(folder, *settings, QPIPE_REMOTE_CACHE=url)
    assert stages_run(folder) == ([] if HERMETIC in settings else ["export"])
    return cost


BUILDS = {
    "Cold cache": cold_and_verified,
    "Nothing changed": unchanged,
    "Nothing changed, with `hermetic`": unchanged_and_hermetic,
    "A comment in the model's file": after_a_comment,
    "Only the MAC count": lambda folder: build(folder, "target=ethos-u55-256"),
    "From a remote cache": from_a_remote,
    "From a remote cache, with `hermetic`": lambda folder: from_a_remote(folder, HERMETIC),
}


def builds(folders, runs):
    print("| Model | Build | qpipe, s | Upstream, s | Ratio | qpipe, MB | Upstream, MB |\n" + "|---" * 7 + "|")
    for name, folder in folders.items():
        rounds = [[run(folder) for run in (upstream, *BUILDS.values())] for _ in range(runs)]
        theirs, *ours = map(median, zip(*rounds, strict=True))
        for label, cost in zip(BUILDS, ours, strict=True):
            memory = f"{cost.megabytes:.0f} | {theirs.megabytes:.0f}" if cost is ours[0] else " | "
            times = f"{cost.seconds:.2f} | {theirs.seconds:.1f} | {cost.seconds / theirs.seconds:.3f}"
            print(f"| {name} | {label} | {times} | {memory} |", flush=True)


def whole_sweep(folder):
    """A sweep exits 0 if any trial passes, and one that crashes early would flatter the time."""
    cost = measure([*QPIPE, "sweep", "sweep.yaml", "--out", "build/sweep"], folder)
    trials = json.loads((folder / "build" / "sweep" / "results.json").read_text())["trials"]
    assert {trial["status"] for trial in trials} == {"passed"}
    return cost


def sweep(folder, runs):
    """Upstream's script has no flag for Vela's --optimise, so it builds each NPU twice."""
    axes = {"target.name": NPUS, "target.optimise": ["performance", "size"]}
    (folder / "sweep.yaml").write_text(yaml.safe_dump({"qpipe": 1, "base": "spec.yaml", "axes": axes}))
    theirs = sum(upstream(folder, target).seconds for target in NPUS * 2)
    rounds = []
    for _ in range(runs):
        forget(folder)
        rounds.append([whole_sweep(folder), whole_sweep(folder)])
    print("| Sweep of 12 | qpipe, s | 12 runs of upstream, s | Ratio |\n|---|---|---|---|")
    for label, cost in zip(("Cold cache", "Again"), map(median, zip(*rounds, strict=True)), strict=True):
        print(f"| {label} | {cost.seconds:.2f} | {theirs:.0f} | 1/{theirs / cost.seconds:.1f} |", flush=True)


def large(kws, root, runs):
    """Both are hermetic, and fully cached. The output folder is removed, so that the array has to be written."""

    def cached(folder):
        shutil.rmtree(folder / "build", ignore_errors=True)
        cost = build(folder, "outputs=[c-array]", "target=cortex-m55", HERMETIC)
        return cost, stages_run(folder)

    def again(folder):
        _, *later = (cached(folder) for _ in range(runs + 1))
        assert not any(stages for _, stages in later)
        return median([cost for cost, _ in later])

    samples = torch.randn(16, 1, 2048, generator=torch.manual_seed(0))
    small, big = again(kws), again(project(root / "large", LARGE, samples))
    print("| Cached, with `c-array` | s | Ratio | MB |\n|---|---|---|---|")
    for label, cost in (("Keyword spotter", small), ("50 million parameters", big)):
        print(
            f"| {label} | {cost.seconds:.2f} | {cost.seconds / small.seconds:.1f} | {cost.megabytes:.0f} |", flush=True
        )


def scaling(root):
    print("| Layers | Samples | s | MB |\n|---|---|---|---|")
    for depth, count in ((8, 100), (80, 100), (8, 1000)):
        samples = torch.randn(count, 1, 8, 32, 32, generator=torch.manual_seed(0))
        folder = project(root / f"stack-{depth}-{count}", STACK.format(depth=depth), samples)
        cost = cold(folder)
        print(f"| {depth} | {count} | {cost.seconds:.1f} | {cost.megabytes:.0f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kws", type=lambda text: Path(text).absolute())
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", choices=["builds", "sweep", "large", "scaling"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        kws = keyword_spotter(Path(name, "kws"), options.kws)
        if options.only in (None, "builds"):
            builds({"Keyword spotter": kws, "MobileNetV2, 96 px": mobilenet(Path(name, "mobilenet"))}, options.runs)
        if options.only in (None, "sweep"):
            sweep(kws, options.runs)
        if options.only in (None, "large"):
            large(kws, Path(name), options.runs)
        if options.only in (None, "scaling"):
            scaling(Path(name))


if __name__ == "__main__":
    main()

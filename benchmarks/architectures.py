"""Build real architectures with default settings, and print a Markdown table of what came out.

Usage: python benchmarks/architectures.py [NETWORK...]
"""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import yaml

import qpipe

NETWORKS = Path(__file__).with_name("networks.py").absolute()
SIZES = {
    "mobilenet_v2": 96,
    "mobilenet_v3_small": 96,
    "resnet18": 224,
    "unet": 32,
    "densenet_block": 32,
    "mobilevit_xxs": 64,
    "small_vit": 8,
}
TARGETS = ("ethos-u85-256", "cortex-m55")


def write_spec(network, target, folder):
    def data(count, seed):
        source = "digits" if network == "small_vit" else "pictures"
        return {"source": f"{NETWORKS}:{source}", "args": {"size": SIZES[network], "count": count, "seed": seed}}

    spec = {
        "qpipe": 1,
        "model": {"source": f"{NETWORKS}:{network}", "args": {"size": SIZES[network]}},
        "data": {"calibration": data(32, 1), "evaluation": data(8, 2)},
        "target": target,
    }
    (file := Path(folder, f"{network}.yaml")).write_text(yaml.safe_dump(spec))
    return file


def row(network, target):
    start = f"| {network}, {SIZES[network]} px | {target} "
    with tempfile.TemporaryDirectory() as folder:
        try:
            report = qpipe.build(write_spec(network, target, folder), out=Path(folder, "out"))
        except qpipe.QpipeError as error:
            return f"{start}| {error.message} | | | | | |"
    for finding in report.findings:
        print(network, target, finding.check, finding.message, finding.why, sep=": ", file=sys.stderr)
    metrics = {name: value for name, value in report.metrics.items() if value is not None}
    fallbacks = sorted({x.origin.op for x in report.findings if x.check == "cpu-fallback" and x.origin})
    warnings = sorted({x.check for x in report.findings} - {"cpu-fallback"})
    decibels = [metrics.get(name, 0) for name in ("sqnr_db", "lowering_sqnr_db")]
    cells = [
        ", ".join([report.status, *warnings]),
        metrics.get("delegates"),
        metrics.get("cpu_operators"),
        ", ".join(fallbacks) or "none",
        *("exact" if value >= 200 else f"{value:.1f}" for value in decibels),
    ]
    return start + "".join(f"| {cell} " for cell in cells) + "|"


if __name__ == "__main__":
    print("| Network | Target | Result | Delegates | CPU operators | In float | dB to float | dB to quantized |")
    print("|---" * 8 + "|")
    builds = [(network, target) for network in sys.argv[1:] or SIZES for target in TARGETS]
    with ThreadPoolExecutor(2) as threads:
        for line in threads.map(row, *zip(*builds, strict=True)):
            print(line, flush=True)

"""Build pretrained networks with nothing said of precision, beside their 8-bit builds, and print a Markdown table.

Usage: python benchmarks/pretrained.py [NETWORK...]
"""

import json
import sys
import tempfile
from pathlib import Path

import yaml
from speed import QPIPE, measure

NETWORKS = Path(__file__).with_name("networks.py").absolute()
U55, U85 = "ethos-u55-128", "ethos-u85-256"
BUILDS = {
    "mobilenet_v3": ("mobilenet_v3", 160, U55),
    "efficientnet_b0": ("efficientnet_b0", 160, U55),
    "convnext_atto": ("convnext_atto", 160, U85),
    "deit_tiny": ("deit_tiny", 224, U85),
    "mobilevit_xxs": ("mobilevit_xxs", 128, U85),
    "small_swin": ("small_swin", 128, U85),
    "standalone": ("mobilenet_v3", 160, {"name": "cortex-m55", "runtime": "standalone"}),
}
INT8 = {"quantizer": "a8w8", "checks": {"quantization-error": "warning", "lowering-mismatch": "warning"}}
"""With this it goes through all stages, however inaccurate it is."""


def cold_build(network, size, target, **keys):
    def data(count, seed):
        return {"source": f"{NETWORKS}:pictures", "args": {"size": size, "count": count, "seed": seed}}

    spec = {
        "qpipe": 1,
        "model": {"source": f"{NETWORKS}:{network}", "args": {"size": size}},
        "data": {"calibration": data(32, 1), "evaluation": data(16, 2)},
        "target": target,
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.yaml").write_text(yaml.safe_dump(spec | keys))
        cost = measure([*QPIPE, "build", "model.yaml", "--out", "out"], Path(folder))
        return json.loads(Path(folder, "out", "report.json").read_text()), cost


def figures(report):
    metrics = report["metrics"]
    return f"{metrics['sqnr_db']:.1f}", f"{(metrics['npu_cycles'] or metrics['cpu_cycles']) / 1e6:.2f}"


def row(name):
    (narrow, plain), (report, cost) = cold_build(*BUILDS[name], **INT8), cold_build(*BUILDS[name])
    best = report["precision"] and report["precision"]["best"]
    cells = [
        name,
        *figures(narrow),
        *figures(report),
        ("all" if best["is_uniform"] else best["wide_tensors"]) if best else 0,
        ", ".join(sorted({x["check"] for x in report["findings"]})) or "none",
        f"{cost.seconds / plain.seconds:.2f} ({cost.seconds:.0f} s)",
        f"{cost.megabytes / 1024:.2f}",
    ]
    return "".join(f"| {cell} " for cell in cells) + "|"


if __name__ == "__main__":
    print("| Network | a8w8, dB | M cycles | Default, dB | M cycles | 16-bit tensors | Findings | Time ratio | GiB |")
    print("|---" * 9 + "|")
    for name in sys.argv[1:] or BUILDS:
        print(row(name), flush=True)

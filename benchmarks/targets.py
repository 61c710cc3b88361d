"""Build the keyword spotter for each kind of target, and print a Markdown table of what came out.

Usage: python benchmarks/targets.py KWS

KWS is the folder that speed.py takes.
"""

import sys
import tempfile
from pathlib import Path

import yaml

import qpipe

TARGETS = (
    *("ethos-u55-128", "ethos-u65-256", "ethos-u85-256"),
    *("cortex-m55", "cortex-m4", "cortex-m0plus"),
    *("tosa-1.0+int", "vgf", "xnnpack"),
)
BUILDS = [
    *((target, "auto") for target in TARGETS),
    ("ethos-u55-128", "none"),
    ("ethos-u55-128", {"disable": ["fold-padding"]}),
]
COLUMNS = {
    "Top-1": ("top1", ".4f"),
    "dB to float": ("sqnr_db", ".1f"),
    "Delegates": ("delegates", "d"),
    "CPU operators": ("cpu_operators", "d"),
    "Cycles": ("npu_cycles", ","),
}


def row(kws, target, fixes):
    spec = {
        "qpipe": 1,
        "model": {
            "source": f"{kws / 'model.py'}:DsCnn",
            "weights": str(kws / "weights.safetensors"),
            "inputs": [{"name": "mfcc", "shape": [1, 1, 49, 10]}],
        },
        "data": {
            "calibration": str(kws / "calibration.npz"),
            "evaluation": {"path": str(kws / "evaluation.npz"), "labels": "label"},
        },
        "target": target,
        "fixes": fixes,
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "spec.yaml").write_text(yaml.safe_dump(spec))
        report = qpipe.build(Path(folder, "spec.yaml"), out=Path(folder, "out"))
    result = ", ".join([report.status, *sorted({finding.check for finding in report.findings})])
    figures = [(report.metrics.get(name), style) for name, style in COLUMNS.values()]
    cells = [target, fixes, result, *("" if value is None else format(value, style) for value, style in figures)]
    return "".join(f"| {cell} " for cell in cells) + "|"


if __name__ == "__main__":
    headings = ["Target", "Fixes", "Result", *COLUMNS]
    print("".join(f"| {heading} " for heading in headings) + "|\n" + "|---" * len(headings) + "|")
    for target, fixes in BUILDS:
        print(row(Path(sys.argv[1]).absolute(), target, fixes), flush=True)

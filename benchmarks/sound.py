"""Build a front end for sound by itself and with a network, and print Markdown tables.

Usage: python -m benchmarks.sound
"""

import tempfile
from contextlib import chdir

import numpy as np

from tests.listening import listening, on_new_sounds, worst_loud_band
from tests.standalone.support import M0, M4, M55, standalone

FIGURES = ("instructions", "flash_bytes", "total_ram_bytes")
WITHOUT_THE_KERNEL = {"disable": ["spectrogram"]}


def print_row(*cells):
    print("".join(f"| {cell} " for cell in cells) + "|", flush=True)


def frames():
    print("| Model | Core | Instructions | Flash | RAM |\n" + "|---" * 5 + "|")
    for name, args in (("one_frame", {}), ("streaming", {"has_network": False})):
        for core in (M0, M4, M55):
            own, plain = (
                listening(name, standalone(core), args, fixes=x).metrics for x in ("auto", WITHOUT_THE_KERNEL)
            )
            print_row(name, core, *(f"{own[key]:,} ({own[key] / plain[key]:.2f})" for key in FIGURES))


def clips():
    print("\n| Target | Runtime | Findings | Worst band | dB | RAM |\n" + "|---" * 6 + "|")
    for name in (M0, M4, M55, "ethos-u55-128"):
        for runtime in ("executorch", "standalone"):
            report = listening("spotter", {"name": name, "runtime": runtime}, {"length": 4000})
            (_, wanted), (_, got) = on_new_sounds(report, "spotter", length=4000)
            error = np.format_float_positional(worst_loud_band(wanted, got, -2), 1, fractional=False)
            figures = error, f"{report.metrics['sqnr_db']:.1f}", f"{report.metrics['total_ram_bytes']:,}"
            print_row(name, runtime, ", ".join(x.check for x in report.findings) or "none", *figures)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        frames()
        clips()

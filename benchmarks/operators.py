"""Build ExecuTorch's own operator tests with default settings, and count what came out for each operator.

Usage: python -m benchmarks.operators RESULTS [--sample N] [--seed N] [--only REGEX] [--target NAME] [--failed]

The tests are those of `executorch.backends.test.suite.operators`, which are read from the installed wheel. Each result
is appended to the file RESULTS, and a run skips the builds that the file has. `--failed` repeats those that were not
right. `--sample 0` only prints the table.
"""

import argparse
import functools
import importlib
import json
import pkgutil
import random
import re
import tempfile
import time
import unittest
from collections import Counter, defaultdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import yaml
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import qpipe
from qpipe.outputs.finished import infer
from qpipe.pipeline.session import Session

SUITE = "executorch.backends.test.suite.operators"
TARGETS = {
    "u55": "ethos-u55-128",
    "m55": "cortex-m55",
    "standalone": {"name": "cortex-m55", "runtime": "standalone"},
}
OUTCOMES = ("right", "flagged", "refused", "wrong", "crashed")
SAMPLES = {"calibration": 64, "evaluation": 16, "judging": 16}
LEAST_DECIBELS = 17
"""qpipe warns under 20 dB on its own samples, and these are others."""
LEAST_EQUAL_INDICES = 0.8


class Flat(torch.nn.Module):
    """Takes and gives plain tensors, where a test's module has tuples of them or other arguments."""

    def __init__(self, inner, arguments):
        super().__init__()
        leaves, self.structure = tree_flatten(arguments)
        self.inner, self.others = inner, [None if torch.is_tensor(x) else [x] for x in leaves]

    def forward(self, *tensors):
        given = iter(tensors)
        leaves = [other[0] if other else next(given) for other in self.others]
        return tuple(tree_leaves(self.inner(*tree_unflatten(leaves, self.structure))))


def recorded(test, seed):
    """Runs a test such as `abs.test_abs_shapes`, and gives each module and inputs that it would have lowered."""
    operator, name = test.split(".")
    function, found = getattr(importlib.import_module(f"{SUITE}.test_{operator}"), name), []

    def record(module, inputs, **_):
        found.append((Flat(module, inputs).eval(), tuple(filter(torch.is_tensor, tree_leaves(inputs)))))

    runner = SimpleNamespace(_flow=SimpleNamespace(quantize=False), lower_and_run_model=record)
    torch.manual_seed(seed)
    try:
        function(runner, *[torch.float32] * (function.__code__.co_argcount - 1))
    except unittest.SkipTest:
        return []
    return found


def model(case, seed=0):
    test, _, index = case.rpartition(".")
    return recorded(test, seed)[int(index)]


def results_of(module, inputs):
    with torch.no_grad():
        return module(*(x.clone() for x in inputs))


def is_on_finite_floats(module, inputs):
    """Indices and masks may come along, but the reals are float32, and neither they nor the results are infinite."""
    try:
        reals = [x for x in (*inputs, *results_of(module, inputs)) if x.is_floating_point()]
    except (RuntimeError, IndexError, ValueError):  # the suite skips what PyTorch itself refuses
        return False
    return bool(reals) and all(x.dtype == torch.float32 and x.numel() and x.isfinite().all() for x in reals)


@functools.cache
def cases():
    """Names each call of each test, as `abs.test_abs_shapes.2`."""
    files = [x.name for x in pkgutil.iter_modules(importlib.import_module(SUITE).__path__)]
    names = ((file, name) for file in files for name in vars(importlib.import_module(f"{SUITE}.{file}")))
    tests = [f"{file.removeprefix('test_')}.{name}" for file, name in names if name.startswith("test_")]
    return [
        f"{test}.{index}"
        for test in sorted(tests)
        for index, call in enumerate(recorded(test, 0))
        if is_on_finite_floats(*call)
    ]


def samples(case, count):
    """Runs the test with other seeds. Reals that it writes out are drawn from their range, and indices stay."""
    (_, examples), rng = model(case), torch.Generator().manual_seed(0)

    def varied(x, example):
        if not x.is_floating_point() or not torch.equal(x, example):
            return x.detach()
        low, high = (x.min(), x.max()) if x.min() < x.max() else (x.min() / 2, 1.5 * x.max() if x.any() else 1)
        return low + (high - low) * torch.rand(x.shape, generator=rng)

    return [tuple(map(varied, model(case, seed)[1], examples)) for seed in range(1, count + 1)]


def stacked(rows):
    return [np.stack(column) for column in zip(*rows, strict=True)]


def judged(expected, actual):
    """Tells whether an output is near enough to the float module's, and how near."""
    actual = actual.reshape(expected.shape)
    if expected.dtype.kind != "f":
        equal = np.mean(expected == actual)
        return equal >= LEAST_EQUAL_INDICES, f"{equal:.0%} equal"
    signal, noise = (np.square(x, dtype=float).sum() + 1e-30 for x in (expected, expected - actual))
    decibels = 10 * np.log10(signal / noise)
    return decibels >= LEAST_DECIBELS or noise <= 1e-30, f"{decibels:.1f} dB"


def write_project(case, target, folder):
    """Writes a spec and its data, and gives the results that the program should have for `judging.npz`."""
    drawn = samples(case, sum(SAMPLES.values()))
    for name, count in SAMPLES.items():
        rows, drawn = drawn[:count], drawn[count:]
        np.savez(folder / f"{name}.npz", *stacked(rows))
    module, inputs = model(case)
    torch.export.save(torch.export.export(module, tuple(x.detach().clone() for x in inputs)), folder / "model.pt2")
    spec = {
        "qpipe": 1,
        "name": "model",
        "model": {"source": "model.pt2"},
        "data": {"calibration": "calibration.npz", "evaluation": "evaluation.npz"},
        "target": TARGETS[target],
    }
    (folder / "spec.yaml").write_text(yaml.safe_dump(spec))
    return stacked(results_of(module, row) for row in rows)


def outcome(case, target, folder):
    """Gives one of `OUTCOMES`, and what there is to say of it."""
    expected = write_project(case, target, folder)
    try:
        report = qpipe.build(folder / "spec.yaml", out=folder / "out")
        findings = "; ".join(f"{x.check}: {x.message}" for x in report.findings)
        if not report.passed:
            return "refused", findings
        with Session() as session:
            program = Path(report.pte.path if report.pte else report.folder)
            actual = infer(program, folder / "judging.npz", None, False, session).outputs.values()
    except qpipe.UsageError as error:
        return "refused", error.message
    except Exception as error:
        return "crashed", f"{type(error).__name__}: {error}"
    verdicts, figures = zip(*map(judged, expected, actual), strict=True)
    is_flagged = any(x.check in ("quantization-error", "saturation") for x in report.findings)
    return "right" if all(verdicts) else "flagged" if is_flagged else "wrong", "; ".join([*figures, findings])


def read(file):
    """Gives the last result of each build."""
    records = map(json.loads, file.read_text().splitlines() if file.exists() else [])
    return {(x["case"], x["target"]): x["outcome"] for x in records}


def print_table(results):
    """Prints a row for each operator of which some build was not right, and one for them all."""
    counts = defaultdict(Counter)
    for (case, target), found in sorted(results.items()):
        for row in (case.partition(".")[0], "All"):
            counts[row, target][found] += 1
    print("| Operator | Target |" + "".join(f" {x.capitalize()} |" for x in OUTCOMES))
    print("|---" * (2 + len(OUTCOMES)) + "|")
    for (row, target), count in sorted(counts.items(), key=lambda item: item[0][0] == "All"):
        if row == "All" or count["right"] < count.total():
            print(f"| {row} | {target} |" + "".join(f" {count[x]} |" for x in OUTCOMES))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("results", type=Path)
    parser.add_argument("--sample", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="sample from the cases whose names match")
    parser.add_argument("--target", action="append", choices=TARGETS)
    parser.add_argument("--failed", action="store_true")
    options = parser.parse_args()
    known = read(options.results)
    matching = [case for case in cases() if re.match(options.only, case)] if options.sample else []
    for case in random.Random(options.seed).sample(matching, len(matching))[: options.sample]:
        for target in options.target or TARGETS:
            if known.get((case, target)) not in (OUTCOMES[1:] if options.failed else [None]):
                continue
            with tempfile.TemporaryDirectory() as folder:
                start, (found, detail) = time.monotonic(), outcome(case, target, Path(folder))
            seconds = round(time.monotonic() - start, 1)
            record = {"case": case, "target": target, "outcome": found, "detail": detail, "seconds": seconds}
            with options.results.open("a") as file:
                print(json.dumps(record), file=file)
    print_table(read(options.results))


if __name__ == "__main__":
    main()

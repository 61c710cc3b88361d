"""Hold real networks' command streams to their graphs on six NPUs, and time the interpreter beside the reference model.

Usage: python benchmarks/streams.py TINY [--only exactness|speed]

TINY has a folder for each of MLPerf Tiny's models, with a spec of the folder's name.
"""

import argparse
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import architectures
import numpy as np
from threadpoolctl import threadpool_limits

import qpipe
from qpipe.fixes.catalog import catalog
from qpipe.worker.backends.ethos_u.interpreter import Interpreter
from qpipe.worker.backends.ethos_u.interpreter.blob import Blob
from qpipe.worker.backends.ethos_u.vela.comparison import random_cases
from qpipe.worker.backends.tosa import reference_model
from qpipe.worker.backends.tosa.graph import Graph
from qpipe.worker.pte.file import Pte

NPUS = ("u55-32", "u55-128", "u65-512", "u85-128", "u85-256", "u85-2048")
TIMED = ("kws", "mobilenet_v2")
SAMPLES = 20


def build(spec, npu, folder):
    return qpipe.build(spec, out=folder / f"{spec.stem}-{npu}", set={"target": f"ethos-{npu}"})


def verdict(spec, npu, folder):
    try:
        report = build(spec, npu, folder)
    except qpipe.QpipeError as error:
        return error.message
    outcome = next(check for check in report.checks if check.name == "npu-mismatch")
    if outcome.status != "passed":
        return f"{outcome.status}: {outcome.reason}"
    repairs = [fix.name for fix in report.fixes if catalog()[fix.name].point == "vela"]
    return ", ".join(["exact", *repairs])


def exactness(specs, folder):
    print(f"| Network | {' | '.join(NPUS)} |\n" + "|---" * (1 + len(NPUS)) + "|")
    with ThreadPoolExecutor(2) as threads:
        # The largest come last in the table, and start first.
        rows = {x: threads.submit(lambda x=x: [verdict(x, npu, folder) for npu in NPUS]) for x in reversed(specs)}
        all_exact = True
        for spec, row in ((spec, rows[spec].result()) for spec in specs):
            print(f"| {spec.stem} | {' | '.join(row)} |", flush=True)
            all_exact &= all(cell.startswith("exact") for cell in row)
    return all_exact


def timed(function, *arguments):
    started = time.perf_counter()
    return function(*arguments), 1000 * (time.perf_counter() - started)


def speed(specs, folder):
    print("| Network | NPU | Planning, ms | Interpreter, ms | Reference model, ms | Ratio |\n" + "|---" * 6 + "|")
    for spec, npu in ((spec, npu) for spec in specs if spec.stem in TIMED for npu in ("u55-128", "u85-256")):
        file = Path(build(spec, npu, folder).pte.path)
        pte, graph = Pte(file.read_bytes()), (file.parent / "delegates" / "0.tosa").read_bytes()
        (delegate,) = pte.delegates
        interpreter, planning = timed(Interpreter, Blob.read(pte.payload(delegate)))
        times = []
        with threadpool_limits(1):  # the reference model has one thread
            for case in random_cases(Graph.read(graph).main, SAMPLES):
                ours, our_time = timed(interpreter.run, [x[None] for x in case])
                theirs, their_time = timed(reference_model.run, graph, case)
                assert np.array_equal(ours[0][0], theirs[0])
                times.append((our_time, their_time))
        ours, theirs = map(statistics.median, zip(*times, strict=True))
        print(f"| {spec.stem} | {npu} | {planning:.0f} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tiny", type=Path)
    parser.add_argument("--only", choices=["exactness", "speed"])
    options = parser.parse_args()
    if not (specs := [x for x in sorted(options.tiny.glob("*/*.yaml")) if x.stem == x.parent.name]):
        parser.error("the folder has no NAME/NAME.yaml")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        specs += [architectures.write_spec(network, "ethos-u55-128", folder) for network in architectures.SIZES]
        all_exact = options.only == "speed" or exactness(specs, folder)
        if options.only != "exactness":
            speed(specs, folder)
    sys.exit(int(not all_exact))


if __name__ == "__main__":
    main()

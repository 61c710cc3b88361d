"""Compile random TOSA graphs, check each stream against its graph and the NPU's order, and count the repairs.

Usage: python -m benchmarks.hunt FIRST END

Each graph that needs the search, or that nothing repairs, is listed by its seed: it may show a new kind of fault.
"""

import argparse
import contextlib
import io
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tests.npu.support import repaired, trials
from tests.zoo import random_tosa

SEARCHED, WRONG = "Wrong, and repaired by the search", "Wrong, and not repaired"
EARLY = "Exact on the interpreter, and repaired by `block-dependency`"


def verdict(seed):
    drawn = random_tosa.draw(seed)
    family, asked = drawn.target.split("-")[1], trials(drawn.graph, drawn.flags)
    if not len(asked.expected):
        return family, "No result on any input, by TOSA's rules"
    with contextlib.redirect_stdout(io.StringIO()):
        if (is_exact := asked.is_exact([])) is None:
            return family, "Refused by Vela"
        outcome = repaired(asked, drawn.target)
    if outcome.fault():
        return family, WRONG
    if is_exact:
        return family, EARLY if outcome.edits else "Exact"
    return family, SEARCHED if "equivalent-form" in outcome.repairs else "Wrong, and repaired by a named fix"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", type=int, nargs=2)
    seeds, counts = range(*parser.parse_args().seeds), Counter()
    with ProcessPoolExecutor() as processes:
        for seed, (family, result) in zip(seeds, processes.map(verdict, seeds), strict=True):
            counts[family, result] += 1
            if result in (SEARCHED, WRONG):
                print(f"seed {seed}: {result}", file=sys.stderr)
    print("| Stream | U55 | U65 | U85 |\n|---|---|---|---|")
    for result in sorted({result for _, result in counts} | {WRONG}):
        print(f"| {result} | {' | '.join(f'{counts[family, result]:,}' for family in random_tosa.FAMILIES)} |")


if __name__ == "__main__":
    main()

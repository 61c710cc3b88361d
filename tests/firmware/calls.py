"""Make any sequence of calls through a build's C interface."""

from pathlib import Path

import numpy as np

from tests.firmware.toolchain import run_on_the_host

MAIN = """\
#include <stdio.h>
#include "{name}_api.h"

static float values[1 << 14];
#define SET(set, count) if (fread(values, sizeof(float), count, given) != count) return 1; set(values)
#define GET(get, count) get(values); fwrite(values, sizeof(float), count, got)

int main(void) {{
  FILE *given = fopen("inputs.bin", "rb"), *got = fopen("outputs.bin", "wb"), *calls = fopen("calls.bin", "rb");
  if ({name}_init() || {name}_self_test()) return 2;
  for (int call; (call = fgetc(calls)) != EOF;) {{
    switch (call) {{
{cases}
    }}
  }}
  return fclose(given) || fclose(got);
}}
"""


def called_from_c(report, calls):
    """All that the calls give, in a row. Each is a method and its first inputs; None is the interface's own reset."""
    kinds = list(dict.fromkeys((name, len(inputs)) for name, inputs in calls))
    cases = (f"case {index}: {_call(report, *kind)} break;" for index, kind in enumerate(kinds))
    Path("main.c").write_text(MAIN.format(name=report.name, cases="\n".join(cases)))
    Path("calls.bin").write_bytes(bytes(kinds.index((name, len(inputs))) for name, inputs in calls))
    Path("inputs.bin").write_bytes(b"".join(np.asarray(x, np.float32).tobytes() for _, given in calls for x in given))
    run_on_the_host("main.c", Path(report.folder), report.name)
    return np.fromfile("outputs.bin", np.float32)


def _call(report, method, given):
    if method is None:
        return f"if ({report.name}_reset()) return 3;"
    symbol = report.name if method == "forward" else f"{report.name}_{method}"
    outputs = range(len(report.methods.get(method, report).outputs))
    sets = (f"SET({symbol}_set_input_{at}, {symbol.upper()}_INPUT_{at}_ELEMENTS);" for at in range(given))
    gets = (f"GET({symbol}_get_output_{at}, {symbol.upper()}_OUTPUT_{at}_ELEMENTS);" for at in outputs)
    return " ".join([*sets, f"if ({symbol}_run()) return 3;", *gets])

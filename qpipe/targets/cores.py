"""Lists the Cortex-M cores, which run a program by themselves or beside an NPU."""

INSTRUCTION_SETS = ("scalar", "dsp", "mve")
CORES = {
    "cortex-m0": ("scalar",),
    "cortex-m0plus": ("scalar",),
    "cortex-m3": ("scalar",),
    "cortex-m4": ("scalar", "dsp"),
    "cortex-m7": ("scalar", "dsp"),
    "cortex-m23": ("scalar",),
    "cortex-m33": ("scalar", "dsp"),
    "cortex-m35p": ("scalar", "dsp"),
    "cortex-m55": ("scalar", "dsp", "mve"),
    "cortex-m85": ("scalar", "dsp", "mve"),
}
"""Each core can use these instruction sets, of which the last is the default."""

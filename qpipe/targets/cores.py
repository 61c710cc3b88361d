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
"""The instruction sets that CMSIS-NN can use on each core. The last is the default."""

# ST Nucleo-F401RE.
# The sizes are the whole chip's.
target: {name: cortex-m4, clock: 84MHz}
checks:
  budget: {flash: 512KiB, total_ram: 96KiB}

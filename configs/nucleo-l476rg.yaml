# ST Nucleo-L476RG.
# The RAM is the main block. The chip's other 32 KiB do not adjoin it.
target: {name: cortex-m4, clock: 80MHz}
checks:
  budget: {flash: 1MiB, total_ram: 96KiB}

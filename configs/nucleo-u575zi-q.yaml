# ST Nucleo-U575ZI-Q.
# The RAM is the main block, with ECC off.
target: {name: cortex-m33, clock: 160MHz}
checks:
  budget: {flash: 2MiB, total_ram: 768KiB}

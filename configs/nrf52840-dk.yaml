# Nordic nRF52840 DK.
# The sizes are the whole chip's, with no bootloader and no radio stack.
target: {name: cortex-m4, clock: 64MHz}
checks:
  budget: {flash: 1MiB, total_ram: 256KiB}

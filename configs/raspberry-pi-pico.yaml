# Raspberry Pi Pico, with an RP2040.
# The clock and the RAM are the Pico SDK's defaults, without the scratch banks.
target: {name: cortex-m0plus, clock: 125MHz}
checks:
  budget: {flash: 2MiB, total_ram: 256KiB}

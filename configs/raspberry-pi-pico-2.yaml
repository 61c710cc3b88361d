# Raspberry Pi Pico 2, with an RP2350 on its Arm cores.
# The clock and the RAM are the Pico SDK's defaults, without the scratch banks.
target: {name: cortex-m33, clock: 150MHz}
checks:
  budget: {flash: 4MiB, total_ram: 512KiB}

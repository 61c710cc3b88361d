# ST Nucleo-H743ZI.
# The RAM is the AXI SRAM at 0x24000000, the largest block of the chip's 1 MiB. The clock can go up to 480 MHz.
target: {name: cortex-m7, clock: 400MHz}
checks:
  budget: {flash: 2MiB, total_ram: 512KiB}

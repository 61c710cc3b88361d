# Arduino Nano 33 BLE and BLE Sense, with an nRF52840.
# The sizes are those of Arduino's linker script, rounded down. It leaves out the bootloader.
target: {name: cortex-m4, clock: 64MHz}
checks:
  budget: {flash: 959KiB, total_ram: 255KiB}

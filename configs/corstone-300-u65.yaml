# Arm Corstone-300 with an Ethos-U65 of 256 MACs.
target:
  name: ethos-u65-256
  cpu: cortex-m55
  system_config: Ethos_U65_High_End
  memory_mode: Dedicated_Sram_384KB

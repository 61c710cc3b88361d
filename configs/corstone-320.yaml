# Arm Corstone-320: a Cortex-M85 with an Ethos-U85 of 256 MACs.
target:
  name: ethos-u85-256
  cpu: cortex-m85
  system_config: Ethos_U85_SYS_DRAM_Mid
  memory_mode: Dedicated_Sram_384KB

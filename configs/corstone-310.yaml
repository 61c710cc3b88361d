# Arm Corstone-310: a Cortex-M85 with an Ethos-U55 of 256 MACs.
target:
  name: ethos-u55-256
  cpu: cortex-m85
  system_config: Ethos_U55_High_End_Embedded
  memory_mode: Shared_Sram

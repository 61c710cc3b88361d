# Arm Corstone-300: a Cortex-M55 with an Ethos-U55 of 128 MACs.
target:
  name: ethos-u55-128
  cpu: cortex-m55
  system_config: Ethos_U55_High_End_Embedded
  memory_mode: Shared_Sram

# yaml-language-server: $schema=../../schemas/spec.schema.json
extends: ../digits/digits.yaml
name: digits
target: {name: cortex-m4, runtime: standalone, clock: 80MHz}
quantizer: {io: int8}
checks:
  budget: {flash: 12KiB, total_ram: 2KiB, latency: 10ms}
outputs: [html]

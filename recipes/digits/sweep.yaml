# yaml-language-server: $schema=../../schemas/sweep.schema.json
qpipe: 1
name: digits-sweep
base: digits.yaml
axes:
  target.name: [ethos-u55-32, ethos-u55-64, ethos-u55-128, ethos-u55-256]
  quantizer.scheme: [a8w4, a8w8, a16w8]
objectives: {sqnr_db: max, npu_cycles: min}

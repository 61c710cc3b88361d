qpipe: 1
base: spec.yaml
axes:
  target.name: [ethos-u55-32, ethos-u55-128]
  outputs: [[]]
objectives: {npu_cycles: min}

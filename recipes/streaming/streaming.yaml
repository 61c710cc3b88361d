# yaml-language-server: $schema=../../schemas/spec.schema.json
qpipe: 1
model:
  source: model.py:Suppressor
  weights: weights.safetensors
  inputs: [{name: frame, shape: [1, 24]}]
methods:
  reset: {}
data:
  calibration: calibration.npy # 4 sequences of 100 frames
  evaluation: evaluation.npy # one of 1,000
target: cortex-m4
quantizer: {io: int8}
outputs: [c-api]

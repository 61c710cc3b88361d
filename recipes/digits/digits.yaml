# yaml-language-server: $schema=../../schemas/spec.schema.json
qpipe: 1
model:
  source: model.py:Digits
  weights: weights.safetensors
  inputs: [{name: image, shape: [1, 1, 8, 8]}]
data:
  calibration: calibration.npz
  evaluation: {path: evaluation.npz, labels: label}
target: ethos-u55-128
checks:
  accuracy: {max_drop: 0.01}

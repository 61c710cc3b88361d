# yaml-language-server: $schema=../../schemas/spec.schema.json
qpipe: 1
model:
  source: model.py:Detector
  weights: weights.safetensors
  inputs: [{name: picture, shape: [1, 3, 48, 48]}]
data:
  calibration: {source: scenes.py:pictures, args: {count: 64, seed: 1}}
  evaluation: {source: scenes.py:pictures, args: {count: 32, seed: 2}}
target: {name: cortex-m4, runtime: standalone, clock: 80MHz}
interface:
  inputs:
    picture: {dtype: uint8, layout: channels-last, mean: 0, std: 1}
checks:
  budget: {flash: 32KiB, total_ram: 16KiB, latency: 25ms}

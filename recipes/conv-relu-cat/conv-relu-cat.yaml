# yaml-language-server: $schema=../../schemas/spec.schema.json
qpipe: 1
model:
  source: model.py:Skip
  inputs: [{shape: [1, 4, 8, 8]}]
data:
  calibration: {source: model.py:samples, args: {seed: 1}}
  evaluation: {source: model.py:samples, args: {seed: 2}}
target: ethos-u55-128

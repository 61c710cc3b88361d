# yaml-language-server: $schema=../../schemas/spec.schema.json
qpipe: 1
model:
  source: model.py:softmax
  inputs: [{shape: [2, 2]}]
data:
  calibration: {source: model.py:samples, args: {seed: 1}}
  evaluation: {source: model.py:samples, args: {seed: 2}}
target: ethos-u55-128

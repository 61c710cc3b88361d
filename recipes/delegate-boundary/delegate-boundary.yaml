# yaml-language-server: $schema=../../schemas/spec.schema.json
qpipe: 1
model:
  source: model.py:Rolled
  inputs: [{shape: [1, 4, 8]}]
data:
  calibration: {source: model.py:samples, args: {seed: 1}}
  evaluation: {source: model.py:samples, args: {seed: 2}}
target: tosa-1.0+int+fp

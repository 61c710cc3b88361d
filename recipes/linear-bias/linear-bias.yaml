# yaml-language-server: $schema=../../schemas/spec.schema.json
qpipe: 1
model:
  source: model.py:classifier
  inputs: [{shape: [1, 64]}]
data:
  calibration: {source: model.py:samples, args: {seed: 1}}
  evaluation: {source: model.py:samples, args: {seed: 2}}
target: cortex-m55

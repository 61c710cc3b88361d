# yaml-language-server: $schema=../../schemas/spec.schema.json
qpipe: 1
model:
  source: model.py:Window
  inputs: [{name: frame, shape: [1, 4]}, {name: history, shape: [1, 12]}]
data:
  calibration: {source: model.py:samples, args: {seed: 1}}
  evaluation: {source: model.py:samples, args: {seed: 2}}
target: ethos-u55-128
quantizer: {io: int8}
checks:
  state: {allow_untied: true}  # the report is about ports that have scales of their own

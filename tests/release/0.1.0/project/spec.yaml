qpipe: 1
name: net
extends: preset:corstone-300
model:
  source: model.py:Net
  inputs: [{name: image, shape: [1, 2, 4, 4]}]
data:
  calibration: {source: "model.py:samples", args: {count: 17}}
  evaluation: {source: "model.py:samples", args: {count: 4, start: 5}}
quantizer: {observer: minmax, io: int8}
fixes:
  enable: ["passes.py:halve_by_multiplying", "passes.py:Census"]
  disable: [large-mask]
checks:
  budget: {pte: 64k}
outputs: [c-array, junit]

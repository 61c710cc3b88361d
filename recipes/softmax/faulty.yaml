# Calibrated on samples unlike the real ones, for firmware that links the kernel that the float model would need.
extends: softmax.yaml
data:
  calibration: {args: {spread: 0.2}}
checks:
  quantization-error: warning
  missing-kernels: {available: ["aten::_softmax.out"]}

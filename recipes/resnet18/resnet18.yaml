# yaml-language-server: $schema=../../schemas/spec.schema.json
qpipe: 1
model: timm:resnet18.a1_in1k  # its weights, input size and preprocessing come from timm
data:
  calibration: photos
target: ethos-u85-256  # or --set target=xnnpack
quantizer:
  io: int8
checks:
  budget: {pte: 16MiB}

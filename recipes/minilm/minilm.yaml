# yaml-language-server: $schema=../../schemas/spec.schema.json
qpipe: 1
model:
  source: model.py:Encoder
  inputs: [{name: ids, shape: [1, {name: tokens, min: 1, max: 128}], dtype: int64}]
data:
  evaluation: {source: model.py:tokens, args: {file: sentences.txt}}
target: xnnpack
quantizer: {scheme: dynamic}
checks:
  # For unit vectors, a cosine of 0.99 is 17 dB.
  quantization-error: {warning_db: 20, error_db: 17}
  budget: {pte: 25MiB}

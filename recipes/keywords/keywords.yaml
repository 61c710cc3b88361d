# yaml-language-server: $schema=../../schemas/spec.schema.json
qpipe: 1
model:
  source: model.py:Spotter
  weights: weights.safetensors
  inputs: [{name: pcm, shape: [1, 8000], dtype: int16}]
data:
  calibration: {source: speech.py:clips, args: {count: 64, seed: 1}}
  evaluation: {path: sounds, labels: folders, sample_rate: 16000}
target: {name: cortex-m4, runtime: standalone, clock: 80MHz}
checks:
  budget: {flash: 48KiB, total_ram: 20KiB, latency: 25ms}

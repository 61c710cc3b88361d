qpipe: 1
name: net
model:
  source: /tmp/project/model.py:Net
  inputs:
  - name: image
    shape:
    - 1
    - 2
    - 4
    - 4
data:
  calibration:
    source: /tmp/project/model.py:samples
    args:
      count: 17
  evaluation:
    source: /tmp/project/model.py:samples
    args:
      count: 4
      start: 5
target:
  name: ethos-u55-128
  cpu: cortex-m55
  system_config: Ethos_U55_High_End_Embedded
  memory_mode: Shared_Sram
quantizer:
  observer: minmax
  io: int8
fixes:
  enable:
  - /tmp/project/passes.py:halve_by_multiplying
  - /tmp/project/passes.py:Census
  disable:
  - large-mask
checks:
  budget:
    pte: '64k'
outputs: []

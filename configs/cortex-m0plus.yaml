# A plain Cortex-M0+. It has no FPU, so inputs and outputs are int8.
target: {name: cortex-m0plus, isa: scalar}
quantizer: {io: int8}

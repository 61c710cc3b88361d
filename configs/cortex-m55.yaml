# A plain Cortex-M55, with CMSIS-NN's Helium kernels.
target: {name: cortex-m55, isa: mve}

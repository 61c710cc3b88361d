# A plain Cortex-M4, with CMSIS-NN's DSP kernels.
target: {name: cortex-m4, isa: dsp}

"""Optimizations of the graph of CMSIS-NN's kernels."""

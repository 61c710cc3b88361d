"""Quantization, whatever the backend: what to quantize how, the ranges, and the program's inputs and outputs."""

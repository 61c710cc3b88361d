"""Rewrites of the calls that CMSIS-NN's C code gets wrong."""

"""Writes the portable kernels, in C99.

A kernel is one nest of loops over its result. The body may begin with an anchor, such as a convolution's window, from
a template. The elementwise operators that were fused with it follow, a line each.
"""

"""Quantizes a graph for any backend: the plan, the ranges, the weights, and the program's inputs and outputs."""

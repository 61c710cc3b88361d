"""Repairs of Vela's faults, on a partition's TOSA graph."""

"""Other forms of a partition's TOSA graph."""

"""Read and rewrite the bytes of a .pte."""

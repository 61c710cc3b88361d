"""Build many variants of a spec, and find the best."""

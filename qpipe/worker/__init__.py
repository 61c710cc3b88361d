"""The child process: the only package that imports torch."""

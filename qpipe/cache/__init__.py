"""Caches each step's files under a key that is computed from the step's inputs."""

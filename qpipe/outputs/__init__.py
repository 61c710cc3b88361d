"""Writes what a build leaves on disk: the output folder, the lock file, and C for firmware."""

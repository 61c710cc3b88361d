"""Deals with this machine: child processes, cores, the C++ shim, and what is installed."""

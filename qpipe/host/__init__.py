"""This machine: the worker's process, the C++ shim, Vulkan, and what is installed."""

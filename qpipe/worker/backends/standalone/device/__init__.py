"""Links a program for a Cortex-M, runs that machine code on an emulator, and estimates its cycles."""

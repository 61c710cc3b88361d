"""Runs the worker as a process: its server, its failures, and the user's code in it."""

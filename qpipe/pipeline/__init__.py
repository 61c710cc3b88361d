"""Turns a spec into jobs, runs them through the cache, and has the checks judge their results."""

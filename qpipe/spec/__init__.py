"""Reads a spec from YAML, resolves `extends`, and validates it against the data model."""

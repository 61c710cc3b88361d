"""The spec: YAML with positions, `extends`, the data model, and the table of targets."""

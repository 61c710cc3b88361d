"""Vela, and what holds it to its graph: running it, comparing its streams, and finding forms that it gets right."""

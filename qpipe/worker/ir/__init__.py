"""FX graphs: reading, rewriting and running them, and where their nodes came from."""

"""TOSA graphs as data: reading, rewriting, and running them on the reference model. Nothing here needs torch."""

"""Generates parts of the manual from the code: `qpipe explain`, the reference pages, and the schemas."""

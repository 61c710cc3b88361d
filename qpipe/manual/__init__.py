"""The parts of the manual that come from the code: `qpipe explain`, the reference pages, and the schemas."""

"""The manager, and the built-in passes by kind, one to a file. Their order is in `qpipe.fixes.order`."""

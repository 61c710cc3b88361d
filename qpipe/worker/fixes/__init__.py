"""The built-in fixes, one to a file. `qpipe.fixes.catalog` finds them."""

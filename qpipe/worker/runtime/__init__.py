"""Runs a serialized program on the runtime in the ExecuTorch wheel."""

"""Contains the patches of torch and ExecuTorch, and wraps private names of theirs."""

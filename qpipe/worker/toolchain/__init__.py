"""All that reaches into torch and ExecuTorch beyond their public names."""

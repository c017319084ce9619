"""What scores a model, a command or a Python function, and what its scores depend on."""

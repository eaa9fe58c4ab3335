"""InfiniOps inside PyTorch and transformers. Only `hooks` and `imports` work without torch."""

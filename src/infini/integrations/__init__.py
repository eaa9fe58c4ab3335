"""InfiniOps inside PyTorch and transformers. Every module here needs torch."""

"""Integrations with PyTorch, transformers and vLLM.

Only `hooks` and `imports` work without torch.
"""

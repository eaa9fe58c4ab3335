"""A platform plugin that runs vLLM on our CPU kernels. `_infini_vllm.py` is its entry point."""

"""Reads models from files: the Hub, configurations, weights and tokenizers. None is trusted."""

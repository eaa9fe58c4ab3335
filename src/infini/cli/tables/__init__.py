"""What `infini bench` prints. Each function measures, says its lines, and returns its figures."""

from collections.abc import Callable

Say = Callable[[str], None]
ROUNDS, MODEL_ROUNDS = 9, 3
MEASURES = ("prefill", "decode", "batched_decode", "deep_decode", "accuracy", "python_share")
"""What `--model` can measure."""

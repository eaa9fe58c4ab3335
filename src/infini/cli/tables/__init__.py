"""What `infini bench` prints. Each function measures, says its lines, and returns its figures."""

from collections.abc import Callable

Say = Callable[[str], None]
ROUNDS, MODEL_ROUNDS = 9, 3

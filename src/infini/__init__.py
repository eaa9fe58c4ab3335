"""Operators for neural-network inference. The operators themselves are in `infini.ops`."""

from infini import ops
from infini.core.threads import get_num_threads, set_num_threads

__all__ = ["get_num_threads", "ops", "set_num_threads"]

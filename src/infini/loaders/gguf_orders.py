"""The rows and columns that llama.cpp's converter moves.

An order has the file's index for each of ours, and is `None` where the two agree.
"""

import numpy as np

from infini.models.config import Config
from infini.models.weights import Array


def row_order(config: Config, role: str, rows: int) -> Array | None:
    if role in ("q", "k") and config.traits.gguf_interleaves:
        # A file keeps the two channels of a rotary pair next to each other, and we keep them half
        # a head apart.
        return np.arange(rows).reshape(-1, config.head_size // 2, 2).swapaxes(1, 2).ravel()
    if role in ("recurrent_qkv", "recurrent_gate", "conv"):
        return _value_heads(config, config.recurrence.head_size, rows)
    if role in ("beta", "dt", "decay_rate", "dt_bias"):
        return _value_heads(config, 1, rows)
    return None


def column_order(config: Config, role: str) -> Array | None:
    sizes = config.recurrence
    return _value_heads(config, sizes.head_size, sizes.values) if role == "recurrent_out" else None


def _value_heads(config: Config, size: int, count: int) -> Array | None:
    """For `count` indices that end with `size` for each head of the delta rule.

    A file has the first value head of every key head, then the second, and so on. We keep those of
    one key head together.
    """
    sizes = config.recurrence
    if config.traits.recurrence != "delta_rule" or sizes.key_heads in (1, sizes.heads):
        return None
    keys, values = np.split(np.arange(count), [count - sizes.heads * size])
    return np.append(keys, values.reshape(-1, sizes.key_heads, size).swapaxes(0, 1))

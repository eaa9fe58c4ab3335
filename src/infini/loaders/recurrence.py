"""Reads which layers are recurrent, and their sizes, from either kind of file."""

import math
from collections.abc import Callable

from infini.loaders.fields import MAX_HEAD_SIZE, Fields
from infini.models.architectures import Architecture
from infini.models.config import Recurrence

_IS_RECURRENT = {
    "linear_attention": True,
    "full_attention": False,
    "mamba": True,
    "attention": False,
}
_MAX_CONV_WIDTH = 16
_INFINITIES = (math.inf, {"__float__": "Infinity"})


def read_recurrence(options: Fields, traits: Architecture, layers: int, hidden: int) -> Recurrence:
    if not traits.recurrence:
        return Recurrence()
    options.unset("layers_block_type")
    if (kinds := options.get("layer_types")) is None:
        key = "full_attention_interval"
        recurrent = _between(options.size(key) if key in options.values else layers + 1, layers)
    else:
        is_valid = isinstance(kinds, list) and len(kinds) == layers
        is_valid = is_valid and all(str(kind) in _IS_RECURRENT for kind in kinds)
        options.require(
            is_valid, "layer_types", "linear_attention or full_attention for each layer"
        )
        recurrent = frozenset(n for n, kind in enumerate(kinds) if _IS_RECURRENT[kind])
    if not recurrent:
        return Recurrence()
    if traits.recurrence == "mamba2":
        return _mamba2(options, recurrent, hidden)
    heads = options.size("linear_num_value_heads")
    return Recurrence(
        recurrent,
        heads,
        options.size("linear_value_head_dim", most=MAX_HEAD_SIZE),
        _divisor(options, "linear_num_key_heads", heads, "value heads"),
        options.size("linear_key_head_dim", most=MAX_HEAD_SIZE),
        options.size("linear_conv_kernel_dim", most=_MAX_CONV_WIDTH),
    )


def _mamba2(options: Fields, recurrent: frozenset[int], hidden: int) -> Recurrence:
    # transformers applies a limit to a prompt and not to the tokens that follow it.
    is_unlimited = options.get("time_step_limit") in (None, *([0, end] for end in _INFINITIES))
    options.require(is_unlimited, "time_step_limit", "to be from 0 to infinity")
    values = hidden * options.size("mamba_expand")
    heads = _divisor(options, "mamba_n_heads", values, "channels of 'hidden_size' * 'mamba_expand'")
    if options.get("mamba_d_head") != "auto":
        rule = f"{values // heads}, which is 'hidden_size' * 'mamba_expand' / 'mamba_n_heads'"
        options.require(options.get("mamba_d_head") == values // heads, "mamba_d_head", rule)
    return Recurrence(
        recurrent,
        heads,
        values // heads,
        _divisor(options, "mamba_n_groups", heads, "heads"),
        options.size("mamba_d_state", most=MAX_HEAD_SIZE),
        options.size("mamba_d_conv", most=_MAX_CONV_WIDTH),
    )


def read_gguf_recurrence(
    fields: Fields, key: Callable[[str], str], traits: Architecture, kv_heads: list[int]
) -> Recurrence:
    """`kv_heads` has a count for each layer, and none for the blocks that follow the layers."""
    if not traits.recurrence:
        return Recurrence()
    recurrent = frozenset(n for n, count in enumerate(kv_heads) if not count)
    if traits.recurrence == "delta_rule":
        recurrent = _between(fields.size(key("full_attention_interval"), 4), len(kv_heads))
        if fields.get(name := key("attention.recurrent_layers")) is not None:
            flags = fields.for_each(name, fields.size(key("block_count")), 0)
            recurrent = frozenset(n for n in range(len(kv_heads)) if flags[n])
    names = ("inner_size", "time_step_rank", "group_count", "state_size", "conv_kernel")
    values, heads, key_heads, key_size, width = (key(f"ssm.{name}") for name in names)
    if not recurrent:
        return Recurrence()
    count = _divisor(fields, heads, fields.size(values), "channels")
    return Recurrence(
        recurrent,
        count,
        fields.size(values) // count,
        _divisor(fields, key_heads, count, "heads"),
        fields.size(key_size, most=MAX_HEAD_SIZE),
        fields.size(width, most=_MAX_CONV_WIDTH),
    )


def _between(interval: int, layers: int) -> frozenset[int]:
    """All layers but the last of every `interval`."""
    return frozenset(n for n in range(layers) if (n + 1) % interval)


def _divisor(fields: Fields, key: str, count: int, things: str) -> int:
    fields.require(count % fields.size(key) == 0, key, f"to divide the {count} {things}")
    return fields.size(key)

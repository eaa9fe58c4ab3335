"""Describes the KV caches to the attention kernel.

A cache may be quantised, and each key may be stored as several pieces of channels.
"""

import math
from typing import Any

from infini.backends.triton.attention.chip import Chip
from infini.backends.triton.attention.tiling import Tiling, uses_warpgroups
from infini.contracts.attention_problem import Attention
from infini.core import dtypes
from infini.core.tensor import Tensor

_LOAD_BYTES = 16
_NATIVE_FROM = {dtypes.float8_e4m3fn: 89, dtypes.int8: 90}
"""The lowest compute capability at which Triton converts each dtype exactly and in vectors."""


def contents(problem: Attention, tiling: Tiling, chip: Chip) -> dict[str, Any]:
    """Returns the arguments of `flash.attend` that describe the caches."""
    split = problem.split_keys
    k, v = split.transpose(3, 4) if split else problem.k, problem.v
    if problem.key_scales:
        k, v = k.reinterpret(dtypes.int8), v.reinterpret(dtypes.int8)
    cos_sin = problem.key_bias and problem.rotary_table
    k_scale = None if problem.key_bias else _single(problem.key_scales)
    v_scale = _single(problem.value_scales)
    has_runs = split and v.strides[1] == 1
    return {
        "k": stored(k),
        "v": stored(v),
        "piece_stride": split.strides[3] if split else 0,
        "k_scale": k_scale,
        "v_scale": v_scale,
        "k_scales": None if k_scale else problem.key_scales,
        "v_scales": None if v_scale else problem.value_scales,
        "bias": problem.key_bias,
        "cos_sin": cos_sin,
        "positions": cos_sin.shape[0] if cos_sin else 0,
        "PIECE": split and split.shape[4],
        "RUN": math.gcd(v.shape[1], tiling.keys, _LOAD_BYTES // v.dtype.size) if has_runs else 1,
        "K_ALIGN": _alignment(split or k),
        "V_ALIGN": _alignment(v),
        "FORMAT": problem.key_scales and problem.k.dtype.name,
        "NATIVE": chip.capability >= _NATIVE_FROM.get(problem.k.dtype, math.inf),
        # With 128 rows or more, each warp has its own rows and needs every key.
        "DECODES_ONCE": tiling.rows >= 128 and not uses_warpgroups(problem, tiling, chip),
        # Codes are decoded to float16 first. The product can use that float16 directly if the cache
        # has a single scale, which is applied after the loop.
        "V_DTYPE": dtypes.float16 if v_scale and problem.q.dtype.size == 2 else problem.q.dtype,
    }


def stored(tensor: Tensor) -> Tensor:
    """Returns the tensor with its batch axis cut to one entry if that axis has stride 0.

    Packed sequences have such an axis. Counting their elements once per sequence could select
    64-bit offsets when 32 bits are enough.
    """
    return tensor if tensor.strides[0] else tensor.narrow(0, 0, min(tensor.shape[0], 1))


def _single(scales: Tensor | None) -> Tensor | None:
    """Returns the scale if the whole cache shares one, or else `None`.

    The kernel applies such a scale outside its loop.
    """
    return scales.view((1,), (1,)) if scales and scales.size and not any(scales.strides) else None


def _alignment(cache: Tensor) -> int:
    """Returns the alignment of the cache's outer strides, in elements.

    This is the size of a 128-bit load if all those strides are multiples of it, and otherwise 1.
    """
    elements = _LOAD_BYTES // cache.dtype.size
    return 1 if any(stride % elements for stride in cache.strides[:-1]) else elements

"""Calls whose result the documentation leaves open. They are only checked for stray accesses."""

import numpy as np
from ml_dtypes import finfo

from infini.contracts.kv_cache import FLOAT8_CACHES
from infini.core import dtypes
from tests.properties.drawing import dtype_of


def _cast_overflows(input, out, **others):
    if not dtype_of(input).is_float or dtype_of(out) not in dtypes.INTEGERS:
        return False
    values, limits = np.trunc(input.astype(np.float64)), np.iinfo(out.dtype)
    return not ((values >= limits.min) & (values < limits.max + 1.0)).all()


def _fill_overflows(value, out, **others):
    return isinstance(value, np.ndarray) and _cast_overflows(value, out)


def _shares_a_slot(slot_mapping, **others):
    slots = slot_mapping[slot_mapping >= 0]
    return len(np.unique(slots)) < len(slots)


def _saturates(key, value, k_scale=None, v_scale=None, kv_cache_dtype="auto", **others):
    """There the native slot and the reference are documented to differ. NaN has many bytes."""
    float8 = FLOAT8_CACHES.get(kv_cache_dtype)
    return float8 and not all(
        (
            abs(x.astype(np.float64) / scale.astype(np.float64).item())
            <= float(finfo(float8.numpy).max)
        ).all()
        for x, scale in ((key, k_scale), (value, v_scale))
    )


def _attends_to_infinity(**given):
    """NaN in a query has a stated result. In a masked key, or as an infinite score, it has none."""
    for name, value in given.items():
        if type(value) is float and not abs(value) < 1e38:
            return True
        is_floats = isinstance(value, np.ndarray) and dtype_of(value).is_float
        if is_floats and name not in ("out", "softmax_lse"):
            sizes = abs(value.astype(np.float32))
            is_beyond = sizes > (1 if name.startswith("rotary") else 1e38)
            if name in ("attn_mask", "sinks"):  # In these, -inf only hides a key.
                is_beyond = value == np.inf
            if is_beyond.any() or (name not in ("q", "query") and np.isnan(sizes).any()):
                return True
    return False


def _scores_underflow(logits):
    """Scores that are subnormal in float32 have few digits, and each slot ties other ones."""
    values = logits.astype(np.float64)
    gaps = values.max(-1, keepdims=True, initial=-np.inf) - values
    return ((gaps > 87) & (gaps < 105)).any()


def _ranks_subnormals(logits, **others):
    """They are flushed, and so tie with 0."""
    sizes = abs(logits.astype(np.float64))
    return logits.dtype != np.float64 and ((sizes > 0) & (sizes < 2.0**-126)).any()


UNSPECIFIED = {
    "random_sample_infinilm": _ranks_subnormals,
    "sample_tokens": _ranks_subnormals,
    "top_k_top_p_sample_infinilm": _ranks_subnormals,
    "top_k_top_p_sampler": _ranks_subnormals,
    "top_k_top_p_sampling_from_logits": _ranks_subnormals,
    "flash_attn_varlen_func": _attends_to_infinity,
    "flash_attn_with_kvcache": _attends_to_infinity,
    "paged_attention": _attends_to_infinity,
    "paged_attention_infinilm": _attends_to_infinity,
    "paged_attention_prefill_infinilm": _attends_to_infinity,
    "scaled_dot_product_attention": _attends_to_infinity,
    "topk_softmax": lambda gating_output, **others: _scores_underflow(gating_output),
    "topksoftmax_infinilm": lambda input, **others: _scores_underflow(input),
    # BLAS may scale an operand instead of the sum, and then adds infinities of both signs.
    "gemm": lambda alpha=None, **others: abs(alpha or 0) > 1e38,
    "cast": _cast_overflows,
    "fill": _fill_overflows,
    "paged_caching_infinilm": _shares_a_slot,
    "moe_wna16_gemm": lambda input, b_scales, **others: (
        np.isinf(input).any() or np.isinf(b_scales).any()
    ),
    "reshape_and_cache": lambda **given: _shares_a_slot(**given) or _saturates(**given),
    "reshape_and_cache_flash": lambda **given: _shares_a_slot(**given) or _saturates(**given),
    "quantize_and_cache": _shares_a_slot,
}

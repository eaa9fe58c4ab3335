"""Writing keys and values into a cache."""

from collections.abc import Callable
from typing import Any

from infini.contracts import checks
from infini.core import dtypes
from infini.core.contract import Arguments, Rule, Sharing, Tolerance, contract
from infini.core.errors import Declined
from infini.core.tensor import Tensor

FLOAT8_CACHES = {
    "fp8": dtypes.float8_e4m3fn,
    "fp8_e4m3": dtypes.float8_e4m3fn,
    "fp8_e5m2": dtypes.float8_e5m2,
}
_CACHES = "key_cache: inout, value_cache: inout"
# Saved programs refer to the torch overload of the first form, so it stays even though the second
# accepts the same calls.
_SCALINGS = (
    "k_scale, v_scale, kv_cache_dtype: str",
    "k_scale?, v_scale?, kv_cache_dtype: str = 'auto'",
)
_SLOTS = """
Slot `s` is place `s % block_size` of block `s // block_size`. A negative slot is skipped, as are
tokens beyond the end of `slot_mapping`. If tokens share a slot, slot 0 on CPU keeps the last of
them; elsewhere the result is unspecified. Values may have another head size than keys.
"""
WRITING = """
A cache of float16 or bfloat16 also takes float32 tokens, and rounds each element once.

The caches must not overlap, with one exception for latent attention: the value cache may be a view
of the first channels of each head of the key cache, as `k_cache[..., :512]` is of 576. Then only
the keys are stored, with their scale if they have one, and the values passed are not read.
"""


def check_cache_dtypes(tokens: Tensor, key_cache: Tensor, value_cache: Tensor) -> None:
    """Checks the dtypes of unquantised caches against the tokens that fill or attend to them."""
    are_narrow = key_cache.dtype in dtypes.HALVES and value_cache.dtype in dtypes.HALVES
    is_rounded = tokens.dtype is dtypes.float32 and are_narrow
    checks.same_dtype(key_cache if is_rounded else tokens, key_cache, value_cache)


def declining_mixed_dtypes(cache_name: str, *token_names: str) -> Callable[[Any], None]:
    """Returns a `check_for_providers` that declines a 16-bit cache with tokens of another dtype.

    Providers assume that a cache of floats has the tokens' dtype.
    """

    def check(call: Any) -> None:
        cache = call.arguments[cache_name]
        for tokens in filter(None, map(call.arguments.get, token_names)):
            if cache.dtype.size == 2 and tokens.dtype is not cache.dtype:
                raise Declined(
                    f"`{tokens.name}` is {tokens.dtype} and `{cache_name}` {cache.dtype}"
                )

    return check


def is_latent(keys: Tensor, values: Tensor) -> bool:
    """Whether `values` is `keys[..., :n]` with `n` below the head size, as in latent attention."""
    places = {
        (x.argument.address + x.offset, x.argument.private_format, x.dtype) for x in (keys, values)
    }
    if len(places) > 1 or not values.size or values.shape[-1] >= keys.shape[-1]:
        return False
    steps = zip(values.shape, values.strides, keys.strides, strict=True)
    return all(size == 1 or own == other for size, own, other in steps)


def _values_of(key: Tensor, value: Tensor) -> Tensor:
    return key.narrow(-1, 0, value.shape[-1])


def find_latent(k: Tensor | None, v: Tensor, k_cache: Tensor, v_cache: Tensor) -> Sharing | None:
    if k is None or not is_latent(k_cache, v_cache):
        return None
    return Sharing((k_cache, v_cache), {"v": _values_of(k, v)})


def _find_scaled_latent(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, k_scale: Tensor | None
) -> Sharing | None:
    keys, values = key_cache, value_cache
    # A head's channels are split over two axes here. The values can be a view of the first ones
    # only if all the channels are evenly spaced.
    if keys.rank == 5:
        keys, values = keys.transpose(2, 3), values.transpose(2, 3)
        (pieces, width), (outer, inner) = keys.shape[3:], keys.strides[3:]
        if min(pieces, width) > 1 and outer != width * inner:
            return None
        step = outer if width == 1 else inner
        keys = keys.view((*keys.shape[:3], pieces * width), (*keys.strides[:3], step))
    if not is_latent(keys, values):
        return None
    return Sharing((key_cache, value_cache), {"value": _values_of(key, value), "v_scale": k_scale})


def _find_quantized_latent(key: Tensor, key_cache: Tensor, value_cache: Tensor) -> Sharing | None:
    """Finds a latent cache for `quantize_and_cache`. The values then get the whole key's scale."""
    if not is_latent(key_cache, value_cache):
        return None
    return Sharing((key_cache, value_cache), {"value": key, "value_cache": key_cache})


def _check_new_tokens(key: Tensor, value: Tensor, slot_mapping: Tensor) -> None:
    checks.floats(key)
    checks.same_dtype(key, value)
    checks.rank(key, 3)
    checks.shape(value, (*key.shape[:2], None), like=key)
    checks.rank(slot_mapping, 1)
    rule = f"no more entries than `{key.name}` has tokens, {key.shape[0]}"
    checks.require(slot_mapping.size <= key.shape[0], "slot_mapping", rule, slot_mapping.size)


def check_scaled_cache(cache: Tensor, scale: Tensor | None, scale_name: str, kind: str) -> Tensor:
    """Checks a quantised cache and its scale, and returns the cache as the dtype `kind` names."""
    if scale is None:
        checks.refuse(
            scale_name, f"to be given with the `kv_cache_dtype` {kind!r}", None, TypeError
        )
    dtype = FLOAT8_CACHES.get(kind, dtypes.int8)
    checks.dtype_in(cache, (dtypes.uint8, dtype) if dtype.is_float else (dtype,))
    return cache.reinterpret(dtype)


def check_split_head(key_cache: Tensor, like: Tensor) -> None:
    shape, size = key_cache.shape, like.shape[-1]
    rule = f"axes 2 and 4 that multiply to the head size of `{like.name}`, {size}"
    checks.require(shape[2] * shape[4] == size, "key_cache", rule, f"shape {shape}")


def _check_dtypes(
    key: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    kind: str,
) -> None:
    checks.one_of("kv_cache_dtype", kind, ("auto", *FLOAT8_CACHES))
    checks.floats(k_scale, v_scale)
    if kind == "auto":
        check_cache_dtypes(key, key_cache, value_cache)
        return
    for cache, name, scale in ((key_cache, "k_scale", k_scale), (value_cache, "v_scale", v_scale)):
        check_scaled_cache(cache, scale, name, kind)
        checks.require(
            scale and scale.size == 1, name, "one element", f"shape {scale and scale.shape}"
        )


def _check_token_major(
    key: Tensor, value: Tensor, slot_mapping: Tensor, key_cache: Tensor, value_cache: Tensor
) -> list[Rule]:
    checks.shape(key_cache, (None, None, *key.shape[1:]), like=key)
    checks.shape(value_cache, (*key_cache.shape[:3], value.shape[2]), like=key_cache)
    return _slots_within(slot_mapping, *key_cache.shape[:2])


def _slots_within(slot_mapping: Tensor, blocks: int, block_size: int) -> list[Rule]:
    return [checks.indices(slot_mapping, blocks * block_size, low=checks.ANY_NEGATIVE)]


@contract(
    *(f"key, value, {_CACHES}, slot_mapping, {scaling}" for scaling in _SCALINGS),
    check_for_providers=declining_mixed_dtypes("key_cache", "key"),
    find_sharing=_find_scaled_latent,
)
def reshape_and_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    kv_cache_dtype: str,
) -> list[Rule]:
    """Writes token `t` of `key` and `value`, `[tokens, heads, D]`, to slot `slot_mapping[t]` of
    `key_cache`, `[blocks, heads, D / x, block_size, x]`, and `value_cache`,
    `[blocks, heads, D, block_size]`.

    `kv_cache_dtype` `"auto"` copies, and needs no scales. With `"fp8"` or `"fp8_e4m3"` (both
    are e4m3fn) or `"fp8_e5m2"`, the caches are uint8 or of that type, and get each element divided
    by its scale, a tensor of one element. Slot 0 saturates at the largest finite value, and the
    PyTorch slots use torch's cast.
    """
    _check_new_tokens(key, value, slot_mapping)
    _check_dtypes(key, key_cache, value_cache, k_scale, v_scale, kv_cache_dtype)
    heads = key.shape[1]
    checks.shape(key_cache, (None, heads, None, None, None), like=key)
    check_split_head(key_cache, key)
    blocks, _, _, block_size, _ = key_cache.shape
    checks.shape(value_cache, (blocks, heads, value.shape[2], block_size), like=key_cache)
    return _slots_within(slot_mapping, blocks, block_size)


def _needed_for_float8(kv_cache_dtype: str) -> tuple[str, ...]:
    return ("k_scale", "v_scale", "kv_cache_dtype") if kv_cache_dtype in FLOAT8_CACHES else ()


@contract(
    *(f"key, value, slot_mapping, {scaling}, {_CACHES}" for scaling in _SCALINGS),
    adapter_must_name=_needed_for_float8,
    check_for_providers=declining_mixed_dtypes("key_cache", "key"),
    find_sharing=_find_scaled_latent,
)
def reshape_and_cache_flash(
    key: Tensor,
    value: Tensor,
    slot_mapping: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    kv_cache_dtype: str,
    key_cache: Tensor,
    value_cache: Tensor,
) -> list[Rule]:
    """Copies token `t` of `key` and `value`, `[tokens, heads, D]`, to slot `slot_mapping[t]` of
    the caches, `[blocks, block_size, heads, D]`.

    `kv_cache_dtype` and the scales are as for `reshape_and_cache`. A linked slot declines float8
    unless its adapter names all three.
    """
    _check_new_tokens(key, value, slot_mapping)
    _check_dtypes(key, key_cache, value_cache, k_scale, v_scale, kv_cache_dtype)
    return _check_token_major(key, value, slot_mapping, key_cache, value_cache)


@contract(
    f"key, value, slot_mapping, {_CACHES}, k_scale: inout, v_scale: inout",
    tolerance=Tolerance((2e-7, 0), float64=(2e-7, 0)),
    find_sharing=_find_quantized_latent,
)
def quantize_and_cache(
    key: Tensor,
    value: Tensor,
    slot_mapping: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
) -> list[Rule]:
    """Rounds token `t` of `key` and `value`, `[tokens, heads, D]`, into slot `slot_mapping[t]` of
    int8 caches, `[blocks, block_size, heads, D]`, for `paged_attention`.

    Each head of each token gets a scale of its own, its largest magnitude over 127, in `k_scale` or
    `v_scale`, which are float32 and `[blocks, block_size, heads]`. A NaN or an infinity makes that
    scale NaN.

    As for `reshape_and_cache_flash`, `value_cache` may be the first channels of `key_cache`. Then
    `value` is not read, and both scales get the key's.
    """
    _check_new_tokens(key, value, slot_mapping)
    rules = _check_token_major(key, value, slot_mapping, key_cache, value_cache)
    for cache, scale in ((key_cache, k_scale), (value_cache, v_scale)):
        checks.dtype_in(cache, (dtypes.int8,))
        checks.dtype_in(scale, (dtypes.float32,))
        checks.shape(scale, cache.shape[:3], like=cache)
    return rules


@contract(
    "k, v, slot_mapping, k_cache: inout, v_cache: inout",
    replacement="reshape_and_cache_flash",
    check_for_providers=declining_mixed_dtypes("k_cache", "k"),
    find_sharing=find_latent,
)
def paged_caching_infinilm(
    k: Tensor, v: Tensor, slot_mapping: Tensor, k_cache: Tensor, v_cache: Tensor
) -> list[Rule]:
    """Copies token `t` of `k` and `v`, `[tokens, heads, D]`, to slot `slot_mapping[t]` of the
    caches, `[blocks, heads, block_size, D]`.
    """
    _check_new_tokens(k, v, slot_mapping)
    check_cache_dtypes(k, k_cache, v_cache)
    checks.shape(k_cache, (None, k.shape[1], None, k.shape[2]), like=k)
    checks.shape(v_cache, (*k_cache.shape[:3], v.shape[2]), like=k_cache)
    return _slots_within(slot_mapping, k_cache.shape[0], k_cache.shape[2])


@paged_caching_infinilm.adapts_to(reshape_and_cache_flash)
def _as_token_major(
    k: Tensor, v: Tensor, slot_mapping: Tensor, k_cache: Tensor, v_cache: Tensor
) -> Arguments:
    return {
        "key": k,
        "value": v,
        "slot_mapping": slot_mapping,
        "kv_cache_dtype": "auto",
        "key_cache": k_cache.transpose(1, 2),
        "value_cache": v_cache.transpose(1, 2),
    }


@contract(
    deprecated="k, v, past_kv_lengths, k_cache: inout, v_cache: inout",
    check_for_providers=declining_mixed_dtypes("k_cache", "k"),
    find_sharing=find_latent,
)
def kv_caching_infinilm(
    k: Tensor, v: Tensor, past_kv_lengths: Tensor, k_cache: Tensor, v_cache: Tensor
) -> list[Rule]:
    """Appends `k` and `v`, `[B, heads, S, D]`, to caches of `[B, heads, capacity, D]`.

    `cache[b, :, n : n + S] = source[b]`, where `n = past_kv_lengths[b]`, which is not updated.
    The name is deprecated, but no other operator does the same.
    """
    checks.floats(k)
    checks.same_dtype(k, v)
    check_cache_dtypes(k, k_cache, v_cache)
    checks.rank(k, 4)
    batch, heads, tokens, size = k.shape
    checks.shape(v, (batch, heads, tokens, None), like=k)
    checks.shape(past_kv_lengths, (batch,), like=k)
    checks.shape(k_cache, (batch, heads, None, size), like=k)
    checks.shape(v_cache, (*k_cache.shape[:3], v.shape[3]), like=k_cache)
    spare = k_cache.shape[2] - tokens
    checks.require(spare >= 0, "k_cache", f"room for {tokens} tokens", f"shape {k_cache.shape}")
    return [checks.indices(past_kv_lengths, spare + 1)]


for _operator in (
    reshape_and_cache,
    reshape_and_cache_flash,
    quantize_and_cache,
    paged_caching_infinilm,
):
    _operator.doc += "\n" + _SLOTS.rstrip()
for _operator in (
    reshape_and_cache,
    reshape_and_cache_flash,
    paged_caching_infinilm,
    kv_caching_infinilm,
):
    _operator.doc += "\n" + WRITING.rstrip()

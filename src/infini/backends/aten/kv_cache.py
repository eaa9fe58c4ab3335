"""Writing keys and values into a cache."""

import torch
from torch import Tensor

from infini.backends.aten.formulas import formula, widened
from infini.contracts.kv_cache import FLOAT8_CACHES
from infini.contracts.packed import LARGEST_ACTIVATION_CODE, SMALLEST_ROUNDED
from infini.dispatch.torch_bridge import torch_dtype


def _scatter(slot_mapping: Tensor, *moves: tuple[Tensor, Tensor]) -> None:
    """Copies each source, `[tokens, ...]`, into its cache, `[blocks, block_size, ...]`.

    Tokens with a negative slot are skipped, but filtering them out would wait for the device. So
    they repeat the write of a valid token. If no token is valid they go to slot 0, which is then
    restored.
    """
    blocks, block_size = moves[0][1].shape[:2]
    if not (len(slot_mapping) and blocks and block_size):
        return
    slots = slot_mapping.long()
    highest, stand_in = slots.max(0)
    tokens = torch.where(slots >= 0, torch.arange(len(slots), device=slots.device), stand_in)
    slots = slots[tokens].clamp(min=0)
    places = slots // block_size, slots % block_size
    for source, cache in moves:
        first = cache[0, 0]
        saved = first.clone()
        cache[places] = source.index_select(0, tokens)
        first.copy_(torch.where(highest >= 0, first, saved))


def _as_stored(tokens: Tensor, cache: Tensor, scale: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    if kind == "auto":
        return tokens.to(cache.dtype), cache
    codes = (widened(tokens) / scale.reshape(())).to(torch_dtype(FLOAT8_CACHES[kind]))
    return codes.view(torch.uint8), cache.view(torch.uint8)


@formula(1)
def reshape_and_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
    kv_cache_dtype: str,
) -> None:
    key, key_cache = _as_stored(key, key_cache, k_scale, kv_cache_dtype)
    value, value_cache = _as_stored(value, value_cache, v_scale, kv_cache_dtype)
    key = torch.unflatten(key, 2, (key_cache.shape[2], key_cache.shape[4]))
    _scatter(slot_mapping, (key, key_cache.movedim(3, 1)), (value, value_cache.movedim(3, 1)))


@formula()
def reshape_and_cache_flash(
    key: Tensor,
    value: Tensor,
    slot_mapping: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
    kv_cache_dtype: str,
    key_cache: Tensor,
    value_cache: Tensor,
) -> None:
    keys = _as_stored(key, key_cache, k_scale, kv_cache_dtype)
    _scatter(slot_mapping, keys, _as_stored(value, value_cache, v_scale, kv_cache_dtype))


@formula()
def quantize_and_cache(
    key: Tensor,
    value: Tensor,
    slot_mapping: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
) -> None:
    for tokens, cache, scales in ((key, key_cache, k_scale), (value, value_cache, v_scale)):
        tokens = tokens.float()  # The steps that decide ties are float32, as in slot 0.
        largest = torch.nn.functional.pad(tokens.abs(), (0, 1)).amax(-1)
        top = torch.full_like(largest, LARGEST_ACTIVATION_CODE)
        is_usual = (largest >= SMALLEST_ROUNDED) & largest.isfinite()
        codes = (tokens * (top / largest)[..., None]).where(is_usual[..., None], 0).round()
        scale = largest / top + largest * 0
        _scatter(slot_mapping, (codes.to(cache.dtype), cache), (scale.to(scales.dtype), scales))


@formula()
def kv_caching_infinilm(
    k: Tensor, v: Tensor, past_kv_lengths: Tensor, k_cache: Tensor, v_cache: Tensor
) -> None:
    rows = torch.arange(len(k), device=k.device)[:, None]
    places = past_kv_lengths.long()[:, None] + torch.arange(k.shape[2], device=k.device)
    for source, cache in ((k, k_cache), (v, v_cache)):
        cache.transpose(1, 2)[rows, places] = source.transpose(1, 2).to(cache.dtype)

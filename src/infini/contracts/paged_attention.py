"""Attention over a pool of pages, which may be quantised."""

from typing import Any

from infini.contracts import checks
from infini.contracts.attention_problem import (
    Attention,
    check_head_sizes,
    check_indices,
    checked,
    count_sequences,
    packed,
)
from infini.contracts.flash_attention import TOLERANCE, check_lse, score_fields
from infini.contracts.kv_cache import (
    FLOAT8_CACHES,
    check_cache_dtypes,
    check_scaled_cache,
    check_split_head,
    declining_mixed_dtypes,
)
from infini.core import dtypes
from infini.core.contract import contract
from infini.core.tensor import Tensor

_TENSORS = (
    "q, key_cache, value_cache, cu_seqlens_q, seq_lens, block_table, k_scale?, v_scale?, "
    "k_bias?, cos_sin_cache?, sinks?, alibi_slopes?"
)
_ATTRIBUTES = (
    "kv_cache_dtype: str = 'auto', softmax_scale: float?, causal: bool = True, "
    "window_size: [int] = (-1, -1), softcap: float = 0.0"
)


def _needed_for_drafts(mask: Tensor | None, softmax_lse: Tensor | None) -> list[str]:
    return [tensor.name for tensor in (mask, softmax_lse) if tensor]


@contract(
    f"{_TENSORS}, {_ATTRIBUTES}, out",
    f"{_TENSORS}, mask?, {_ATTRIBUTES}, return_softmax_lse: bool = False, out, softmax_lse: out?",
    implied={"return_softmax_lse": False},
    tolerance=TOLERANCE,
    check_for_providers=declining_mixed_dtypes("key_cache", "q"),
    adapter_must_name=_needed_for_drafts,
)
def paged_attention(**given: Any) -> list[Attention]:
    """Attention of B sequences that lie end to end in `q`, `[Tq, H, D]`, over a paged KV cache.

    `cu_seqlens_q`, `[B + 1]`, has running totals of the query counts; rows of `out` that it leaves
    out are not written. `seq_lens`, `[B]`, has the key counts, new tokens included, and
    `block_table`, `[B, pages]`, each sequence's blocks. The caches are
    `[blocks, block_size, Hkv, D]`. They may also have the layouts of `reshape_and_cache`, whose
    values have to be gathered. Scores, freed pages and a float32 `q` over caches of 16 bits are as
    in `flash_attn_varlen_func`. `softmax_lse`, `[H, Tq]`, goes with `return_softmax_lse`, and is
    what `merge_attn_states` takes.

    `mask` hides some of a sequence's new tokens from others, as a tree of drafts needs. It is
    `[Tq, N]` of bool or uint8, and query `t` does not see new token `j` of its sequence if
    `mask[t, j]` is false. A mask of uint16 is packed as for FlashInfer's `xqa`, with that entry in
    bit `j % 16` of `mask[t, j // 16]`. It hides no older key, and no new token beyond its columns.
    `causal` and the window hide keys as well, and they and ALiBi go by places in the cache, not by
    depths in the tree.

    With a `kv_cache_dtype` of `"int8"`, or of `"fp8"`, `"fp8_e4m3"` or `"fp8_e5m2"` as for
    `reshape_and_cache`, the caches are multiplied by `k_scale` and `v_scale`. Each has one element,
    or is `[blocks, block_size, Hkv]` as `quantize_and_cache` writes it.

    A large bias of the keys' projection, as Qwen2 has, would take up a quantised key's whole range.
    Leave it out of the cache, and pass it as `k_bias`, `[Hkv, D]`. Key `j` of a sequence then gains
    that bias as `rotary_embedding` with `is_neox` turns it by row `j` of `cos_sin_cache`,
    `[positions, D]`.

    `sinks`, `[H]`, is a further score in each head's softmax, of a key whose value is zero. It
    counts in `softmax_lse`.
    """
    q, keys, values, out = (given[name] for name in ("q", "key_cache", "value_cache", "out"))
    starts, kind = given["cu_seqlens_q"], given["kv_cache_dtype"]
    checks.rank(q, 3)
    checks.floats(q, given["sinks"])
    checks.shape(given["sinks"], q.shape[1:2], like=q)
    checks.one_of("kv_cache_dtype", kind, ("auto", "int8", *FLOAT8_CACHES))
    checks.rank(keys, 4, 5)
    checks.rank(values, 4)
    if kind == "auto":
        check_cache_dtypes(q, keys, values)
    else:
        keys = check_scaled_cache(keys, given["k_scale"], "k_scale", kind)
        values = check_scaled_cache(values, given["v_scale"], "v_scale", kind)
    split_keys = None
    if keys.rank == 5:
        blocks, heads, pieces, block_size, width = keys.shape
        check_split_head(keys, q)
        checks.shape(values, (blocks, heads, None, block_size), like=keys)
        split_keys, values = keys.permute(0, 3, 1, 2, 4), values.permute(0, 3, 1, 2)
        keys = keys.view((blocks, block_size, heads, pieces * width), (0, 0, 0, 0))
    check_head_sizes(q, keys, values)
    batch = count_sequences(starts)
    check_indices((batch,), given["seq_lens"])
    check_indices((batch, None), given["block_table"])
    checks.output(out, (*q.shape[:2], values.shape[3]), q.dtype)
    wants_lse = given["return_softmax_lse"]
    lse = check_lse(given["softmax_lse"], q.shape[1::-1], q, "return_softmax_lse", wants_lse)
    if mask := given["mask"]:
        checks.dtype_in(mask, (dtypes.bool_, dtypes.uint8, dtypes.uint16))
        checks.shape(mask, (q.shape[0], None), like=q)
        mask = packed(mask.reinterpret(dtypes.UNSIGNED_OF_BITS[8 * mask.dtype.size]), batch)
    problem = Attention(
        packed(q, batch),
        keys,
        values,
        packed(out, batch),
        lse=lse and packed(lse.transpose(0, 1), batch),
        draft_mask=mask,
        query_begin=starts.narrow(0, 0, batch),
        query_end=starts.narrow(0, 1, batch),
        key_end=given["seq_lens"],
        block_table=given["block_table"],
        sinks=given["sinks"],
        split_keys=split_keys,
        **score_fields(batch=batch, **given),
        **_quantization_fields(keys, **given),
    )
    return [checked(problem)]


def _quantization_fields(
    keys: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    k_bias: Tensor | None,
    cos_sin_cache: Tensor | None,
    kv_cache_dtype: str,
    **others: object,
) -> dict[str, Any]:
    checks.floats(k_scale, v_scale, k_bias, cos_sin_cache)
    rule = "to be given exactly when `k_bias` is"
    checks.require(
        (k_bias is None) == (cos_sin_cache is None), "cos_sin_cache", rule, cos_sin_cache
    )
    if kv_cache_dtype == "auto" or not (k_scale and v_scale):
        for tensor in filter(None, (k_scale, v_scale, k_bias)):
            checks.refuse(tensor.name, "a `kv_cache_dtype` other than 'auto'", tensor)
        return {}
    if k_bias:
        checks.shape(k_bias, keys.shape[2:], like=keys)
        checks.require(k_bias.shape[1] % 2 == 0, "k_bias", "an even head size", k_bias.shape[1])
        checks.shape(cos_sin_cache, (None, keys.shape[3]), like=keys)
    return {
        "key_scales": _for_each_head(k_scale, keys),
        "value_scales": _for_each_head(v_scale, keys),
        "key_bias": k_bias,
        "rotary_table": cos_sin_cache,
    }


def _for_each_head(scale: Tensor, keys: Tensor) -> Tensor:
    if scale.size == 1:
        return scale.view(keys.shape[:3], (0, 0, 0))
    rule = f"one element, or shape {keys.shape[:3]}"
    checks.require(scale.shape == keys.shape[:3], scale.name, rule, f"shape {scale.shape}")
    return scale

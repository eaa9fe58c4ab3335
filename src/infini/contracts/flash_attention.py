"""FlashAttention's two inference functions."""

from typing import Any

from infini.contracts import checks
from infini.contracts.attention_problem import (
    MAX_LENGTH,
    Attention,
    check_heads,
    check_indices,
    checked,
    count_sequences,
    packed,
    scale_or_default,
    slopes_for,
)
from infini.contracts.kv_cache import (
    WRITING,
    declining_mixed_dtypes,
    find_latent,
)
from infini.core import dtypes
from infini.core.contract import Sharing, Tolerance, contract
from infini.core.tensor import Number, Tensor

TOLERANCE = Tolerance(1e-5, (2e-3, 1e-3), (1.5e-2, 1e-2))
_NO_MASK = {"causal": False, "window_size": (-1, -1), "softcap": 0.0}
_SCORING = (
    "softmax_scale: float?, causal: bool = False, window_size: [int] = (-1, -1), "
    "softcap: float = 0.0"
)
_SCORES = """
The last query of a sequence stands at its last key. The query at position `p` sees the keys from
`p - window_size[0]` to `p + window_size[1]`, where -1 lifts a bound and `causal` makes the second
0. Scores are scaled by `softmax_scale` (by default `D ** -0.5`), then capped to
`softcap * tanh(score / softcap)` if `softcap` is positive, and then `alibi_slopes`, `[H]` or
`[B, H]`, adds `-slope * abs(p - key)`. `softmax_lse` gets the log of each query's sum of
exponentials. A query that sees no key gets zeros, and a `softmax_lse` of `-inf`.

With `block_table`, `[B, pages]`, keys and values are `[blocks, page_size, Hkv, D]` for any page
size. A page that lies wholly before the window of its sequence's first query is not read, so its
entry may be -1. Query head `h` reads KV head `h // (H / Hkv)`. Values may have another head size
than keys. A float32 `q` may attend to keys and values of float16 or bfloat16, and is not rounded.
"""


def score_fields(
    q: Tensor,
    batch: int,
    softmax_scale: Number | None,
    causal: bool,
    window_size: tuple[int, ...],
    softcap: Number,
    alibi_slopes: Tensor | None,
    **others: object,
) -> dict[str, Any]:
    is_window = len(window_size) == 2 and min(window_size) >= -1
    checks.require(is_window, "window_size", "two ints of -1 or more", window_size)
    # A finite window stays below `MAX_LENGTH`, which means no window, because having a window
    # changes how queries are rotated.
    left, right = (MAX_LENGTH if size < 0 else min(size, MAX_LENGTH - 1) for size in window_size)
    checks.within(softcap, 0, 1e30)
    return {
        "scale": scale_or_default(softmax_scale, q),
        "window_left": left,
        "window_right": 0 if causal else right,
        "softcap": None if softcap.is_within(0, 0) else softcap,
        "alibi_slopes": slopes_for(alibi_slopes, q, batch),
    }


def check_lse(
    lse: Tensor | None, shape: tuple[int, ...], q: Tensor, flag: str, on: bool
) -> Tensor | None:
    if lse is not None and on:
        checks.output(lse, shape, dtypes.float32, also=[dtypes.working_float(q.dtype)])
        return lse
    rule = f"to be given exactly when `{flag}` is true"
    checks.require(not on and not checks.is_given(lse), "softmax_lse", rule, lse)
    return None


@contract(
    "q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q: ~int, max_seqlen_k: ~int, out",
    "q, k, v, cu_seqlens_q, cu_seqlens_k, alibi_slopes?, block_table?, max_seqlen_q: ~int, "
    f"max_seqlen_k: ~int, dropout_p: float = 0.0, {_SCORING}, deterministic: bool = False, "
    "return_attn_probs: bool = False, out, softmax_lse: out?, s_dmask: out?",
    fallback="q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q: ~int, max_seqlen_k: ~int, "
    f"dropout_p: float = 0.0, {_SCORING}, alibi_slopes?, deterministic: bool = False, "
    "return_attn_probs: bool = False, block_table?, out, softmax_lse: out?, s_dmask: out?",
    implied={**_NO_MASK, "dropout_p": 0.0, "return_attn_probs": False},
    tolerance=TOLERANCE,
    check_for_providers=declining_mixed_dtypes("k", "q"),
)
def flash_attn_varlen_func(**given: Any) -> list[Attention]:
    """Attention over B sequences that lie end to end in `q`, `[Tq, H, D]`, and in `k` and `v`,
    `[Tk, Hkv, D]`.

    The `cu_seqlens`, `[B + 1]`, are running totals of the lengths, also for paged keys; rows of
    `out` that they leave out are not written. The maxima are only hints. `dropout_p` must be 0,
    and results are always deterministic. With `return_attn_probs` there are also `softmax_lse`,
    `[H, Tq]`, and an empty `s_dmask`. The third form has the order of flash-attn.
    """
    q, k, v, out, table = (given[name] for name in ("q", "k", "v", "out", "block_table"))
    starts_q, starts_k = given["cu_seqlens_q"], given["cu_seqlens_k"]
    checks.rank(q, 3)
    checks.rank(k, 3 if table is None else 4)
    check_heads(q, k, v)
    batch = count_sequences(starts_q)
    check_indices((batch + 1,), starts_k)
    check_indices((batch, None), table)
    for name in ("max_seqlen_q", "max_seqlen_k"):
        checks.within(given[name], 0)
    checks.require(given["dropout_p"].is_within(0, 0), "dropout_p", "to be 0", given["dropout_p"])
    checks.output(out, (*q.shape[:2], v.shape[-1]), q.dtype)
    wants_lse = given["return_attn_probs"]
    lse = check_lse(given["softmax_lse"], q.shape[1::-1], q, "return_attn_probs", wants_lse)
    if given["s_dmask"] is not None and (wants_lse or checks.is_given(given["s_dmask"])):
        checks.output(given["s_dmask"], (0,), q.dtype)
    problem = Attention(
        packed(q, batch),
        k if table else packed(k, batch),
        v if table else packed(v, batch),
        packed(out, batch),
        lse=lse and packed(lse.transpose(0, 1), batch),
        query_begin=starts_q.narrow(0, 0, batch),
        query_end=starts_q.narrow(0, 1, batch),
        key_begin=starts_k.narrow(0, 0, batch),
        key_end=starts_k.narrow(0, 1, batch),
        keys_start_at_zero=table is not None,
        block_table=table,
        **score_fields(batch=batch, **given),
    )
    return [checked(problem)]


def _kvcache_signature(lengths: str) -> str:
    return (
        f"q, k_cache: inout, v_cache: inout, k?, v?, rotary_cos?, rotary_sin?, {lengths}, "
        f"cache_batch_idx?, cache_leftpad?, block_table?, alibi_slopes?, {_SCORING}, "
        "rotary_interleaved: bool = True, num_splits: ~int = 0, return_softmax_lse: bool = False, "
        "out, softmax_lse: out?"
    )


def _find_latent(
    k: Tensor | None, v: Tensor, k_cache: Tensor, v_cache: Tensor, rotary_cos: Tensor | None
) -> Sharing | None:
    sharing = find_latent(k, v, k_cache, v_cache)
    rule = "to be None if `v_cache` is part of `k_cache`, as it would rotate the values"
    checks.require(not (sharing and rotary_cos), "rotary_cos", rule, rotary_cos)
    return sharing


@contract(
    "q, k_cache, v_cache, out",
    _kvcache_signature("cache_seqlens?"),
    _kvcache_signature("cache_seqlens: ~int"),
    implied={**_NO_MASK, "return_softmax_lse": False},
    tolerance=TOLERANCE,
    check_for_providers=declining_mixed_dtypes("k_cache", "q", "k"),
    find_sharing=_find_latent,
)
def flash_attn_with_kvcache(**given: Any) -> list[Attention]:
    """Attention of `q`, `[B, Lq, H, D]`, over caches of `[rows, length, Hkv, D]`.

    Sequence `b` uses row `cache_batch_idx[b]` (by default `b`) from `cache_leftpad[b]` (0) up to
    `n = cache_seqlens[b]` (the whole row). `k` and `v`, `[B, Ln, Hkv, D]`, are first written into
    the caches from `n` on, and attended to as well; `cache_seqlens` is not updated.

    `rotary_cos` and `rotary_sin`, `[positions, R / 2]`, need `k`. They rotate new key `i` for
    position `n + i`, and query `i` likewise if there is a causal mask or a window, else for `n`.
    Pairs are adjacent if `rotary_interleaved`, else the two halves of the first `R` channels.
    `softmax_lse`, `[B, H, Lq]`, goes with `return_softmax_lse`. `num_splits` is only a hint.

    A fourth positional tensor is `out` if the call has no other argument, and otherwise `k`.
    """
    q, k_cache, v_cache, out = (given[name] for name in ("q", "k_cache", "v_cache", "out"))
    lengths, rows, table = given["cache_seqlens"], given["cache_batch_idx"], given["block_table"]
    checks.rank(q, 4)
    checks.rank(k_cache, 4)
    check_heads(q, k_cache, v_cache)
    batch, queries, heads, _ = q.shape
    check_indices((batch,), lengths, rows, given["cache_leftpad"])
    check_indices((None, None), table)
    if rows is None:
        rule = f"a row for each of the {batch} sequences"
        holder = table or k_cache
        checks.require(holder.shape[0] >= batch, holder.name, rule, f"shape {holder.shape}")
    if isinstance(lengths, Number) and not lengths.is_within(0, MAX_LENGTH):
        checks.refuse("cache_seqlens", "to be a length within the cache", lengths, IndexError)
    if given["num_splits"] is not None:
        checks.within(given["num_splits"], 0)
    checks.output(out, (batch, queries, heads, v_cache.shape[3]), q.dtype)
    wants_lse = given["return_softmax_lse"]
    lse = check_lse(
        given["softmax_lse"], (batch, heads, queries), q, "return_softmax_lse", wants_lse
    )
    problem = Attention(
        q,
        k_cache,
        v_cache,
        out,
        lse=lse and lse.transpose(1, 2),
        key_begin=given["cache_leftpad"],
        key_end=lengths,
        cache_rows=rows,
        block_table=table,
        **score_fields(batch=batch, **given),
    )
    return [checked(_with_new_tokens(problem, **given))]


def _with_new_tokens(
    problem: Attention,
    k: Tensor | None,
    v: Tensor | None,
    rotary_cos: Tensor | None,
    rotary_sin: Tensor | None,
    **others: object,
) -> Attention:
    checks.require((k is None) == (v is None), "v", "to be given exactly when `k` is", v)
    rule = "to be given exactly when `rotary_cos` is"
    checks.require((rotary_cos is None) == (rotary_sin is None), "rotary_sin", rule, rotary_sin)
    q = problem.q
    if k is None:
        checks.require(rotary_cos is None, "k", "to be given with `rotary_cos`", k)
        checks.left_unchanged(problem.k, problem.v)
        return problem
    checks.require(problem.key_end, "cache_seqlens", "to be given with `k`", None)
    is_rounded = k.dtype is dtypes.float32 and problem.k.dtype.size == 2
    checks.same_dtype(k if is_rounded else problem.k, k, v)
    checks.shape(k, (q.shape[0], None, *problem.k.shape[2:]), like=problem.k)
    checks.shape(v, (*k.shape[:3], problem.v.shape[3]), like=k)
    problem = problem._replace(appended=k.shape[1])
    if rotary_cos is None:
        return problem
    checks.floats(rotary_cos, rotary_sin)
    checks.rank(rotary_cos, 2)
    checks.shape(rotary_sin, rotary_cos.shape, like=rotary_cos)
    rule = f"a width of at most half the head size, {q.shape[3]}"
    checks.require(2 * rotary_cos.shape[1] <= q.shape[3], "rotary_cos", rule, rotary_cos.shape)
    span = max(k.shape[1], q.shape[1] if queries_advance(problem) else 1)
    return problem._replace(rotary_table=rotary_cos, rotary_span=span)


def queries_advance(problem: Attention) -> bool:
    """Whether each query is rotated for its own position, as with a causal mask or a window."""
    return min(problem.window_left, problem.window_right) < MAX_LENGTH


for _operator in (flash_attn_varlen_func, flash_attn_with_kvcache):
    _operator.doc += "\n" + _SCORES.rstrip()
flash_attn_with_kvcache.doc += "\n" + WRITING.rstrip()

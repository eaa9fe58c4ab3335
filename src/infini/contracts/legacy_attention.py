"""The legacy attention operators, whose paged caches are head-major."""

from infini.contracts import checks
from infini.contracts.attention_problem import (
    Attention,
    check_heads,
    check_indices,
    checked,
    count_sequences,
    packed,
    slopes_for,
)
from infini.contracts.flash_attention import flash_attn_with_kvcache
from infini.contracts.kv_cache import declining_mixed_dtypes
from infini.core.contract import Arguments, Tolerance, contract
from infini.core.tensor import Number, Tensor


def _check_paged(
    batch: int | None,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    out: Tensor,
) -> tuple[Tensor, Tensor]:
    """Checks the shared arguments, and returns the caches as `[blocks, block_size, Hkv, D]`.

    If `batch` is `None`, the first axis of `q` gives the batch size.
    """
    checks.rank(q, 3)
    checks.shape(k_cache, (None, None, None, q.shape[2]), like=q)
    checks.shape(v_cache, (*k_cache.shape[:3], None), like=k_cache)
    k, v = k_cache.transpose(1, 2), v_cache.transpose(1, 2)
    check_heads(q, k, v)
    batch = q.shape[0] if batch is None else batch
    check_indices((batch,), seq_lens)
    check_indices((None, None), block_tables)
    rule = f"a row for each of the {batch} sequences"
    checks.require(
        block_tables.shape[0] >= batch, "block_tables", rule, f"shape {block_tables.shape}"
    )
    checks.output(out, (*q.shape[:2], v.shape[3]), q.dtype)
    return k, v


@contract(
    "q, k_cache, v_cache, block_tables, seq_lens, alibi_slopes?, scale: float, out",
    tolerance=Tolerance(1e-5, (2e-3, 1e-3), (2e-2, 5e-3)),
    replacement="flash_attn_with_kvcache",
    check_for_providers=declining_mixed_dtypes("k_cache", "q"),
)
def paged_attention_infinilm(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    alibi_slopes: Tensor | None,
    scale: Number,
    out: Tensor,
) -> list[Attention]:
    """Attention of one query for each sequence, `[B, H, D]`, over caches of
    `[blocks, Hkv, block_size, D]`.

    Sequence `b` has `L = seq_lens[b]` keys, and key `j` is at
    `[block_tables[b, j // block_size], :, j % block_size]`. `alibi_slopes`, `[H]`, adds
    `slope * (j - L + 1)` to the scaled scores. Where `L` is 0 or less, the result is zeros.
    """
    k, v = _check_paged(None, q, k_cache, v_cache, block_tables, seq_lens, out)
    problem = Attention(
        *(q.unsqueeze(1), k, v, out.unsqueeze(1), scale),
        key_end=seq_lens,
        negative_is_empty=True,
        block_table=block_tables,
        alibi_slopes=slopes_for(alibi_slopes, q, q.shape[0]),
    )
    return [checked(problem)]


@paged_attention_infinilm.adapts_to(flash_attn_with_kvcache)
def _as_flash_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    alibi_slopes: Tensor | None,
    scale: Number,
    out: Tensor,
) -> Arguments:
    return {
        "q": q.unsqueeze(1),
        "k_cache": k_cache.transpose(1, 2),
        "v_cache": v_cache.transpose(1, 2),
        "cache_seqlens": seq_lens,
        "block_table": block_tables,
        "alibi_slopes": alibi_slopes,
        "softmax_scale": scale,
        "out": out.unsqueeze(1),
    }


# This operator cannot adapt to `flash_attn_varlen_func`, because no view turns lengths into
# cumulative lengths. Back ends receive it as an `Attention` instead.
@contract(
    "q, k_cache, v_cache, block_tables, seq_lens, cum_seq_lens_q, alibi_slopes?, scale: float, out",
    tolerance=Tolerance(1e-5, (2e-3, 1e-3), (1.5e-2, 1e-2)),
    replacement="flash_attn_varlen_func",
    check_for_providers=declining_mixed_dtypes("k_cache", "q"),
)
def paged_attention_prefill_infinilm(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    cum_seq_lens_q: Tensor,
    alibi_slopes: Tensor | None,
    scale: Number,
    out: Tensor,
) -> list[Attention]:
    """Causal attention of B sequences that lie end to end in `q`, `[Tq, H, D]`, over the caches
    of `paged_attention_infinilm`.

    `cum_seq_lens_q`, `[B + 1]`, has running totals of the query counts. `seq_lens` has plain key
    counts, which include the new tokens. Query `i` of `Lq` sees the keys `j` up to
    `p = seq_lens[b] - Lq + i`, and `alibi_slopes`, `[H]`, adds `slope * (j - p)`.
    """
    batch = count_sequences(cum_seq_lens_q)
    k, v = _check_paged(batch, q, k_cache, v_cache, block_tables, seq_lens, out)
    problem = Attention(
        *(packed(q, batch), k, v, packed(out, batch), scale),
        query_begin=cum_seq_lens_q.narrow(0, 0, batch),
        query_end=cum_seq_lens_q.narrow(0, 1, batch),
        key_end=seq_lens,
        block_table=block_tables,
        window_right=0,
        alibi_slopes=slopes_for(alibi_slopes, q, batch),
    )
    return [checked(problem)]

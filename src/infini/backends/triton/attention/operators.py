"""Plans the kernel launches of the attention operators."""

from typing import Any

from infini.backends.triton import layout
from infini.backends.triton.attention import cache, flash, tiling
from infini.backends.triton.attention.append import append_tokens
from infini.backends.triton.attention.chip import chip_of
from infini.backends.triton.attention.drafts import packed_mask
from infini.backends.triton.launch import Computed
from infini.backends.triton.planners import implements
from infini.backends.triton.program import Program, exactly
from infini.contracts.attention import as_problem
from infini.contracts.attention_problem import Attention
from infini.contracts.flash_attention import queries_advance
from infini.core import dtypes
from infini.core.errors import Declined, NeedsTorch
from infini.core.integers import ceil_div, power_of_two
from infini.core.tensor import Number, Tensor, constant

_JOINED_CHANNELS = 64


@implements("paged_attention_prefill_infinilm")
@implements("flash_attn_varlen_func")
@implements("paged_attention")
def packed_attention(program: Program, rules: tuple[Attention]) -> None:
    _attend(program, *rules)


@implements("scaled_dot_product_attention")
def scaled_dot_product_attention(
    program: Program,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: Number,
    is_causal: bool,
    scale: Number | None,
    out: Tensor,
) -> None:
    if not dropout_p.is_within(0, 0):
        raise NeedsTorch("dropout draws on torch's generator")
    if attn_mask is not None and not attn_mask.dtype.is_float:
        attn_mask = attn_mask.reinterpret(dtypes.int8)
    problem = as_problem(query, key, value, attn_mask, is_causal, scale, out)
    tensors = [problem.out, problem.q, problem.k, problem.v, *filter(None, [problem.mask])]
    for piece in layout.pieces(tensors, problem.out.rank - 3, kept=1):
        changes: dict[str, Any] = dict(zip(("out", "q", "k", "v", "mask"), piece, strict=False))
        _attend(program, problem._replace(**changes))


@implements("flash_attn_with_kvcache")
def flash_attn_with_kvcache(
    program: Program,
    rules: tuple[Attention],
    k: Tensor | None,
    v: Tensor | None,
    rotary_cos: Tensor | None,
    rotary_sin: Tensor | None,
    rotary_interleaved: bool | None,
) -> None:
    (problem,) = rules
    if k is not None and v is not None:
        if problem.q.dtype is dtypes.float64:
            raise Declined("the kernel that appends has no float64")
        batch, length, heads, _ = problem.q.shape
        pairs = rotary_cos.shape[1] if rotary_cos else 0
        rotated_q = program.buffer(problem.q.dtype, problem.q.shape) if pairs else None
        tokens = max(problem.appended, length if pairs else 0)
        channels = power_of_two(max(k.shape[3], v.shape[3]))
        program.launch(
            append_tokens,
            batch * tokens,
            **_cache_arguments(problem),
            tokens=tokens,
            heads=heads,
            q=problem.q,
            rotated_q=rotated_q,
            k=k,
            v=v,
            k_cache=problem.k,
            v_cache=problem.v,
            cos=rotary_cos,
            sin=rotary_sin,
            positions=rotary_cos.shape[0] if rotary_cos else 0,
            advance=int(queries_advance(problem)),
            PAIRS=pairs,
            INTERLEAVED=bool(rotary_interleaved),
            HEADS=max(program.limits.tile // 2 // channels, 1),
            CHANNELS=channels,
        )
        problem = problem._replace(q=rotated_q or problem.q)
    _attend(program, problem)


def _cache_arguments(problem: Attention) -> dict[str, Any]:
    """Returns the arguments that the append kernel and the attention kernel share."""
    end, capacity = problem.key_end, problem.key_capacity
    return {
        "length": problem.q.shape[1],
        "kv_heads": problem.k.shape[2],
        "key_capacity": capacity,
        "key_end": end if isinstance(end, Tensor) else None,
        "default_key_end": Computed(end, int) if isinstance(end, Number) else capacity,
        "appended": problem.appended,
        "cache_rows": problem.cache_rows,
        "row_count": problem.row_count,
        "table": problem.block_table,
        "page_count": problem.k.shape[0],
        "PAGE": problem.block_table and problem.k.shape[1],
        "K_SIZE": problem.k.shape[3],
        "V_SIZE": problem.v.shape[3],
    }


def _attend(program: Program, problem: Attention) -> None:
    if not problem.out.size:
        return
    work = dtypes.working_float(problem.q.dtype)
    batch, length, heads, v_size = problem.out.shape
    kv_heads = problem.k.shape[2]
    chip = chip_of(problem.out.argument.device, program.limits)
    tile = tiling.choose_tiling(problem, chip)
    tiles = tiling.count_tiles(problem, tile)
    splits = tiling.count_splits(problem, tile, tiles * kv_heads, chip)

    rows = (1 if problem.query_begin else batch) * length * heads
    parts = rows * splits if splits > 1 else 0
    results: dict[str, Any] = {
        "batch": batch,
        "splits": splits,
        "split_sums": program.buffer(work, (parts, v_size)),
        "split_norms": program.buffer(work, (parts, 2)),
        "out": cache.stored(problem.out),
        "lse": problem.lse,
        "query_begin": problem.query_begin,
        "query_end": problem.query_end,
    }
    drafts = problem.draft_mask and packed_mask(program, problem.draft_mask)
    program.launch(
        flash.attend,
        tiles * splits * kv_heads,
        warps=tile.warps,
        stages=tiling.count_stages(problem, tile),
        # With an FMA, the largest score minus itself would be its rounding error instead of 0, and
        # that can overflow `exp`.
        fuses=False,
        **_cache_arguments(problem),
        **results,
        tiles=tiles,
        q=cache.stored(problem.q),
        **cache.contents(problem, tile, chip),
        key_begin=problem.key_begin,
        window_left=problem.window_left,
        window_right=problem.window_right,
        scale=exactly(problem.scale, work),
        softcap=exactly(problem.softcap or constant(0.0), work),
        CAPPED=problem.softcap is not None,
        WORK=work,
        slopes=problem.alibi_slopes,
        sinks=problem.sinks,
        mask=problem.mask,
        drafts=drafts,
        draft_words=drafts.shape[1] if drafts else 0,
        GROUP=heads // kv_heads,
        TOP_LEFT=problem.top_left,
        FROM_ZERO=problem.keys_start_at_zero,
        K_BLOCK=tile.k_block,
        K_REST=tile.k_rest,
        V_BLOCK=tile.v_block,
        ROWS=tile.rows,
        KEYS=tile.keys,
    )
    if splits > 1:
        program.launch(
            flash.join_splits,
            rows * ceil_div(v_size, _JOINED_CHANNELS),
            **results,
            length=length,
            heads=heads,
            V_SIZE=v_size,
            CHANNELS=_JOINED_CHANNELS,
            SPLITS=tiling.MAX_SPLITS,
        )

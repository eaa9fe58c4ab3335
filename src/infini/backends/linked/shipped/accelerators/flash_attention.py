"""FlashAttention 2 on NVIDIA. Tested against a stand-in only."""

from collections.abc import Callable

import torch
from torch import Tensor

from infini.backends.linked.declaration import link
from infini.backends.linked.library import Library
from infini.backends.linked.shipped.accelerators import HALVES, other_dtype

FLASH_ATTN = Library("flash_attn", distribution="flash-attn", glob="flash_attn_2_cuda*.so")
_MAX_HEAD_SIZE = 256
_PAGE_MULTIPLE = 256


def _declines(
    q: Tensor, v: Tensor, table: Tensor | None, slopes: Tensor | None, **indices: Tensor | None
) -> str | None:
    if not q.shape[-1] == v.shape[-1] <= _MAX_HEAD_SIZE:
        sizes = f"{q.shape[-1]} and {v.shape[-1]}"
        return f"keys and values need one head size of at most {_MAX_HEAD_SIZE}, got {sizes}"
    if table is not None and v.shape[1] % _PAGE_MULTIPLE:
        return f"the page size needs to be a multiple of {_PAGE_MULTIPLE}, got {v.shape[1]}"
    return (
        other_dtype(HALVES, q=q)
        or other_dtype((torch.float32,), alibi_slopes=slopes)
        or other_dtype((torch.int32,), block_table=table, **indices)
    )


def _declines_varlen(
    q: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    block_table: Tensor | None,
    alibi_slopes: Tensor | None,
) -> str | None:
    if q.shape[-1] % 8:
        return f"the head size needs to be a multiple of 8, got {q.shape[-1]}"
    return _declines(
        q, v, block_table, alibi_slopes, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k
    )


def _scale(softmax_scale: float | None, q: Tensor) -> float:
    return q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale


@link(
    "flash_attn_varlen_func",
    platform="nvidia",
    slot=16,
    library=FLASH_ATTN,
    symbol="flash::mha_varlen_fwd(at::Tensor&, at::Tensor const&, at::Tensor const&, "
    "std::optional<at::Tensor>&, at::Tensor const&, at::Tensor const&, "
    "std::optional<at::Tensor>&, std::optional<at::Tensor const>&, std::optional<at::Tensor>&, "
    "std::optional<at::Tensor>&, int, int, float, float, bool, bool, int, int, float, bool, "
    "std::optional<at::Generator>)",
    returns="std::vector<at::Tensor>",
    strided=("q", "k", "v", "out"),
    declines=_declines_varlen,
)
def flash_attn_varlen_func(
    mha_varlen_fwd: Callable[..., list[Tensor]],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    alibi_slopes: Tensor | None,
    block_table: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    softmax_scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    out: Tensor,
    softmax_lse: Tensor | None,
) -> None:
    # The contract allows no dropout, so `s_dmask` is empty and is not asked for.
    own_out = seqused_k = leftpad_k = generator = None
    dropout_p, zero_tensors, return_softmax = 0.0, False, False
    results = mha_varlen_fwd(
        *(q, k, v, own_out, cu_seqlens_q, cu_seqlens_k, seqused_k, leftpad_k),
        *(block_table, alibi_slopes, max_seqlen_q, max_seqlen_k, dropout_p),
        *(_scale(softmax_scale, q), zero_tensors, causal, *window_size, softcap),
        *(return_softmax, generator),
    )
    out.copy_(results[0])
    if softmax_lse is not None:
        softmax_lse.copy_(results[1])


def _declines_kvcache(
    q: Tensor,
    v_cache: Tensor,
    rotary_cos: Tensor | None,
    rotary_sin: Tensor | None,
    cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None,
    block_table: Tensor | None,
    alibi_slopes: Tensor | None,
) -> str | None:
    if rotary_cos is not None and rotary_cos.shape[1] % 8:
        return f"`rotary_cos` needs a width that is a multiple of 8, got {rotary_cos.shape[1]}"
    rows = {"cache_batch_idx": cache_batch_idx, "cache_leftpad": cache_leftpad}
    return _declines(q, v_cache, block_table, alibi_slopes, **rows) or other_dtype(
        (q.dtype,), rotary_cos=rotary_cos, rotary_sin=rotary_sin
    )


@link(
    "flash_attn_with_kvcache",
    platform="nvidia",
    slot=16,
    library=FLASH_ATTN,
    symbol="flash::mha_fwd_kvcache(at::Tensor&, at::Tensor const&, at::Tensor const&, "
    + "std::optional<at::Tensor const>&, " * 7
    + "std::optional<at::Tensor>&, " * 3
    + "float, bool, int, int, float, bool, int)",
    returns="std::vector<at::Tensor>",
    strided=("q", "k_cache", "v_cache", "k", "v", "out"),
    declines=_declines_kvcache,
)
def flash_attn_with_kvcache(
    mha_fwd_kvcache: Callable[..., list[Tensor]],
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    rotary_cos: Tensor | None,
    rotary_sin: Tensor | None,
    cache_seqlens: Tensor | int | None,
    cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None,
    block_table: Tensor | None,
    alibi_slopes: Tensor | None,
    softmax_scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    rotary_interleaved: bool | None,
    num_splits: int | None,
    out: Tensor,
    softmax_lse: Tensor | None,
) -> None:
    # `declines` cannot look at the lengths: an int would then need a new plan for each value.
    if isinstance(cache_seqlens, int):
        cache_seqlens = q.new_full(q.shape[:1], cache_seqlens, dtype=torch.int32)
    elif cache_seqlens is not None:
        cache_seqlens = cache_seqlens.int()
    own_out = None
    results = mha_fwd_kvcache(
        *(q, k_cache, v_cache, k, v, cache_seqlens, rotary_cos, rotary_sin, cache_batch_idx),
        *(cache_leftpad, block_table, alibi_slopes, own_out, _scale(softmax_scale, q), causal),
        *(*window_size, softcap, bool(rotary_interleaved), num_splits or 0),
    )
    out.copy_(results[0])
    if softmax_lse is not None:
        softmax_lse.copy_(results[1])

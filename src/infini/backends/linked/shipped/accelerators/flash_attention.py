"""FlashAttention 2 on NVIDIA, as of 2.8.3. Only stand-ins have been called."""

from collections.abc import Callable

import torch
from torch import Tensor

from infini.backends.linked import prototypes
from infini.backends.linked.declaration import link, link_forms
from infini.backends.linked.library import Library
from infini.backends.linked.providers import Form
from infini.backends.linked.shipped.accelerators import HALVES, older_gpu, other_dtype

FLASH_ATTN = Library("flash_attn", distribution="flash-attn", glob="flash_attn_2_cuda*.so")
_MAX_HEAD_SIZE = 256
_PAGE_MULTIPLE = 256
_MAX_SPLITS = 128
_MAX_GRID = 65535  # Sequences and heads lie along the short axes of a launch.
_MAX_INT = 2**31 - 1
# The library checks their last strides, even where that axis has one element.
_TABLES = ("block_table", "alibi_slopes")
_Function = Callable[..., list[Tensor]]


def _declines_launch(
    device: torch.device, q: Tensor, batch: int, softmax_scale: float | None
) -> str | None:
    if not q.numel():
        return f"`q` must not be empty, got shape {tuple(q.shape)}"
    if not 1 <= batch <= _MAX_GRID or q.shape[-2] > _MAX_GRID:
        return f"it needs 1 to {_MAX_GRID} sequences and heads, got {batch} and {q.shape[-2]}"
    # The kernels mask with -inf, and find each row's maximum, before they scale.
    if softmax_scale is not None and not softmax_scale > 0:
        return f"`softmax_scale` needs to be positive, got {softmax_scale}"
    return older_gpu(device, 8)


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
    device: torch.device,
    q: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    block_table: Tensor | None,
    alibi_slopes: Tensor | None,
    softmax_scale: float | None,
) -> str | None:
    if q.shape[-1] % 8:
        return f"the head size needs to be a multiple of 8, got {q.shape[-1]}"
    return _declines(
        q, v, block_table, alibi_slopes, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k
    ) or _declines_launch(device, q, cu_seqlens_q.numel() - 1, softmax_scale)


def _scale(softmax_scale: float | None, q: Tensor) -> float:
    return q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale


def _window(window_size: tuple[int, int]) -> tuple[int, int]:
    return min(window_size[0], _MAX_INT), min(window_size[1], _MAX_INT)


def _with_splits(mha_varlen_fwd: _Function) -> _Function:
    """Wraps the function to pass `num_splits=0`, which leaves the choice to the library, as 2.8.3
    always does."""
    return lambda *arguments: mha_varlen_fwd(*arguments, 0)


def _varlen_form(generator: str, has_splits: bool) -> Form:
    symbol = (
        "flash::mha_varlen_fwd(at::Tensor&, at::Tensor const&, at::Tensor const&, "
        "std::optional<at::Tensor>&, at::Tensor const&, at::Tensor const&, "
        "std::optional<at::Tensor>&, std::optional<at::Tensor const>&, std::optional<at::Tensor>&, "
        "std::optional<at::Tensor>&, int, int, float, float, bool, bool, int, int, float, bool, "
        f"std::optional<{generator}>{', int' * has_splits})"
    )
    prototype = prototypes.parse(symbol, "std::vector<at::Tensor>", ())
    return Form(FLASH_ATTN, symbol, prototype, convert=_with_splits if has_splits else None)


def _bounds(
    tokens: int, batch: int, keys: int, max_seqlen_q: int, max_seqlen_k: int
) -> tuple[int, int]:
    """Returns values of `max_seqlen_q` and `max_seqlen_k` that the library handles correctly. They
    are valid upper bounds if the caller's are."""
    longest_q = min(max_seqlen_q, tokens)
    if longest_q <= 1:  # The library takes 1 to mean exactly one query in each sequence.
        longest_q = 1 if tokens == batch else 2
    # The library drops a window's right bound once it reaches `max_seqlen_k`, although the bound
    # still matters if there are more queries than that.
    longest_k = min(max_seqlen_k, keys)
    return longest_q, longest_k and max(longest_k, longest_q)


def _capacity(k: Tensor, block_table: Tensor | None, unpaged_axis: int) -> int:
    """The most keys that one sequence can have."""
    return k.shape[unpaged_axis] if block_table is None else block_table.shape[1] * k.shape[1]


@link_forms(
    "flash_attn_varlen_func",
    "nvidia",
    # The first form is that of 2.8.3. The generator is always None, so its type affects only the
    # symbol.
    [
        _varlen_form(generator, has_splits)
        for generator in ("at::Generator", "at::Tensor")
        for has_splits in (False, True)
    ],
    _declines_varlen,
    strided=("q", "k", "v", "out", *_TABLES),
)
def flash_attn_varlen_func(
    mha_varlen_fwd: _Function,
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
    # The contract allows no dropout, so `s_dmask` is empty and the adapter does not take it.
    own_out = seqused_k = leftpad_k = generator = None
    dropout_p, zero_tensors, return_softmax = 0.0, False, False
    sizes = q.shape[0], cu_seqlens_q.numel() - 1, _capacity(k, block_table, 0)
    results = mha_varlen_fwd(
        *(q, k, v, own_out, cu_seqlens_q, cu_seqlens_k, seqused_k, leftpad_k),
        *(block_table, alibi_slopes, *_bounds(*sizes, max_seqlen_q, max_seqlen_k), dropout_p),
        *(_scale(softmax_scale, q), zero_tensors, causal, *_window(window_size), softcap),
        *(return_softmax, generator),
    )
    out.copy_(results[0])
    if softmax_lse is not None:
        softmax_lse.copy_(results[1])


def _declines_pages(batch: int, block_table: Tensor | None, **rows: Tensor | None) -> str | None:
    if block_table is None:
        return None
    for name, tensor in rows.items():
        if tensor is not None:
            return f"`{name}` needs to be None with `block_table`"
    if block_table.shape[0] != batch:
        return f"`block_table` needs one row for each of {batch} sequences, got {len(block_table)}"
    return None


def _declines_rotary(
    q: Tensor, rotary_cos: Tensor | None, capacity: int, causal: bool, window: tuple[int, int]
) -> str | None:
    if rotary_cos is None:
        return None
    positions, width = rotary_cos.shape
    if width % 8:
        return f"`rotary_cos` needs a width that is a multiple of 8, got {width}"
    if positions < capacity:
        return f"`rotary_cos` needs a row for each of the cache's {capacity} keys, got {positions}"
    # The library drops bounds as wide as the cache, and then rotates all queries for one position.
    bounds = [size for size in window if size >= 0]
    if q.shape[1] > 1 and not causal and bounds and min(bounds) >= capacity:
        return f"with `rotary_cos`, `window_size` needs a bound below {capacity}, got {window}"
    return None


def _declines_short_cache(
    q: Tensor, v_cache: Tensor, capacity: int, appends: bool, has_window: bool, has_slopes: bool
) -> str | None:
    _, queries, heads, size = q.shape
    if queries == 1 and size % 8 == 0 and not has_window and not has_slopes:
        # The library treats the query heads that share a KV head as separate queries.
        queries = heads // v_cache.shape[2]
    # If there are more queries than the cache can hold, the library refuses to append. It also cuts
    # a window's right bound at the cache's length.
    if queries > capacity and (appends or has_window):
        return f"the cache needs room for at least {queries} keys, got {capacity}"
    return None


def _declines_kvcache(
    device: torch.device,
    q: Tensor,
    v_cache: Tensor,
    k: Tensor | None,
    rotary_cos: Tensor | None,
    rotary_sin: Tensor | None,
    cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None,
    block_table: Tensor | None,
    alibi_slopes: Tensor | None,
    softmax_scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
) -> str | None:
    rows = {"cache_batch_idx": cache_batch_idx, "cache_leftpad": cache_leftpad}
    capacity = _capacity(v_cache, block_table, 1)
    features = k is not None, max(window_size) >= 0, alibi_slopes is not None
    return (
        _declines(q, v_cache, block_table, alibi_slopes, **rows)
        or other_dtype((q.dtype,), rotary_cos=rotary_cos, rotary_sin=rotary_sin)
        or _declines_launch(device, q, len(q), softmax_scale)
        or _declines_pages(len(q), block_table, **rows)
        or _declines_rotary(q, rotary_cos, capacity, causal, window_size)
        or _declines_short_cache(q, v_cache, capacity, *features)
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
    strided=("q", "k_cache", "v_cache", "k", "v", "out", *_TABLES),
    declines=_declines_kvcache,
)
def flash_attn_with_kvcache(
    mha_fwd_kvcache: _Function,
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
    if cache_seqlens is None and cache_leftpad is not None:
        cache_seqlens = k_cache.shape[1]  # Without lengths, a kernel may take all tiles to be full.
    # The lengths are converted here. If `declines` checked them, an int `cache_seqlens` would need
    # a new plan for each value.
    if isinstance(cache_seqlens, int):
        cache_seqlens = q.new_full(q.shape[:1], cache_seqlens, dtype=torch.int32)
    elif cache_seqlens is not None:
        cache_seqlens = cache_seqlens.int()
    own_out = None
    # `num_splits` is only a hint, so it may be changed. A split launch puts sequences times heads
    # on one grid axis, whose size is limited.
    num_splits = min(num_splits or 0, _MAX_SPLITS) if q.shape[0] * q.shape[2] <= _MAX_GRID else 0
    results = mha_fwd_kvcache(
        *(q, k_cache, v_cache, k, v, cache_seqlens, rotary_cos, rotary_sin, cache_batch_idx),
        *(cache_leftpad, block_table, alibi_slopes, own_out, _scale(softmax_scale, q), causal),
        *(*_window(window_size), softcap, bool(rotary_interleaved), num_splits),
    )
    out.copy_(results[0])
    if softmax_lse is not None:
        softmax_lse.copy_(results[1])

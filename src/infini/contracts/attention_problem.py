"""Defines `Attention`, the common form in which back ends receive every attention operator."""

import math
import sys
import typing
from typing import Any, Generic, Protocol

import numpy as np

from infini.contracts import checks
from infini.contracts.kv_cache import check_cache_dtypes
from infini.core import dtypes
from infini.core.contract import Contents
from infini.core.tensor import Number, Tensor, constant

# typing_extensions would add a tenth to the time of `import infini.ops`.
if sys.version_info >= (3, 11):
    from typing import NamedTuple
else:
    from typing_extensions import NamedTuple

MAX_HEAD_SIZE = 1024
MAX_LENGTH = 2**30
"""The longest sequence, chosen so that positions and their differences fit 32 bits."""


class _Shaped(Protocol):
    @property
    def shape(self) -> tuple[Any, ...]: ...


if typing.TYPE_CHECKING:
    from typing_extensions import TypeVar

    _Tensor = TypeVar("_Tensor", bound=_Shaped, default=Tensor, covariant=True)
    _Number = TypeVar("_Number", default=Number, covariant=True)
    _Int = TypeVar("_Int", default=int, covariant=True)
else:
    _Tensor, _Number, _Int = map(typing.TypeVar, ("_Tensor", "_Number", "_Int"))


class Attention(NamedTuple, Generic[_Tensor, _Number, _Int]):
    """Describes `out = softmax(scale * q k^T + bias) v` for B sequences.

    It is also a `Rule`, which checks that its lengths and tables stay inside their tensors.

    Packed sequences, which lie end to end, are a view with stride 0 on the first axis. Where there
    are no lengths, tables or slopes, B may be several axes. The type parameters are for a kernel,
    in which tensors, numbers and ints have other types.
    """

    q: _Tensor
    """[B, length, H, D]"""
    k: _Tensor
    """[rows or pages, length or page size, Hkv, D]. Query head h reads head h // (H / Hkv)."""
    v: _Tensor
    out: _Tensor
    """[B, length, H, Dv]"""
    scale: _Number
    lse: _Tensor | None = None
    """[B, length, H]"""
    query_begin: _Tensor | None = None
    """[B]: where each sequence's queries begin on the length axis. `query_end` is where they end.
    By default a sequence has the whole axis."""
    query_end: _Tensor | None = None
    key_begin: _Tensor | None = None
    key_end: _Tensor | _Number | None = None
    keys_start_at_zero: bool = False
    """Whether each sequence's keys start at index 0, and number `key_end - key_begin`."""
    negative_is_empty: bool = False
    """Whether a negative `key_end` counts as 0."""
    appended: _Int | int = 0
    """The number of new keys after `key_end` that are attended to as well."""
    cache_rows: _Tensor | None = None
    """[B]: the row of `k`, or of `block_table`, that each sequence b uses, by default b."""
    block_table: _Tensor | None = None
    """[rows, pages]: the pages of `k` and `v` that make up each row, in order."""
    window_left: _Int | int = MAX_LENGTH
    window_right: _Int | int = MAX_LENGTH
    """The query at position p sees the keys from p - window_left to p + window_right."""
    top_left: bool = False
    """Whether query i is at position i. Otherwise the last query is aligned with the last key."""
    softcap: _Number | None = None
    alibi_slopes: _Tensor | None = None
    """[B, H]"""
    mask: _Tensor | None = None
    """[B, length, H, keys]: added to the scores if float, and otherwise marks the keys to keep."""
    draft_mask: _Tensor | None = None
    """[B, length, words]: bit j of a query's row is 0 if it does not see the key of query j. A
    word of uint16 has 16 such bits, and one of uint8 is true or false."""
    rotary_table: _Tensor | None = None
    """A table with a row for each position at which a key or a query is rotated."""
    rotary_span: _Int | int = 0
    """The number of rows of `rotary_table` that are used, starting at row `key_end`."""
    sinks: _Tensor | None = None
    """[H]: an extra score in each head's softmax, which has no value vector."""
    key_scales: _Tensor | None = None
    """[pages, page size, Hkv]: the scales of a quantised `k`."""
    value_scales: _Tensor | None = None
    key_bias: _Tensor | None = None
    """[Hkv, D]: added to each quantised key, rotated by that key's row of `rotary_table`."""
    split_keys: _Tensor | None = None
    """[pages, page size, Hkv, D / x, x]: the keys, if their channels are split over two axes. `k`
    then gives only their shape."""

    @property
    def batch(self) -> int:
        return int(math.prod(self.q.shape[:-3]))

    @property
    def key_capacity(self) -> _Int:
        pages = 1 if self.block_table is None else self.block_table.shape[1]
        capacity: _Int = self.k.shape[-3] * pages
        return capacity

    @property
    def row_count(self) -> _Int:
        count: _Int = (self.block_table or self.k).shape[0]
        return count

    def verify(self: "Attention", contents: Contents) -> None:  # type: ignore[misc]
        def read(source: Tensor | Number | None, default: int) -> np.ndarray:
            if isinstance(source, Tensor):
                return contents.array(source).astype(np.int64)
            return np.full(
                self.q.shape[0], contents.number(source) if source else default, np.int64
            )

        def bound(
            source: Tensor | Number | None, values: np.ndarray, low: object, high: object
        ) -> None:
            lows, highs = (np.broadcast_to(np.asarray(edge), values.shape) for edge in (low, high))
            for b in np.flatnonzero((values < lows) | (values > highs))[:1]:
                rule = f"a value from {lows[b]} to {highs[b]} for sequence {b}"
                checks.refuse((source or self.k).name, rule, values[b], IndexError)

        length, capacity = self.q.shape[1], self.key_capacity
        first_query = read(self.query_begin, 0)
        bound(self.query_begin, first_query, 0, length)
        end_query = read(self.query_end, length)
        bound(self.query_end, end_query, first_query, length)

        begin, end = read(self.key_begin, 0), read(self.key_end, capacity)
        if self.negative_is_empty:
            end = np.maximum(end, 0)
        if self.keys_start_at_zero:
            bound(self.key_begin, begin, 0, 2**62)
            bound(self.key_end, end, begin, begin + capacity)
            begin, end = 0 * begin, end - begin
        else:
            bound(self.key_begin, begin, 0, capacity)
            bound(self.key_end, end, 0, capacity - self.appended)
            bound(self.key_begin if self.key_end is None else self.key_end, end, begin, capacity)
        if self.rotary_table is not None:
            bound(self.key_end, end, 0, self.rotary_table.shape[0] - self.rotary_span)

        rows = np.arange(len(end))
        if self.cache_rows is not None:
            rows = read(self.cache_rows, 0)
            bound(self.cache_rows, rows, 0, self.row_count - 1)
        if self.block_table is not None:
            table, page = contents.array(self.block_table)[rows], self.k.shape[1]
            starts, end = np.arange(table.shape[1]) * page, end + self.appended
            first_seen = end - (end_query - first_query) - self.window_left
            begin = np.clip(first_seen, begin, end - self.appended)
            used = (
                (starts < end[:, None]) & (starts + page > begin[:, None]) & (end > begin)[:, None]
            )
            for b, entry in np.argwhere(used & ((table < 0) | (table >= self.k.shape[0])))[:1]:
                rule = f"values at least 0 and less than {self.k.shape[0]}"
                rule += f" for page {entry} of sequence {b}"
                checks.refuse(self.block_table.name, rule, table[b, entry], IndexError)


def check_heads(q: Tensor, k: Tensor, v: Tensor) -> None:
    checks.floats(q)
    check_cache_dtypes(q, k, v)
    check_head_sizes(q, k, v)


def check_head_sizes(q: Tensor, k: Tensor, v: Tensor) -> None:
    """Checks the head counts and sizes of tensors whose last two axes are heads and channels."""
    checks.shape(k, (*[None] * (k.rank - 1), q.shape[-1]), like=q)
    checks.shape(v, (*k.shape[:-1], None), like=k)
    for tensor in (q, v):
        size = tensor.shape[-1]
        checks.require(
            1 <= size <= MAX_HEAD_SIZE, tensor.name, f"a head size of 1 to {MAX_HEAD_SIZE}", size
        )
    heads, kv_heads = q.shape[-2], k.shape[-2]
    rule = f"a number of heads that divides the {heads} of `{q.name}`"
    checks.require(kv_heads > 0 and heads % kv_heads == 0, k.name, rule, kv_heads)


def check_indices(shape: tuple[int | None, ...], *tensors: object) -> None:
    """Checks the dtype and shape of index tensors, and skips arguments that are not tensors."""
    for tensor in tensors:
        if isinstance(tensor, Tensor):
            checks.dtype_in(tensor, dtypes.INDICES)
            checks.shape(tensor, shape)


def count_sequences(totals: Tensor) -> int:
    """Checks a tensor of cumulative sequence lengths, and returns the number of sequences."""
    check_indices((None,), totals)
    checks.require(totals.size, totals.name, "at least one entry", totals.shape)
    return totals.size - 1


def packed(tensor: Tensor, batch: int) -> Tensor:
    return tensor.broadcast_to((batch, *tensor.shape))


def slopes_for(slopes: Tensor | None, q: Tensor, batch: int) -> Tensor | None:
    """Checks ALiBi slopes of `[H]` or `[B, H]`, and returns them as `[B, H]`."""
    if slopes is None:
        return None
    checks.floats(slopes)
    checks.shape(slopes, (batch, q.shape[-2])[slopes.rank == 1 :], like=q)
    return slopes.broadcast_to((batch, q.shape[-2]))


def checked(problem: Attention) -> Attention:
    for tensor, length in ((problem.q, problem.q.shape[1]), (problem.k, problem.key_capacity)):
        checks.require(length < MAX_LENGTH, tensor.name, f"fewer than {MAX_LENGTH} tokens", length)
    if problem.block_table is not None:
        checks.require(
            problem.k.shape[1], problem.k.name, "pages that are not empty", problem.k.shape
        )
    return problem


def scale_or_default(scale: Number | None, q: Tensor) -> Number:
    return scale or constant(q.shape[-1] ** -0.5)

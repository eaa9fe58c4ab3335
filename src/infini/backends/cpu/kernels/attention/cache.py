"""Reads keys and values from a cache, where they may be quantised or split into pieces."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from infini import jit
from infini.backends.cpu.kernels.attention.sequence import Traced
from infini.contracts.attention_problem import Attention
from infini.core import dtypes
from infini.jit import Array, Index, Span, Value
from infini.jit.conversions import stored_as, widen_words
from infini.jit.memory import Where

_Reader = Callable[[Span], Value]


class HeadSizes(NamedTuple):
    """The head sizes, which are compile-time constants of the kernels."""

    key: int
    value: int
    key_piece: int

    @classmethod
    def of(cls, problem: Attention) -> "HeadSizes":
        keys = problem.split_keys or problem.k
        return cls(problem.k.shape[-1], problem.v.shape[-1], keys.shape[-1])


@dataclasses.dataclass(frozen=True, eq=False)
class _Computed(Array):
    """A one-dimensional array whose loads call `read` instead of reading memory directly."""

    read: _Reader = dataclasses.field(kw_only=True)

    def load(self, where: Where, fill: float = 0) -> Value:
        return self.read(where if isinstance(where, Span) else self._locate(where)[1])


class Cache:
    """The key cache or the value cache. The "place" of a token's head is the list of its offsets in
    each of `arrays`."""

    def __init__(self, problem: Traced, sizes: HeadSizes, are_keys: bool) -> None:
        self.size = sizes.key if are_keys else sizes.value
        self._piece = sizes.key_piece if are_keys and problem.split_keys else None
        self._bias, self._cos_sin = problem.key_bias if are_keys else None, problem.rotary_table
        self._compute_dtype = dtypes.working_float(problem.q.dtype)
        data = (problem.split_keys or problem.k) if are_keys else problem.v
        scales = problem.key_scales if are_keys else problem.value_scales
        self.arrays = [data, scales] if scales else [data]
        self.is_scaled = scales is not None
        self._axes = (2 if self._piece else 1, 0)
        self.is_dense = data.has_unit_stride and not self._piece
        self.has_pairs = data.dtype is dtypes.bfloat16 and self.is_dense
        """Whether paired spans are the faster way to read the cache."""

    def strides(self, axis: int) -> list[Index]:
        """Returns each array's stride between slots (axis 1) or between heads (axis 2)."""
        pairs = zip(self.arrays, self._axes, strict=False)
        return [array.strides[axis - 3 - axes] for array, axes in pairs]

    def place(self, page: Value, slot: Value, head: Value) -> list[Index]:
        return [
            array.row(page, axes + 2).at(slot, head).offset
            for array, axes in zip(self.arrays, self._axes, strict=False)
        ]

    def _parts(self, place: Sequence[Index]) -> list[Array]:
        parts = []
        for array, axes, offset in zip(self.arrays, self._axes, place, strict=False):
            shape, strides = (array.shape[-axes:], array.strides[-axes:]) if axes else ((1,), (1,))
            parts.append(dataclasses.replace(array, shape=shape, strides=strides, offset=offset))
        return parts

    @property
    def square_channels(self) -> int:
        """How many channels `transposed_words` takes at once, or 0 if it cannot read this cache."""
        data, vector_bytes = self.arrays[0], jit.target().vector_bytes
        if not self.is_dense or self._bias or self._compute_dtype is not dtypes.float32:
            return 0
        return max(vector_bytes // 2, 16) // data.dtype.size

    def transposed_words(self, places: Sequence[Sequence[Index]], channel: Value) -> list[Value]:
        """Returns the stored 32-bit words, transposed so that each place has one lane.

        Shuffles limit the speed of decoding. Transposing words takes fewer of them than transposing
        floats, and loading two halves into one register saves some more.
        """
        span, bits = Span(channel, self.square_channels), stored_as(self.arrays[0].dtype)
        rows = [self._parts(place)[0].view(bits)[span].view(dtypes.uint32) for place in places]
        count = rows[0].lanes
        return jit.transpose([jit.pinned(jit.concatenate(rows[n::count])) for n in range(count)])

    def scale(self, place: Sequence[Index]) -> Value:
        return self._parts(place)[1][0].to(self._compute_dtype)

    def widened(self, words: Sequence[Value], scales: Value | None) -> Iterator[Value]:
        """Yields a vector for each channel in the words, with the values that `line` has."""
        for word in words:
            for channel in widen_words(jit.pinned(word), self.arrays[0].dtype):
                channel = channel.to(self._compute_dtype)
                yield channel if scales is None else channel * scales

    def line(self, place: Sequence[Index], head: Value, key: Index) -> Array:
        """Returns one head of one token as an array of floats."""
        data, *scales = self._parts(place)
        if not (scales or self._piece):
            return data

        def read(span: Span) -> Value:
            if self._piece:
                values = _in_pieces(span, self._piece, self.size, lambda n, part: data[n, part])
            else:
                values = data[span]
            if not scales:
                return values
            values = values.to(self._compute_dtype) * self.scale(place)
            if self._bias and self._cos_sin:
                values = self._with_bias(values, span, self._bias.at(head), self._cos_sin.at(key))
            return values

        return _Computed(data.base, data.dtype, (self.size,), (1,), read=read)

    def _with_bias(self, values: Value, span: Span, bias: Array, cos_sin: Array) -> Value:
        half, dtype = self.size // 2, dtypes.working_float(bias.dtype)

        def read(source: Callable[[Value, Span], Value]) -> Value:
            return _in_pieces(span, half, self.size, source).to(self._compute_dtype)

        own = read(lambda n, part: bias[part.moved(n * half)])
        other = read(lambda n, part: bias[part.moved(half - n * half)] * (2 * n - 1).to(dtype))
        cos, sin = read(lambda _, part: cos_sin[part]), read(lambda _, p: cos_sin[p.moved(half)])
        return jit.fma(other, sin, jit.fma(own, cos, values))


def _in_pieces(span: Span, width: int, size: int, read: Callable[[Value, Span], Value]) -> Value:
    """Loads a span of a line of `size` elements that is stored in pieces of `width`, by calling
    `read(piece, span)`.

    Lanes beyond the line's end repeat its last ones.
    """
    lanes, parts = math.gcd(width, span.lanes), []
    for distance in range(0, span.lanes, lanes):
        start = jit.index(span.start + distance).view(dtypes.uint64)
        start = start if span.length is None else jit.minimum(start, size - lanes)
        parts.append(read(jit.index(start // width), Span(jit.index(start % width), lanes)))
    return jit.concatenate(parts)

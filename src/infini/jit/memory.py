"""Strided arrays. Loads widen narrow floats to float32, and stores round to the array's dtype."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

from infini.core.dtypes import DType, bfloat16, bool_, int32, int64, uint32
from infini.core.tensor import dense_strides
from infini.jit import conversions
from infini.jit.lanes import iota, shuffle
from infini.jit.trace import OUT_OF_BOUNDS, TraceError, current
from infini.jit.values import (
    Index,
    Value,
    constant,
    emit,
    index,
    ir_type,
    maximum,
    minimum,
    select,
    type_suffix,
    unify,
)

CACHE_LINE = 64


class Span(NamedTuple):
    """A run of `lanes` elements along an array's last axis."""

    start: Index
    lanes: int
    length: Index | None = None
    """The number of valid elements in a partial span. The other lanes are neither read nor
    written."""
    paired: bool = False
    """Whether the lanes hold the even elements and then the odd ones, which is faster for
    bfloat16."""

    def mask(self) -> Value:
        if self.length is None:
            return constant(True, bool_, self.lanes)
        return iota(self.lanes) < minimum(maximum(self.length, 0), self.lanes).to(int32)

    def positions(self) -> Value:
        """Returns each lane's index along the axis, as int32."""
        order = iota(self.lanes)
        return (_evens_first(order) if self.paired else order) + index(self.start).to(int32)

    def moved(self, distance: Index) -> Span:
        return self._replace(start=self.start + distance)


Where = Index | Span | tuple[Index | Span, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Array:
    """A strided view of memory inside a kernel. Strides and offsets count elements.

    One index per axis gives a scalar, and a `Span` as the last index gives a vector. Any stride
    works, but a last stride that is known to be 1 at trace time is fast.
    """

    base: str
    dtype: DType
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]
    bounds: tuple[Index, Index] | None = None
    """The lowest and highest offsets that may be accessed. They are set only in checked mode."""
    offset: Index = 0

    @property
    def has_unit_stride(self) -> bool:
        """Whether the last axis is known to have stride 1."""
        return isinstance(self.strides[-1], int) and self.strides[-1] == 1

    @property
    def transposed(self) -> Array:
        shape, strides = ((*axes[:-2], axes[-1], axes[-2]) for axes in (self.shape, self.strides))
        return self.restrided(shape, strides)

    def restrided(self, shape: tuple[Index, ...], strides: tuple[Index, ...]) -> Array:
        return Array(self.base, self.dtype, shape, strides, self.bounds, self.offset)

    def view(self, dtype: DType) -> Array:
        """Reinterprets the memory as `dtype`, which must have the same size, or may be smaller if
        the last axis has stride 1."""
        ratio = self.dtype.size // dtype.size
        if ratio == 1:
            return dataclasses.replace(self, dtype=dtype)
        if not (ratio and self.has_unit_stride):
            raise TraceError(f"this array of {self.dtype} cannot be viewed as {dtype}")
        shape = (*self.shape[:-1], self.shape[-1] * ratio)
        strides = (*[stride * ratio for stride in self.strides[:-1]], 1)
        bounds = self.bounds and (self.bounds[0] * ratio, self.bounds[1] * ratio + ratio - 1)
        return Array(self.base, dtype, shape, strides, bounds, self.offset * ratio)

    def at(self, *indices: Index) -> Array:
        """Returns the subarray at these indices of the leading axes, like NumPy's `array[i, j]`."""
        moved, count = self.shifted(*indices), len(indices)
        return moved.restrided(self.shape[count:], self.strides[count:])

    def shifted(self, *distances: Index) -> Array:
        """Returns a view whose origin is moved along the leading axes. The shape is unchanged."""
        offset = self.offset
        for distance, stride in zip(distances, self.strides, strict=False):
            offset = _plus(offset, _times(distance, stride))
        return Array(self.base, self.dtype, self.shape, self.strides, self.bounds, offset)

    def pinned(self) -> Array:
        """Returns the same array, with the address of its origin in a register of its own. LLVM
        would otherwise use base-plus-index addressing, for which Intel processors split a load from
        its arithmetic."""
        base = current().assign(f'call ptr asm "", "=r,0"(ptr {self.pointer()}) memory(none)')
        bounds = self.bounds and (self.bounds[0] - self.offset, self.bounds[1] - self.offset)
        return Array(base, self.dtype, self.shape, self.strides, bounds)

    def row(self, number: Index, kept_axes: int = 1) -> Array:
        """Returns the subarray of the last `kept_axes` axes. `number` is a flat, row-major index
        over all the other axes."""
        indices = []
        for size in reversed(self.shape[1 : len(self.shape) - kept_axes]):
            indices.append(index(number) % size)
            number = index(number) // size
        return self.at(number, *reversed(indices))

    def __getitem__(self, where: Where) -> Value:
        return self.load(where)

    def __setitem__(self, where: Where, value: Value | float) -> None:
        self.store(where, value)

    def load(self, where: Where, fill: float = 0) -> Value:
        """Loads a scalar or a vector. Lanes beyond the span's length hold `fill`."""
        line, span = self._locate(where)
        if self._holds_pairs(span):
            return conversions.widen_pairs(line._read(uint32, span.lanes // 2))
        bits = conversions.stored_as(self.dtype)
        if span.length is None and self.has_unit_stride:
            raw = line._read(bits, span.lanes)
        elif span.length is None and (span.lanes == 1 or _is(self.strides[-1], 0)):
            raw = line._read(bits, 1).broadcast(span.lanes)
        else:
            raw = line._masked("load", "gather", span, constant(0, bits, span.lanes))
        value = conversions.widen(raw, self.dtype)
        if span.length is not None and fill != 0:
            value = select(span.mask(), value, fill)
        return _evens_first(value) if span.paired else value

    def load_once(self, *indices: Index) -> Value:
        """Loads an integer that another thread may be changing. The load is volatile, so LLVM
        cannot repeat it, and the value that is checked is the value that is used."""
        line, _ = self._locate(indices)
        kind = ir_type(self.dtype, 1)
        return emit(self.dtype, 1, f"load volatile {kind}, ptr {line.pointer()}, align 1")

    def store(self, where: Where, value: Value | float, streaming: Value | None = None) -> None:
        """Stores a scalar or a vector. If `streaming` is true at run time, a whole, aligned vector
        is written with a non-temporal store, which bypasses the caches. Only x86 does this."""
        line, span = self._locate(where)
        if not isinstance(value, Value):
            (value,) = unify(value)
        value = value.broadcast(span.lanes)
        if self._holds_pairs(span):
            return line._write(conversions.narrow_pairs(value), streaming)
        bits = conversions.narrow(
            conversions.interleaved(value) if span.paired else value, self.dtype
        )
        if span.length is None and (self.has_unit_stride or span.lanes == 1):
            return line._write(bits, streaming)
        line._masked("store", "scatter", span, bits)
        return None

    def prefetch(self, *indices: Index, level: int = 1) -> None:
        """Prefetches a cache line into the cache of this `level`. The address need not be valid."""
        address = ("ptr", self.shifted(*indices).pointer())
        hints = (("i32", "0"), ("i32", str(4 - level)), ("i32", "1"))
        current().call("void", "prefetch.p0", address, *hints)

    def prefetch_span(self, span: Span) -> None:
        """Prefetches a span of a one-dimensional array into L2, if the stride is known to be 1."""
        for offset in range(
            0, span.lanes if self.has_unit_stride else 0, CACHE_LINE // self.dtype.size
        ):
            self.prefetch(span.start + offset, level=2)

    def address(self) -> Value:
        return emit(int64, 1, f"ptrtoint ptr {self.pointer()} to i64")

    def _holds_pairs(self, span: Span) -> bool:
        return (
            span.paired and span.length is None and self.dtype is bfloat16 and self.has_unit_stride
        )

    def _locate(self, where: Where) -> tuple[Array, Span]:
        *leading, last = (where,) if isinstance(where, Span | Value | int) else where
        if len(leading) + 1 != len(self.shape) or any(isinstance(i, Span) for i in leading):
            raise TraceError(
                f"this array needs {len(self.shape)} indices, and only the last may span"
            )
        span = last if isinstance(last, Span) else Span(last, 1)
        line = self.shifted(*leading, span.start)  # type: ignore[arg-type]
        line.check(span)
        return line, span

    def pointer(self) -> str:
        offset = index(self.offset).ref
        return current().assign(f"getelementptr i{self.dtype.bits}, ptr {self.base}, i64 {offset}")

    def _read(self, dtype: DType, lanes: int) -> Value:
        return emit(dtype, lanes, f"load {ir_type(dtype, lanes)}, ptr {self.pointer()}, align 1")

    def _write(self, bits: Value, streaming: Value | None) -> None:
        trace = current()
        store = f"store {bits.type} {bits.ref}, ptr {self.pointer()}"
        size = min(bits.lanes * bits.dtype.size, trace.target.vector_bytes)
        if streaming is None or size < 16 or trace.target.architecture != "x86_64":
            return trace.emit(f"{store}, align 1")
        around, through, done = (trace.fresh(name) for name in ("around", "through", "stored"))
        aligned = (self.address() & size - 1).equals(0)
        trace.emit(f"br i1 {(streaming & aligned).ref}, label %{around}, label %{through}")
        # The empty assembly keeps LLVM from merging the two stores into a plain one.
        fence = '\n  call void asm sideeffect "", ""()'
        for label, suffix in ((around, f"{size}, !nontemporal !0{fence}"), (through, "1")):
            trace.begin_block(label)
            trace.emit(f"{store}, align {suffix}")
            trace.emit(f"br label %{done}")
        return trace.begin_block(done)

    def _masked(self, dense: str, strided: str, span: Span, data: Value) -> Value:
        """Emits a masked load, store, gather or scatter. `data` is the value to store or, for a
        load, the value of the lanes that are masked off."""
        trace, lanes = current(), span.lanes
        name, place = f"{dense}.{type_suffix(data.dtype, lanes)}.p0", ("ptr", self.pointer())
        if not self.has_unit_stride:
            steps = iota(lanes, int64) * self.strides[-1]
            pointers = f"getelementptr i{self.dtype.bits}, ptr {place[1]}, {steps.type} {steps.ref}"
            name = f"{strided}.{type_suffix(data.dtype, lanes)}.v{lanes}p0"
            place = (f"<{lanes} x ptr>", trace.assign(pointers))
        alignment, mask = ("i32", "1"), span.mask().typed
        if dense == "store":
            trace.call("void", f"masked.{name}", data.typed, place, alignment, mask)
            return data
        ref = trace.call(data.type, f"masked.{name}", place, alignment, mask, data.typed)
        return Value(data.dtype, lanes, ref, trace.scopes[-1])

    def check(self, span: Span) -> None:
        if self.bounds is None:
            return
        count = index(span.lanes) if span.length is None else minimum(span.length, span.lanes)
        first = index(self.offset)
        last = first + (count - 1) * self.strides[-1]
        outside = (minimum(first, last) < self.bounds[0]) | (maximum(first, last) > self.bounds[1])
        trace = current()
        bad, good = trace.fresh("outside"), trace.fresh("inside")
        trace.emit(f"br i1 {(outside & (count > 0)).ref}, label %{bad}, label %{good}")
        trace.begin_block(bad)
        trace.emit(f"ret i32 {OUT_OF_BOUNDS}")
        trace.begin_block(good)


def scratch(dtype: DType, *shape: int) -> Array:
    """Returns an uninitialised, contiguous array that is private to this thread for one task."""
    trace = current()
    base = trace.fresh("%buffer")
    trace.variables.append(f"  {base} = getelementptr i8, ptr %scratch, i64 {trace.scratch_bytes}")
    count = math.prod(shape)
    trace.scratch_bytes += -(-count * dtype.size // CACHE_LINE) * CACHE_LINE
    bounds = (0, count - 1) if trace.target.checked else None
    return Array(base, dtype, shape, dense_strides(shape), bounds)


def _is(number: Index, known: int) -> bool:
    return isinstance(number, int) and number == known


def _plus(left: Index, right: Index) -> Index:
    return right if _is(left, 0) else left if _is(right, 0) else left + right


def _times(distance: Index, stride: Index) -> Index:
    if _is(distance, 0) or _is(stride, 0):
        return 0
    distance = index(distance) if isinstance(distance, Value) else distance
    return distance if _is(stride, 1) else distance * stride


def _evens_first(vector: Value) -> Value:
    return shuffle(vector, vector, [*range(0, vector.lanes, 2), *range(1, vector.lanes, 2)])

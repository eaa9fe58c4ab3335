"""Moving values between the lanes of vectors. Lane counts are powers of two."""

import operator
from collections.abc import Callable, Iterable, Sequence

from infini.core import dtypes
from infini.core.dtypes import DType
from infini.jit.trace import current
from infini.jit.values import Index, Value, constant, emit, index, ir_type, maximum, minimum

_CHEAP_SHUFFLE_BYTES = 16  # x86 shuffles are cheapest within each 16 bytes of a register.


def constants(numbers: Sequence[int], dtype: DType) -> Value:
    """A vector with one of the numbers in each lane."""
    if len(numbers) == 1:
        return constant(numbers[0], dtype)
    items = [f"{ir_type(dtype, 1)} {constant(number, dtype).ref}" for number in numbers]
    return Value(dtype, len(items), f"<{', '.join(items)}>")


def iota(lanes: int, dtype: DType = dtypes.int32) -> Value:
    """Returns a vector whose lanes are 0, 1, 2 and so on."""
    return constants(range(lanes), dtype)


def lane(vector: Value, position: Index) -> Value:
    if vector.lanes == 1:
        return vector
    operands = f"{vector.type} {vector.ref}, i64 {index(position).ref}"
    return emit(vector.dtype, 1, f"extractelement {operands}")


def shuffle(first: Value, second: Value, positions: Iterable[int]) -> Value:
    """Returns the lanes at `positions` in the concatenation of `first` and `second`."""
    picks = list(positions)
    if len(picks) == 1:
        return lane((first, second)[picks[0] // first.lanes], picks[0] % first.lanes)
    if first.lanes == 1:
        low, high = first.broadcast(2), second.broadcast(2)
        return shuffle(low, high, [2 * pick for pick in picks])
    mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
    operands = f"{first.type} {first.ref}, {second.type} {second.ref}, {mask}"
    return emit(first.dtype, len(picks), f"shufflevector {operands}")


def split(vector: Value, lanes: int) -> list[Value]:
    if vector.lanes <= lanes:
        return [vector]
    return [shuffle(vector, vector, range(i, i + lanes)) for i in range(0, vector.lanes, lanes)]


def concatenate(vectors: Sequence[Value]) -> Value:
    if len(vectors) == 1:
        return vectors[0]
    half = len(vectors) // 2
    first, second = concatenate(vectors[:half]), concatenate(vectors[half:])
    return shuffle(first, second, range(2 * first.lanes))


def fold(vector: Value, combine: Callable[[Value, Value], Value], lanes: int = 1) -> Value:
    """Combines the halves of the vector until `lanes` are left."""
    while vector.lanes > lanes:
        vector = combine(*split(vector, vector.lanes // 2))
    return vector


def reduce_sum(vector: Value) -> Value:
    return fold(vector, operator.add)


def reduce_max(vector: Value) -> Value:
    """Returns the largest lane. The result is unspecified if a lane is NaN."""
    return fold(vector, maximum)


def reduce_min(vector: Value) -> Value:
    """Returns the smallest lane. The result is unspecified if a lane is NaN."""
    return fold(vector, minimum)


def bits_of(mask: Value) -> Value:
    """Returns an int64 whose bit i is lane i of `mask`."""
    if mask.lanes == 1:
        return index(mask)
    bits = current().assign(f"bitcast {mask.type} {mask.ref} to i{mask.lanes}")
    widen = "zext" if mask.lanes < 64 else "bitcast"
    return emit(dtypes.int64, 1, f"{widen} i{mask.lanes} {bits} to i64")


def _group(vector: Value) -> int:
    return min(vector.lanes, _CHEAP_SHUFFLE_BYTES // vector.dtype.size)


def _zip(first: Value, second: Value) -> tuple[Value, Value]:
    """Interleaves two vectors within each 16-byte group of lanes. Returns the interleaved low
    halves of the groups, and the interleaved high halves."""
    lanes, group = first.lanes, _group(first)
    low = [i - i % group + i % group // 2 + i % 2 * lanes for i in range(lanes)]
    return shuffle(first, second, low), shuffle(first, second, [i + group // 2 for i in low])


def _exchange(first: Value, second: Value, block: int) -> tuple[Value, Value]:
    """Swaps the odd blocks of `first` with the even blocks of `second`."""
    lanes = first.lanes
    even = [i + lanes - block if i & block else i for i in range(lanes)]
    return shuffle(first, second, even), shuffle(first, second, [i + block for i in even])


def transpose(square: Sequence[Value]) -> list[Value]:
    """Transposes a square matrix that is given as one vector per row. If there are fewer vectors
    than lanes, they hold several squares side by side, and each is transposed. A square must be at
    least 16 bytes wide."""
    rows, group = list(square), _group(square[0])
    for _ in range(group.bit_length() - 1):
        rows = [
            zipped
            for start in range(0, len(rows), group)
            for i in range(start, start + group // 2)
            for zipped in _zip(rows[i], rows[i + group // 2])
        ]
    block = group
    while block < len(rows):
        for i in range(len(rows)):
            if not i & block:
                rows[i], rows[i + block] = _exchange(rows[i], rows[i + block], block)
        block *= 2
    return rows


def sum_each(vectors: Sequence[Value]) -> Value:
    """Returns a vector whose lane i is the sum of the lanes of `vectors[i]`. This takes about three
    operations per input vector."""
    lanes, count = vectors[0].lanes, 1 << (len(vectors) - 1).bit_length()
    sums = [*vectors, *[constant(0, vectors[0].dtype, lanes)] * (count - len(vectors))]
    block = 1
    while len(sums) > 1 and block < lanes:
        pairs = zip(sums[::2], sums[1::2], strict=True)
        sums = [
            operator.add(*(_exchange(a, b, block) if block > 1 else _zip(a, b))) for a, b in pairs
        ]
        block *= 2
    return fold(concatenate(sums), operator.add, count)

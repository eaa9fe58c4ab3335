"""The register tile, and the scratch layouts that feed it.

A tile holds `rows` x `vectors` accumulators. Each step broadcasts one element of each of `rows`
widened lines against `vectors` vectors of a panel, whose lanes are the other operand's lines.

The dtype of scratch memory, `work`, says what a step does:

- float32 or float64: one product of widened operands.
- `PAIRS`: two products of bfloat16 neighbours, which share a word, added to a float32.
- int32: products of int8 neighbours. With byte dots there are four, read as one int32; one side has
  to be unsigned, so 128 is added to it and its `excess` taken off again. Otherwise there are two,
  read as one int16 and widened, which x86 multiplies and adds at once.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from infini import jit
from infini.core import dtypes
from infini.core.dtypes import DType, bfloat16, float32, int8, int16, int32, uint16, uint32
from infini.jit import Array, Index, Span, Value, Variable
from infini.jit.formats import narrow_pairs
from infini.jit.lanes import shuffle

UNROLL = 4
PAIRS = uint32
_TWO_ONES, _FOUR_SIGNS = 0x3F803F80, 0x80808080
Accumulators = list[list[Variable]]


class Tile(NamedTuple):
    rows: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def spans(self, vectors: int) -> list[Span]:
        return [Span(vector * self.lanes, self.lanes) for vector in range(vectors)]


def work_for(target: jit.Target, left: DType, right: DType, out: DType) -> DType:
    work = dtypes.working_float(left, right, out)
    is_paired = target.has("avx512bf16") and left is right is bfloat16 and work is float32
    return PAIRS if is_paired else work


def sum_dtype(work: DType) -> DType:
    return float32 if work is PAIRS else work


def per_word(work: DType) -> int:
    """How many of an operand's elements one of scratch memory holds."""
    return 2 if work is PAIRS else 1


def words(count: Index, work: DType) -> Index:
    return count + 1 >> 1 if work is PAIRS else count


def elements(line: Array) -> Array:
    """Scratch memory as it is written one operand's element at a time."""
    return line.view(bfloat16) if line.dtype is PAIRS else line


def each_case(number: Value, cases: range) -> Iterator[int]:
    """Traces the loop's body once for each value that `number` may have, and runs the right one."""
    for case in cases:
        with jit.when(number.equals(case)):
            yield case


def zeros(work: DType, rows: int, vectors: int) -> Accumulators:
    zero = jit.constant(0, sum_dtype(work), jit.lanes_of(work))
    return [[Variable(zero) for _ in range(vectors)] for _ in range(rows)]


def widened(values: Value, work: DType) -> Value:
    if work is int32 and values.dtype is int16:
        return values.view(int8).to(int16).view(int32)
    return values.to(work)


def read_words(source: Array, span: Span, work: DType) -> Value:
    """The span of an operand's line, as scratch memory holds it."""
    if work is PAIRS:
        return source.view(uint16)[span].view(PAIRS)
    return widened(source[span], work)


def read_across(rows: Array, first: Value, count: Value, span: Span, work: DType) -> Value:
    """A step's words from an operand that is stored depth first, in `count` rows."""
    if work is not PAIRS:
        return widened(rows[first, span], work)
    low, high = (rows.view(uint16)[k, span] for k in (first, jit.minimum(first + 1, count - 1)))
    return low.to(PAIRS) | jit.select(first + 1 < count, high.to(PAIRS) << 16, 0)


def as_word(values: list[Value], work: DType) -> Value:
    """The vectors for one step of depth, as scratch memory holds them."""
    return narrow_pairs(jit.concatenate(values)) if work is PAIRS else values[0]


def add_word(word: Value, total: Value) -> Value:
    if word.dtype is PAIRS:
        return jit.dot_pairs(word, jit.constant(_TWO_ONES, PAIRS, word.lanes), total)
    return total + word


def multiply_add(left: Value, right: Value, total: Value) -> Value:
    if left.dtype is PAIRS:
        return jit.dot_pairs(left, right, total)
    if total.dtype.is_float:
        return jit.fma(left, right, total)
    if jit.target().has("avx512vnni"):
        return jit.dot_bytes(left ^ _FOUR_SIGNS, right, total)
    products = left.view(int16).to(int32) * right.view(int16).to(int32)
    even, odd = (shuffle(products, products, range(n, products.lanes, 2)) for n in (0, 1))
    return total + (even + odd)


def has_excess(work: DType) -> bool:
    return work is int32 and jit.target().has("avx512vnni")


def excess(rights: Array, count: Index) -> Value:
    """What `multiply_add` adds beyond the products, if given the first vector of `count` rows."""
    ((total,),), zero = zeros(int32, 1, 1), jit.constant(0, int32, jit.lanes_of(int32))
    for k in jit.loop(count):
        total.value += multiply_add(zero, rights[k, Span(0, zero.lanes)], zero)
    return total.value


def lines_of(matrix: Array, count: int) -> list[Array]:
    return [matrix.at(row) for row in range(count)]


def accumulate(
    sums: Accumulators,
    lines: Sequence[Array],
    panel: Array,
    depth: Index,
    each_round: Callable[[Value], None] | None = None,
) -> None:
    """`sums[row][vector] += lines[row][k] * panel[k, vector]` for all k below `depth`.

    The lines are scratch memory, or an operand that already has the same bits.
    `each_round` is given k once in every `UNROLL` steps, to spread prefetches over the work.
    """
    lanes = jit.lanes_of(panel.dtype)

    def step(k: Index) -> None:
        vectors = [panel[k, Span(number * lanes, lanes)] for number in range(len(sums[0]))]
        for line, totals in zip(lines, sums, strict=True):
            word = read_words(line, Span(2 * k, 2), PAIRS) if line.dtype is bfloat16 else line[k]
            factor = word.spread(lanes)
            for total, vector in zip(totals, vectors, strict=True):
                total.value = multiply_add(factor, vector, total.value)

    whole = depth & -UNROLL
    for start in jit.loop(0, whole, UNROLL):
        if each_round:
            each_round(start)
        for offset in range(UNROLL):
            step(start + offset)
    if not isinstance(depth, int) or depth % UNROLL:
        for k in jit.loop(whole, depth):
            step(k)


def widen_line(source: Array, line: Array, count: Index) -> None:
    """Converts `count` elements into scratch memory, with zeros up to the next whole vector."""
    work = line.dtype
    for span in jit.spans(count, jit.lanes_of(work) * per_word(work)):
        values = read_words(source, span, work)
        line[Span(words(span.start, work), values.lanes)] = values


def clear_line(line: Array, count: Index) -> None:
    lanes = jit.lanes_of(line.dtype)
    for start in jit.loop(0, words(count, line.dtype), lanes):
        line[Span(start, lanes)] = 0.0


def transpose_square(source: Array, out: Array) -> None:
    """Transposes the square of one vector's size at the origin of two scratch arrays."""
    span = Span(0, jit.lanes_of(source.dtype))
    for row, vector in enumerate(jit.transpose([source[row, span] for row in range(span.lanes)])):
        out[row, span] = vector


def padded(count: int, dtype: DType) -> int:
    """A row length of an odd number of cache lines, so that rows spread over the cache's sets."""
    per_line = 64 // dtype.size
    return (jit.ceil_div(count, per_line) | 1) * per_line

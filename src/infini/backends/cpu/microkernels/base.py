"""What a microkernel provides, and the loops that all of them share."""

import abc
from collections.abc import Callable, Sequence
from typing import ClassVar

from infini import jit
from infini.backends.cpu.microkernels import tiles
from infini.core.dtypes import DType
from infini.jit import Array, Index, Span, Value

UNROLL = 4
"""How many steps one round of `Microkernel.accumulate` takes."""


class Microkernel(abc.ABC):
    """One multiply-add instruction, with its register tile and the packing that feeds it.

    A word is one lane of the instruction's operands, and holds `kr` neighbouring depths. Scratch
    memory is made of words. A kernel takes a microkernel as a compile-time constant.

    The packing methods here suit words of one element. Others override those that they use.
    """

    name: ClassVar[str]
    features: ClassVar[tuple[str, ...]] = ()
    """The processor features that the microkernel needs."""
    kr: ClassVar[int] = 1
    """How many depths one step multiplies."""
    words_at_once: ClassVar[int] = 1
    """How many steps an instruction of `multiply_tile` takes."""
    word_dtype: ClassVar[DType]
    accumulator_dtype: ClassVar[DType]
    element_dtype: ClassVar[DType]
    """What an element of an operand's array becomes in scratch memory: a word, or part of one."""
    group_dtype: ClassVar[DType | None] = None
    """If set, the planner views each `kr` neighbours of the operands as one such integer, and all
    depths count these elements."""
    needs_compensation: ClassVar[bool] = False
    """Whether `multiply_add` adds a term that depends on its `rhs` alone, beyond the products."""

    def __init__(self, target: jit.Target) -> None:
        self.lanes = target.lanes(self.word_dtype)
        self.per_word = self.word_dtype.size // self.element_dtype.size
        """How many elements share a word. It is a power of two."""
        # Rows with a power-of-two stride share an L1 set, so six rows leave two of its eight ways
        # for the packed panel.
        self.mr, self.nr = 6, (4 if target.registers >= 32 else 2) * self.lanes

    def __repr__(self) -> str:
        return self.name

    @property
    def tile(self) -> tiles.Tile:
        return tiles.Tile(self.mr, self.nr, self.lanes)

    @abc.abstractmethod
    def accepts(self, lhs: DType, rhs: DType, out: DType) -> bool:
        """Whether the microkernel can multiply these dtypes precisely enough for `out`."""

    @abc.abstractmethod
    def multiply_add(self, lhs: Value, rhs: Value, total: Value) -> Value:
        """Returns `total` plus, in each lane, the dot product of two words."""

    # Packing.

    def word_of(self, element: Index) -> Index:
        """Returns the number of the word that holds this element."""
        return element >> self.per_word.bit_length() - 1 if self.per_word > 1 else element

    def words(self, count: Index) -> Index:
        """Returns how many words `count` elements take."""
        return self.word_of(count + (self.per_word - 1)) if self.per_word > 1 else count

    def widened(self, elements: Value) -> Value:
        """Converts each loaded element to a word."""
        return elements.to(self.word_dtype)

    def read_words(self, source: Array, span: Span) -> Value:
        """Loads a span along an operand's depth as words."""
        return self.widened(source[span])

    def read_across(self, rows: Array, first: Value, k: Value, span: Span) -> Value:
        """Loads the words that begin at the depth `first` of an operand stored as `[k, n]`."""
        return self.widened(rows[first, span])

    def interleave(self, lines: Sequence[Array], span: Span) -> Value:
        """Loads a span of `per_word` lines, of neighbouring depths, as words."""
        return self.widened(lines[0][span])

    def as_word(self, values: list[Value]) -> Value:
        """Packs `per_word` computed vectors, of neighbouring depths, into one vector of words."""
        return values[0]

    def widen_line(self, source: Array, line: Array, count: Index) -> None:
        """Packs `count` elements along the depth, with zeros up to the next whole vector."""
        for span in jit.spans(count, self.lanes * self.per_word):
            values = self.read_words(source, span)
            line[Span(self.words(span.start), values.lanes)] = values

    def pack_row(
        self, row: Array, n: Index, panel: Array, depth: Value, origin: Value, first: Value
    ) -> None:
        """Packs `n` elements of one `depth` into a panel that begins at the depth `origin`.

        Depths arrive in order from `first` on. Those absent from a word count as 0.
        """
        self.widen_line(row, panel.at(depth - origin), n)

    # Accumulation.

    def zeros(self, rows: int, vectors: int) -> tiles.Accumulators:
        return tiles.zeros(self.accumulator_dtype, rows, vectors)

    def add_word(self, word: Value, total: Value) -> Value:
        """Returns `total` plus the elements of a word that `as_word` made."""
        return total + word

    def compensation(self, panel: Array, steps: Index) -> Value:
        """Returns what `accumulate` adds beyond the products, for the panel's first vector."""
        ((total,),), zero = self.zeros(1, 1), jit.constant(0, self.word_dtype, self.lanes)
        for k in jit.loop(steps):
            total.value += self.multiply_add(zero, panel[k, Span(0, self.lanes)], zero)
        return total.value

    def accumulate(
        self,
        sums: tiles.Accumulators,
        lines: Sequence[Array],
        panel: Array,
        steps: Index,
        each_round: Callable[[Value], None] | None = None,
    ) -> None:
        """`sums[row][vector] += lines[row][k] . panel[k, vector]` for each word k below `steps`.

        The lines hold words or `element_dtype`. `each_round` is given k once in every `UNROLL`
        steps, to spread prefetches over the work.
        """
        whole = steps & -UNROLL
        for start in jit.loop(0, whole, UNROLL):
            if each_round:
                each_round(start)
            for offset in range(UNROLL):
                self.step(sums, lines, panel, start + offset)
        if not isinstance(steps, int) or steps % UNROLL:
            for k in jit.loop(whole, steps):
                self.step(sums, lines, panel, k)

    def step(
        self, sums: tiles.Accumulators, lines: Sequence[Array], panel: Array, k: Index
    ) -> None:
        lanes = self.lanes
        vectors = [panel[k, Span(number * lanes, lanes)] for number in range(len(sums[0]))]
        for line, totals in zip(lines, sums, strict=True):
            factor = jit.as_factor(self.words_of(line, k, 1), lanes)
            for total, vector in zip(totals, vectors, strict=True):
                total.value = self.multiply_add(factor, vector, total.value)

    def words_of(self, line: Array, k: Index, count: int) -> Value:
        if line.dtype is self.word_dtype:
            return line[Span(k, count)]
        return self.read_words(line, Span(self.per_word * k, self.per_word * count))

    def arrange(self, panels: Array, n: Value, steps: Index) -> None:  # noqa: B027
        """Puts `n` packed lines in the order in which `multiply_tile` reads them. Both have to
        start at multiples of `UNROLL` steps."""

    def multiply_tile(
        self,
        sums: tiles.Accumulators,
        lines: Sequence[Array],
        panel: Array,
        steps: Index,
        each_round: Callable[[Value], None] | None,
    ) -> None:
        """Does the same as `accumulate`, for a panel that `arrange` has reordered."""
        self.accumulate(sums, lines, panel, steps, each_round)

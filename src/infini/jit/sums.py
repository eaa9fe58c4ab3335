"""Sums whose error does not grow with their length.

Adding n equal float32 terms in sequence gives a relative error of up to 2e-8 n, because all the
additions round the same way. So a long sum is cut at fixed positions into blocks, called stretches,
and the stretches' sums are combined by compensated addition.
"""

import contextlib
import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from infini.core.dtypes import DType
from infini.jit.control import Variable, loop, spans, when
from infini.jit.lanes import reduce_sum, split
from infini.jit.memory import Array, Span, scratch
from infini.jit.trace import lanes_of
from infini.jit.values import Index, Value, constant, fma, index, maximum, minimum, select

_SPANS_IN_A_STRETCH = 128


class Total(Protocol):
    """An accumulator, in a register or in memory."""

    @property
    def value(self) -> Value: ...
    @value.setter
    def value(self, new: Value) -> None: ...


class Cell:
    """A `Total` in memory."""

    def __init__(self, line: Array, place: Span | Index) -> None:
        self._line, self._place = line, place

    @property
    def value(self) -> Value:
        return self._line[self._place]

    @value.setter
    def value(self, new: Value) -> None:
        self._line[self._place] = new


class Stretch(NamedTuple):
    """The terms from `start` to `stop`."""

    start: Value
    stop: Value
    is_first: Value
    is_last: Value

    def carrying(self) -> contextlib.AbstractContextManager[None]:
        """Returns the branch for the calls of `carry`, which a sum of one stretch skips."""
        return when(~(self.is_first & self.is_last))

    def carry(self, total: Total, bank: Total) -> None:
        """Adds `total` to `bank`, which holds the sum of the earlier stretches and need not be
        initialised.

        `total` is then set to the rounding error of that addition, from which the next stretch
        continues. After the last stretch, `total` is set to the whole sum instead.
        """
        recent = total.value
        earlier = select(self.is_first, 0, bank.value)
        bank.value = both = earlier + recent
        added = both - earlier
        lost = (earlier - (both - added)) + (recent - added)  # Knuth's two-sum, which is exact.
        if lost.dtype.is_float:
            lost = select(abs(lost) < math.inf, lost, 0)
        total.value = select(self.is_last, both, lost)

    def carry_lines(self, totals: Array, banks: Array, count: Index) -> None:
        """Applies `carry` to `count` sums in scratch memory that is padded to whole vectors."""
        lanes = lanes_of(totals.dtype)
        for start in loop(0, count, lanes):
            span = Span(start, lanes)
            self.carry(Cell(totals, span), Cell(banks, span))


def stretches(start: Index, stop: Index, size: Index) -> Iterator[Stretch]:
    """Loops over stretches of `size` terms. An empty range yields one empty stretch."""
    for first in loop(start, maximum(stop, start + 1), size):
        end = first + size
        yield Stretch(first, minimum(end, stop), first.equals(start), end >= stop)


def summing(totals: Sequence[Total], count: Index, size: int) -> Iterator[Stretch]:
    """Loops over the stretches of `count` terms, and carries the totals after each."""
    for stretch in stretches(0, index(count), size):
        yield stretch
        with stretch.carrying():
            for total in totals:
                like = total.value
                stretch.carry(total, Cell(scratch(like.dtype, like.lanes), Span(0, like.lanes)))


class Sum:
    """A running sum of vectors that are up to `registers` registers wide. Each register has its own
    accumulator, so the additions do not wait for each other."""

    def __init__(self, dtype: DType, registers: int = 4) -> None:
        self.lanes = lanes_of(dtype)
        self.chains = [Variable(constant(0, dtype, self.lanes)) for _ in range(registers)]

    def add(self, vector: Value) -> None:
        for number, piece in enumerate(split(vector, self.lanes)):
            self.chains[number].value += piece

    def add_product(self, left: Value, right: Value) -> None:
        pieces = zip(split(left, self.lanes), split(right, self.lanes), strict=True)
        for number, (a, b) in enumerate(pieces):
            self.chains[number].value = fma(a, b, self.chains[number].value)

    def total(self) -> Value:
        return reduce_sum(functools.reduce(operator.add, (chain.value for chain in self.chains)))


def summed_spans(
    sums: Sequence[Sum], count: Index, unroll: int = 1, paired: bool = False
) -> Iterator[Span]:
    """Yields spans like `spans`, for a loop that adds to `sums`. The sums are carried after each
    stretch, so they stay accurate for any `count`."""
    lanes, chains = sums[0].lanes, [chain for each in sums for chain in each.chains[:unroll]]
    for stretch in summing(chains, count, _SPANS_IN_A_STRETCH * lanes * unroll):
        for span in spans(stretch.stop - stretch.start, lanes, unroll, paired):
            yield span.moved(stretch.start)

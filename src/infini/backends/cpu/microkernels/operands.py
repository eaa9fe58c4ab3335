"""The interfaces through which a packed microkernel accesses its operands and accumulators."""

from collections.abc import Sequence
from itertools import chain
from typing import Protocol

from infini import jit
from infini.formats.layout import Layout, Minimum
from infini.jit import Array, Cell, Span, Total, Value

_STEPS_AT_ONCE = 8
"""How many steps `Unpacked.fill` unpacks before it stores any. Steps that share a word would load
it again if a store came between them."""


class Record(Protocol):
    """`RECORD` depths of a weight, with a channel in each lane."""

    def quad(self, number: int) -> Value:
        """Returns the unsigned codes of four depths, in the bytes of a uint32."""

    def code(self, k: int) -> Value:
        """Returns the code of one depth, as a float."""

    def pair(self, number: int) -> Value:
        """Returns the codes of two depths, as bfloat16 in the halves of a uint32."""

    def scale(self, group: int) -> Value | None: ...
    def minimum(self, group: int) -> Value | None:
        """Returns the group's minimum, or its zero point in a layout that has zero points."""


class Operands(Protocol):
    """A `Record` in the form that a microkernel multiplies."""

    def step(self, number: int) -> Value: ...
    def scale(self, group: int) -> Value | None: ...
    def minimum(self, group: int) -> Value | None: ...


class Token(Protocol):
    """The words of a token's record."""

    def __getitem__(self, number: int, /) -> Value: ...


class Unpacked:
    """`Operands` in scratch memory: a vector for each step, scale and minimum."""

    def __init__(self, layout: Layout, steps: int, vectors: Array) -> None:
        self._layout, self._steps, self._vectors = layout, steps, vectors
        self._span = Span(0, jit.lanes_of(vectors.dtype))

    def fill(self, source: Operands) -> None:
        for first in range(0, self._steps, _STEPS_AT_ONCE):
            steps = [source.step(first + n) for n in range(_STEPS_AT_ONCE)]
            for number, step in enumerate(steps, first):
                self._vectors[number, self._span] = step.view(self._vectors.dtype)
        groups = range(self._layout.groups)
        factors = [*map(source.scale, groups), *map(source.minimum, groups)]
        for number, factor in enumerate(factors, self._steps):
            if factor is not None:
                self._vectors[number, self._span] = factor

    def step(self, number: int) -> Value:
        return self._vectors[number, self._span]

    def scale(self, group: int) -> Value | None:
        return self.step(self._steps + group) if self._layout.scale else None

    def minimum(self, group: int) -> Value | None:
        if self._layout.minimum is Minimum.NONE:
            return None
        return self.step(self._steps + self._layout.groups + group)


Totals = Sequence[Sequence[Total]]
"""The accumulators, indexed by token and then by vector of channels."""


def cells_of(sums: Array, rows: int, vectors: int) -> Totals:
    lanes = jit.lanes_of(sums.dtype)
    spans = [Span(vector * lanes, lanes) for vector in range(vectors)]
    return [[Cell(sums.at(row), span) for span in spans] for row in range(rows)]


def in_registers(cells: Totals) -> Totals:
    return [[jit.Variable(cell.value) for cell in row] for row in cells]


def copy(sources: Totals, targets: Totals) -> None:
    for source, target in zip(chain(*sources), chain(*targets), strict=True):
        target.value = source.value

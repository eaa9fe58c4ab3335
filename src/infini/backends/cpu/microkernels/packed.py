"""What a microkernel for packed weights does, whatever its instruction set.

Both operands are cut into records of `RECORD` depths. A token's record is scratch memory: a word
for each step, the words that its sums start from, the negated sum of each group, and its scale.

The float steps are fixed, which gives a row the same bits in any tile. For each group in rising
order, and with one accumulator for each output, which is carried after each stretch:

    total = fma(weight minimum, -(token scale * sum of activations), total)
    total = fma(sum of code * activation, weight scale * token scale, total)

A zero point is instead taken off the sum, as `fma(zero point, -(sum of activations), sum)`. For
rounded activations that is exact, so a weight of 0 adds nothing.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar

from infini import jit
from infini.backends.cpu.microkernels import operands
from infini.backends.cpu.microkernels.operands import Operands, Record, Token, Totals, Unpacked
from infini.backends.cpu.microkernels.rounding import Rounding, magnitude_bits
from infini.core.dtypes import DType, float32, int8, int32
from infini.formats.layout import QUAD, RECORD, Layout, Minimum
from infini.jit import Array, Index, Span, Value


@dataclasses.dataclass(frozen=True)
class PackedMicrokernel:
    layout: Layout
    compute_dtype: DType = float32
    """The dtype of the totals and of scratch memory, whose words may hold narrower values' bits."""

    name: ClassVar[str]
    features: ClassVar[tuple[str, ...]] = ()
    kr: ClassVar[int]
    """How many depths one step multiplies."""
    words_at_once: ClassVar[int] = 1
    """How many steps one `multiply_add` takes."""
    rounds_tokens: ClassVar[bool] = False
    hides_unpacking: ClassVar[bool] = False
    """Whether a tile has enough spare registers and issue slots to also unpack integer codes."""
    is_for_many_tokens: ClassVar[bool] = False
    """Whether products of a few tokens skip this microkernel and use the next one in the list,
    whose results must be bit-identical."""
    needs_tiles: ClassVar[bool] = False
    """Whether the microkernel uses AMX tile registers, and so has no `accumulate` and no `gemv`."""

    def suits(self, tokens: DType) -> bool:
        """Whether the microkernel can multiply its layout by tokens of this dtype."""
        return True

    def tile(self, target: jit.Target) -> tuple[int, int]:
        """Returns the tokens and the vectors of channels whose sums fill the registers."""
        return 6, 4 if target.registers >= 32 else 2

    def unpack(self, record: Record, step: int) -> Value:
        """Returns the weight's operand for a step."""
        raise NotImplementedError

    def token_words(self, values: Value) -> Value:
        """Returns a word for each step, given a record's activations or their int32 codes."""
        raise NotImplementedError

    def multiply_add(self, weights: Value, token: Value, total: Value) -> Value:
        raise NotImplementedError

    @property
    def starts_from_offset(self) -> bool:
        return bool(self.layout.offset)

    @property
    def run(self) -> int:
        """How many depths are summed before `widened` is applied."""
        return self.layout.group

    def start(self, codes: Value) -> Value:
        """Returns the word that takes the layout's offset off the sums of a run."""
        return jit.reduce_sum(codes) * -self.layout.offset

    def widened(self, total: Value) -> Value:
        return total

    @property
    def steps(self) -> int:
        return RECORD // self.kr

    @property
    def unpacked_vectors(self) -> int:
        """The vectors of a record's `Operands`: its steps, scales and minimums."""
        kinds = (self.layout.scale is not None) + (self.layout.minimum is not Minimum.NONE)
        return self.steps + kinds * self.layout.groups

    @property
    def _has_zeros(self) -> bool:
        return self.layout.minimum is Minimum.ZERO_POINT

    @property
    def _sums_at(self) -> int:
        return self.steps + (RECORD // self.run if self.starts_from_offset else 0)

    @property
    def _scale_at(self) -> int:
        return self._sums_at + self.layout.groups * (self.layout.minimum is not Minimum.NONE)

    @property
    def token_record_words(self) -> int:
        return self._scale_at + self.rounds_tokens

    def prepare(self, values: Value, out: Array) -> None:
        """Writes a token's record, given its `RECORD` activations."""
        values, scale = values.to(self.compute_dtype), None
        if self.rounds_tokens:
            rounding = Rounding.of(magnitude_bits(values))
            values, scale = rounding.codes(values), rounding.scale
            out[self._scale_at] = scale
        out[Span(0, self.steps)] = self.token_words(values).view(self.compute_dtype)
        if self.starts_from_offset:
            for number, codes in enumerate(jit.split(values, self.run)):
                out[self.steps + number] = self.start(codes).view(self.compute_dtype)
        if self.layout.minimum is not Minimum.NONE:
            for number, group in enumerate(jit.split(values, self.layout.group)):
                total = -jit.reduce_sum(group).to(self.compute_dtype)
                scaled = total if scale is None or self._has_zeros else total * scale
                out[self._sums_at + number] = scaled

    def copy_record(self, source: "PackedMicrokernel", record: Array, out: Array) -> None:
        """Copies a token's record from a microkernel that differs at most in its starting words."""
        rest = self.token_record_words - self.steps
        out[Span(0, self.steps)] = record[Span(0, self.steps)]
        if rest:
            out[Span(self.steps, rest)] = record[Span(source.token_record_words - rest, rest)]

    def arrange(self, tile: Array, count: Index) -> None:
        """Puts one record of a tile's `count` tokens, as `[token, word]`, in the order in which
        `multiply_tile` reads them."""

    def unpacked(self, vectors: Array) -> Unpacked:
        return Unpacked(self.layout, self.steps, vectors)

    def multiply_tile(
        self,
        records: Iterable[tuple[Value, Sequence[Operands]]],
        tokens: Sequence[Array],
        sums: Array,
    ) -> None:
        """Adds to `sums` the products of the weight's records and each token's. `records` is a
        run-time loop that yields a record's number and its operands."""
        _, vectors = self.tile(jit.target())
        cells = operands.cells_of(sums, len(tokens), vectors)
        # The sums of a run take a register each, and the totals get one only if enough are left.
        fits = 2 * len(tokens) * vectors + vectors + 2 <= jit.target().registers
        totals = operands.in_registers(cells) if fits else cells
        for number, weights in records:
            self.accumulate(weights, [token.at(number) for token in tokens], totals)
        if fits:
            operands.copy(totals, cells)

    def accumulate(
        self, weights: Sequence[Operands], tokens: Sequence[Token], totals: Totals
    ) -> None:
        """Adds one record's products to the totals."""
        runs = self.layout.group // self.run
        for group in range(self.layout.groups):
            parts = [self._sum_run(weights, tokens, group * runs + run) for run in range(runs)]
            self.add_group(weights, group, tokens, functools.partial(self._joined, parts), totals)

    def _joined(self, runs: list[list[list[Value]]], row: int, vector: int) -> Value:
        first, *others = (self.widened(run[row][vector]) for run in runs)
        return sum(others, first)

    def add_group(
        self,
        weights: Sequence[Operands],
        group: int,
        tokens: Sequence[Token],
        sums_of: Callable[[int, int], Value],
        totals: Totals,
    ) -> None:
        """Applies a group's scales and minimums to its sums, and adds them to the totals.
        `sums_of(token, vector)` returns the group's sums for one token and one vector of
        channels."""
        scales = [each.scale(group) for each in weights]
        minimums = [each.minimum(group) for each in weights]
        for row, token in enumerate(tokens):
            for vector, total in enumerate(totals[row]):
                sums, scale = sums_of(row, vector).to(self.compute_dtype), scales[vector]
                if scale is None:
                    total.value = total.value + sums
                    continue
                scale = scale * token[self._scale_at] if self.rounds_tokens else scale
                value = total.value
                if (minimum := minimums[vector]) is not None:
                    negated_sum = token[self._sums_at + group]
                    if self._has_zeros:
                        sums = jit.fma(minimum, negated_sum, sums)
                    else:
                        value = jit.fma(minimum, negated_sum, value)
                value = jit.fma(sums, scale, value)
                # With 16 totals, pinning would make LLVM copy each of them in every turn.
                total.value = value if self.needs_tiles else jit.pinned(value)

    def _sum_run(
        self, weights: Sequence[Operands], tokens: Sequence[Token], run: int
    ) -> list[list[Value]]:
        lanes, dtype = (
            jit.lanes_of(self.compute_dtype),
            int32 if self.rounds_tokens else self.compute_dtype,
        )
        zero = jit.constant(0, dtype, lanes)
        starts = [
            token[self.steps + run].view(dtype).broadcast(lanes)
            if self.starts_from_offset
            else zero
            for token in tokens
        ]
        sums = [[start] * len(weights) for start in starts]
        steps = self.run // self.kr
        for step in range(run * steps, (run + 1) * steps, self.words_at_once):
            # One token uses each vector once, so they need not all be in registers.
            unpacked = (each.step(step) for each in weights)
            vectors = list(unpacked) if len(tokens) > 1 else unpacked
            for token, row in zip(tokens, sums, strict=True):
                word = jit.as_factor(token[step].view(dtype), lanes)
                for vector, operand in enumerate(vectors):
                    row[vector] = self.multiply_add(operand, word, row[vector])
        return sums


class ByteMicrokernel(PackedMicrokernel):
    """Multiplies unsigned codes by int8 activations, four depths to a lane."""

    kr = QUAD
    rounds_tokens = True

    def unpack(self, record: Record, step: int) -> Value:
        return record.quad(step)

    def token_words(self, values: Value) -> Value:
        return values.to(int8)

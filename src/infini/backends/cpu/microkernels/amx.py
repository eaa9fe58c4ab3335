"""`tdpbssd`: the int32 sums of a whole group, for 16 tokens by 16 channels.

Scales change with each group, so every product goes through memory to the vector units. Their three
instructions for each token set the pace, as only one of them starts in a cycle while AMX is in use.
"""

import contextlib
import functools
from collections.abc import Sequence

from infini import jit
from infini.backends.cpu.microkernels import operands
from infini.backends.cpu.microkernels.operands import Record
from infini.backends.cpu.microkernels.packed import ByteMicrokernel
from infini.core.dtypes import int32, uint8
from infini.jit import Array, Index, Span, Value, amx

_SUMS, _TOKENS, _WEIGHTS = range(3)


class PackedTiles(ByteMicrokernel):
    """It takes the layout's offset off the codes, since a product cannot start from a word."""

    name = "i8_amx"
    features = ("amx-int8",)
    needs_tiles = True
    last_tokens = amx.ROWS // 2

    def tile(self, target: jit.Target) -> tuple[int, int]:
        return amx.ROWS, 1

    @property
    def starts_from_offset(self) -> bool:
        return False

    def unpack(self, record: Record, step: int) -> Value:
        return record.quad(step).view(uint8) - self.layout.offset

    def configured(self) -> contextlib.AbstractContextManager[None]:
        group = self.layout.group
        return amx.configured(
            [(amx.ROWS, amx.ROW_BYTES), (amx.ROWS, group), (group // self.kr, amx.ROW_BYTES)]
        )

    def multiply_tile(
        self, unpacked: Array, records: Value, tokens: Sequence[Array], sums: Array
    ) -> None:
        """The tokens' records adjoin. Each product is made while the one before it is scaled."""
        lanes, groups, words = jit.lanes_of(int32), self.layout.groups, self.token_record_words
        steps, products = self.steps // groups, jit.scratch(int32, 2, amx.ROWS, lanes)
        cells = operands.cells_of(sums, len(tokens), 1)
        totals = operands.in_registers(cells)

        def multiply(number: Index, group: int) -> None:
            rows = tokens[0].shifted(number, group * steps)
            amx.load(_TOKENS, rows.restrided((amx.ROWS, steps), (words, 1)))
            codes = unpacked.at(number, 0).shifted(group * steps)
            amx.load(_WEIGHTS, codes.restrided((steps, lanes), codes.strides))
            amx.multiply_bytes(_SUMS, _TOKENS, _WEIGHTS, bool(self.layout.offset))

        multiply(0, 0)
        amx.store(_SUMS, products.at(0))
        for number in jit.loop(records):
            weights, first = [self.unpacked(unpacked.at(number, 0))], tokens[0].at(number).pinned()
            lines = [first.shifted(row * words) for row in range(len(tokens))]
            for group in range(groups):
                records_on, following = divmod(group + 1, groups)
                multiply(jit.minimum(number + records_on, records - 1), following)
                turn = (number * groups + group) & 1
                sums_of = functools.partial(_vector, products.at(turn).pinned())
                self.add_group(weights, group, lines, sums_of, totals)
                amx.store(_SUMS, products.at(1 - turn))
        operands.copy(totals, cells)


def _vector(product: Array, row: int, vector: int) -> Value:
    return product[row, Span(vector, jit.lanes_of(product.dtype))]

"""`vdpbf16ps`, or Arm's `bfdot`: two products of bfloat16 neighbours, added to a float32."""

from collections.abc import Sequence

from infini import jit
from infini.backends.cpu.microkernels.base import Microkernel
from infini.backends.cpu.microkernels.operands import Record
from infini.backends.cpu.microkernels.packed import PackedMicrokernel
from infini.core.dtypes import DType, bfloat16, float32, float64, uint16, uint32
from infini.jit import Array, Index, Span, Value
from infini.jit.conversions import narrow_pairs

_TWO_ONES = 0x3F803F80


class Bfloat16Dot(Microkernel):
    name = "bf16_avx512"
    features = ("avx512bf16",)
    kr = 2
    word_dtype, accumulator_dtype, element_dtype = uint32, float32, bfloat16

    def accepts(self, lhs: DType, rhs: DType, out: DType) -> bool:
        return lhs is rhs is bfloat16 and out is not float64

    def multiply_add(self, lhs: Value, rhs: Value, total: Value) -> Value:
        return jit.dot_pairs(lhs, rhs, total)

    def add_word(self, word: Value, total: Value) -> Value:
        return jit.dot_pairs(word, jit.constant(_TWO_ONES, uint32, word.lanes), total)

    def read_words(self, source: Array, span: Span) -> Value:
        return source.view(uint16)[span].view(uint32)

    def read_across(self, rows: Array, first: Value, k: Value, span: Span) -> Value:
        low, high = (rows.view(uint16)[row, span] for row in (first, jit.minimum(first + 1, k - 1)))
        return low.to(uint32) | jit.select(first + 1 < k, high.to(uint32) << 16, 0)

    def interleave(self, lines: Sequence[Array], span: Span) -> Value:
        if span.paired:
            low, high = (self.read_words(line, span._replace(paired=False)) for line in lines)
            return jit.concatenate([low & 0xFFFF | high << 16, low >> 16 | high & 0xFFFF0000])
        low, high = (line.view(uint16)[span].to(uint32) for line in lines)
        return low | high << 16

    def as_word(self, values: list[Value]) -> Value:
        return narrow_pairs(jit.concatenate(values))

    def pack_row(
        self, row: Array, n: Index, panel: Array, depth: Value, origin: Value, first: Value
    ) -> None:
        k, follows = depth - origin, depth > first
        is_odd, line = (k & 1).equals(1), panel.at(k >> 1)
        for span in jit.spans(n, self.lanes):
            place, bits = Span(span.start, span.lanes), row.view(uint16)[span].to(uint32)
            even = jit.select(is_odd & follows, line[place], 0)
            line[place] = even | bits << (k & 1).to(uint32) * 16


class PackedBfloat16Dot(PackedMicrokernel):
    name, features, kr = Bfloat16Dot.name, Bfloat16Dot.features, Bfloat16Dot.kr

    def suits(self, tokens: DType) -> bool:
        """Whether both operands are exact in bfloat16, as every code of up to eight bits is."""
        return tokens is bfloat16 and (self.layout.bits <= 8 or self.layout.floats is bfloat16)

    def unpack(self, record: Record, step: int) -> Value:
        return record.pair(step)

    def token_words(self, values: Value) -> Value:
        return (values.view(uint32) >> 16).to(uint16)

    def multiply_add(self, weights: Value, token: Value, total: Value) -> Value:
        return jit.pinned(jit.dot_pairs(weights, token, total))

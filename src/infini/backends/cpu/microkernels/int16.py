"""Two products of int8 neighbours, widened to int16 and added to an int32, on any processor.

x86 does a step's products and their sum with one `pmaddwd`.
"""

from infini import jit
from infini.backends.cpu.microkernels.base import Microkernel
from infini.backends.cpu.microkernels.operands import Record
from infini.backends.cpu.microkernels.packed import PackedMicrokernel
from infini.core.dtypes import DType, int8, int16, int32, uint16
from infini.formats.layout import QUAD, RECORD
from infini.jit import Value
from infini.jit.lanes import shuffle


class WideningDot(Microkernel):
    name = "i8_int16"
    kr = 2
    word_dtype = accumulator_dtype = element_dtype = int32
    group_dtype = int16

    def __init__(self, target: jit.Target) -> None:
        super().__init__(target)
        if target.architecture == "aarch64":  # A step's products take two registers there.
            self.mr -= 1

    def accepts(self, lhs: DType, rhs: DType, out: DType) -> bool:
        return lhs is rhs is int8

    def multiply_add(self, lhs: Value, rhs: Value, total: Value) -> Value:
        return jit.pinned(total + jit.multiply_pairs(lhs, rhs))

    def widened(self, elements: Value) -> Value:
        return elements.view(int8).to(int16).view(int32)


class PackedWideningDot(PackedMicrokernel):
    """Separates a word's even and odd codes with a mask and a shift. Tokens are stored in that same
    order."""

    name, kr, rounds_tokens = WideningDot.name, WideningDot.kr, True

    def tile(self, target: jit.Target) -> tuple[int, int]:
        return 6 if target.registers >= 32 else 4, 2

    def unpack(self, record: Record, step: int) -> Value:
        halves = record.quad(step // 2).view(uint16)
        return halves >> 8 if step % 2 else halves & 255

    def token_words(self, values: Value) -> Value:
        order = [first + k for first in range(0, RECORD, QUAD) for k in (0, 2, 1, 3)]
        return shuffle(values, values, order).to(int16)

    def multiply_add(self, weights: Value, token: Value, total: Value) -> Value:
        return jit.pinned(total + jit.multiply_pairs(weights, token))

"""Arm's products of signed bytes: `sdot`, four to a lane, or widening multiplies without it."""

from infini import jit
from infini.backends.cpu.microkernels.base import Microkernel
from infini.backends.cpu.microkernels.operands import Record
from infini.backends.cpu.microkernels.packed import ByteMicrokernel
from infini.core.dtypes import DType, float32, int8, int32
from infini.jit import Value

_FOUR_SIGNS = 0x80808080
_ORIGIN, _ORIGIN_BITS = 1.5 * 2**23, 0x4B400000
"""Adding an integer of less than 2^22 to these bits adds it to the float."""


class SignedByteDot(Microkernel):
    name = "i8_dotprod"
    features = ("dotprod",)
    kr = 4
    word_dtype = accumulator_dtype = element_dtype = group_dtype = int32

    def accepts(self, lhs: DType, rhs: DType, out: DType) -> bool:
        return lhs is rhs is int8

    def multiply_add(self, lhs: Value, rhs: Value, total: Value) -> Value:
        return jit.pinned(jit.dot_signed_bytes(rhs, lhs, total))


class PackedSignedByteDot(ByteMicrokernel):
    """Multiplies packed bytes with `sdot`. Sums start from the bits of `_ORIGIN`, so a subtraction
    converts them to floats. Neoverse cores run four subtractions in the time of one conversion."""

    name, features = SignedByteDot.name, SignedByteDot.features

    def tile(self, target: jit.Target) -> tuple[int, int]:
        return 6, 2

    @property
    def _bias(self) -> int:
        """The amount to subtract from the codes so that they fit in a signed byte."""
        return 128 if self.layout.largest_code > 127 else 0

    @property
    def starts_from_offset(self) -> bool:
        return True

    def start(self, codes: Value) -> Value:
        return jit.reduce_sum(codes) * (self._bias - self.layout.offset) + _ORIGIN_BITS

    def unpack(self, record: Record, step: int) -> Value:
        return record.quad(step) ^ _FOUR_SIGNS if self._bias else record.quad(step)

    def multiply_add(self, weights: Value, token: Value, total: Value) -> Value:
        return jit.pinned(jit.dot_signed_bytes(weights, token, total))

    def widened(self, total: Value) -> Value:
        return jit.pinned(total.view(float32) - _ORIGIN)


class PackedSignedBytePairs(PackedSignedByteDot):
    """Uses widening multiplies instead of `sdot`, which is safe as no activation's code is -128."""

    name, features = "i8_neon", ("neon",)

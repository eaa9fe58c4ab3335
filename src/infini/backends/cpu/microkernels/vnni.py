"""`vpdpbusd`: four products of int8 neighbours, added to an int32."""

from infini import jit
from infini.backends.cpu.microkernels.base import Microkernel
from infini.backends.cpu.microkernels.packed import ByteMicrokernel
from infini.core.dtypes import DType, int8, int32
from infini.formats.layout import Minimum
from infini.jit import Value

_FOUR_SIGNS = 0x80808080


class ByteDot(Microkernel):
    name = "i8_avx512_vnni"
    features = ("avx512vnni",)
    kr = 4
    word_dtype = accumulator_dtype = element_dtype = group_dtype = int32
    needs_compensation = True

    def accepts(self, lhs: DType, rhs: DType, out: DType) -> bool:
        return lhs is rhs is int8

    def multiply_add(self, lhs: Value, rhs: Value, total: Value) -> Value:
        """One operand has to be unsigned, so 128 is added to each byte of `lhs`."""
        return jit.dot_bytes(lhs ^ _FOUR_SIGNS, rhs, total)


class ByteDot256(ByteDot):
    name, features = "i8_avx_vnni", ("avxvnni",)


class PackedByteDot(ByteMicrokernel):
    name, features = ByteDot.name, ByteDot.features
    hides_unpacking = True

    def tile(self, target: jit.Target) -> tuple[int, int]:
        return 8, 2

    def multiply_add(self, weights: Value, token: Value, total: Value) -> Value:
        return jit.pinned(jit.dot_bytes(weights.view(int32), token.view(int32), total))


class PackedByteDot256(PackedByteDot):
    name, features = ByteDot256.name, ByteDot256.features
    hides_unpacking = False

    def tile(self, target: jit.Target) -> tuple[int, int]:
        """Returns the tile's size. Minimums take two of the 16 registers, which costs one row."""
        return 6 if self.layout.minimum is Minimum.NONE else 5, 2

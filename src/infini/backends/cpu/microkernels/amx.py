"""AMX: one instruction multiplies a group of depths, for 16 tokens by 16 channels.

A register takes its tokens from adjoining records. `gemm/packed_amx.py` has the loops.
"""

from infini import jit
from infini.backends.cpu.microkernels.bfloat16 import PackedBfloat16Dot
from infini.backends.cpu.microkernels.operands import Record
from infini.backends.cpu.microkernels.packed import ByteMicrokernel
from infini.core.dtypes import DType, bfloat16, uint8
from infini.jit import Value, amx


class ByteTiles(ByteMicrokernel):
    """Multiplies bytes with `tdpbssd`. The layout's offset is subtracted from the codes, because an
    AMX product cannot start its sums from a token's correction word."""

    name = "i8_amx"
    features = ("amx-int8",)
    needs_tiles = is_for_many_tokens = True

    def tile(self, target: jit.Target) -> tuple[int, int]:
        return amx.ROWS, 1

    @property
    def starts_from_offset(self) -> bool:
        return False

    def unpack(self, record: Record, step: int) -> Value:
        return record.quad(step).view(uint8) - self.layout.offset


class Bfloat16Tiles(PackedBfloat16Dot):
    """Multiplies bfloat16 with `tdpbf16ps`. A weight's record loads into a register as it is."""

    name = "bf16_amx"
    features = ("amx-bf16",)
    needs_tiles = True

    def suits(self, tokens: DType) -> bool:
        return tokens is self.layout.floats is bfloat16

    def tile(self, target: jit.Target) -> tuple[int, int]:
        return amx.ROWS, 2

"""`vpmaddubsw`: two products of an unsigned and a signed byte, added in an int16."""

import operator

from infini import jit
from infini.backends.cpu.microkernels.packed import ByteMicrokernel
from infini.contracts.packed import LARGEST_ACTIVATION_CODE
from infini.core.dtypes import DType, int16, int32
from infini.jit import Value
from infini.jit.lanes import fold, shuffle

_LARGEST_SUM = 2**15 - 1


class PackedBytePairs(ByteMicrokernel):
    """Keeps two int16 sums per channel, and widens them as rarely as possible.

    The additions wrap, so only the sum at the end of a run has to fit. Each sum starts from minus
    the offset times its own activations, which makes its final value a sum over the signed codes,
    whose magnitudes are smaller.
    """

    name = "i8_avx2"
    features = ("avx2",)

    def suits(self, tokens: DType) -> bool:
        """Whether the codes are small enough. The instruction saturates, so 8-bit codes are not."""
        return 2 * self.layout.largest_code * LARGEST_ACTIVATION_CODE <= _LARGEST_SUM

    def tile(self, target: jit.Target) -> tuple[int, int]:
        return 6 if target.registers >= 32 else 4, 2

    @property
    def run(self) -> int:
        layout = self.layout
        largest = max(layout.offset, layout.largest_code - layout.offset)
        fitting = 2 * (_LARGEST_SUM // (largest * LARGEST_ACTIVATION_CODE))
        return min(1 << fitting.bit_length() - 1, layout.group)

    def start(self, codes: Value) -> Value:
        places = fold(codes, operator.add, self.kr)
        pairs = shuffle(places, places, (0, 2)) + shuffle(places, places, (1, 3))
        return (pairs * -self.layout.offset).to(int16)

    def multiply_add(self, weights: Value, token: Value, total: Value) -> Value:
        return jit.pinned(jit.multiply_byte_pairs(weights, token) + total.view(int16)).view(int32)

    def widened(self, total: Value) -> Value:
        return jit.multiply_pairs(total, jit.constant(1, int16, 2 * total.lanes))

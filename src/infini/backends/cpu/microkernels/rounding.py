"""Rounding a run of float32 values to int8 codes with one scale."""

import math
from typing import NamedTuple

from infini import jit
from infini.contracts.packed import LARGEST_ACTIVATION_CODE, SMALLEST_ROUNDED
from infini.core.dtypes import float32, int32
from infini.jit import Value


def magnitude_bits(values: Value) -> Value:
    """Returns the bits of the absolute values as int32. NaN's bits exceed infinity's, so a maximum
    of these cannot drop a NaN."""
    return values.view(int32) & 0x7FFFFFFF


class Rounding(NamedTuple):
    largest: Value

    @classmethod
    def of(cls, magnitudes: Value) -> "Rounding":
        return cls(jit.reduce_max(magnitudes).view(float32))

    @property
    def scale(self) -> Value:
        """Returns what one code is worth, or NaN if a value is not finite."""
        return self.largest / LARGEST_ACTIVATION_CODE + self.largest * 0.0

    def codes(self, values: Value) -> Value:
        is_usual = (self.largest >= SMALLEST_ROUNDED) & (self.largest < math.inf)
        scaled = jit.select(is_usual, values * (LARGEST_ACTIVATION_CODE / self.largest), 0)
        return jit.round_to_even(scaled).to(int32)

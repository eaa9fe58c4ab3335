"""The arithmetic of one row, which is the same in any kernel, task and batch.

Keys are cut into blocks at multiples of `BLOCK`, and each block is reduced on its own:

- A score is one chain of multiply-adds over the channels, in rising order.
- Weights are exponentials of the scores, less the block's largest.
- A channel's sum is one chain over the keys, in rising order.
- The weights' sum has a chain for each lane, which takes every `lanes`-th word. The chains are
  added in halves, as `jit.reduce_sum` does.

The blocks are then added in rising order, in float64. A key or a block that the row does not see
adds an exact zero, so it does not matter whether a task visits it.
"""

import math
from typing import NamedTuple

from infini import jit
from infini.core.dtypes import DType, float64
from infini.jit import Value

BLOCK = 128
"""The number of keys in a block. Another value would change results."""
TOTAL_DTYPE = float64


def reference_point(row_max: Value) -> Value:
    """Returns the row maximum for softmax to subtract, or 0 if all keys are masked, since
    `-inf - -inf` is NaN."""
    return jit.select(row_max.equals(-math.inf), 0, row_max)


class Merge(NamedTuple):
    """How a block's sums join the totals of the blocks before it."""

    point: Value
    """The reference score that is subtracted before `exp` in the new totals."""
    rescale: Value
    factor: Value

    @classmethod
    def of(cls, point: Value, block_max: Value) -> "Merge":
        # The reference point moves only when a maximum exceeds it by more than 1. Each rescaling
        # adds a rounding error, and this way a term is rescaled only a few times before it becomes
        # negligible.
        new = jit.select(block_max > point + 1, block_max, point)
        rescale, factor = (jit.exp(x - reference_point(new)) for x in (point, block_max))
        return cls(new, rescale.to(TOTAL_DTYPE), factor)

    def added(self, total: Value, block_sum: Value) -> Value:
        return jit.fma(total, self.rescale, (block_sum * self.factor).to(TOTAL_DTYPE))


def normaliser(row_sum: Value, dtype: DType) -> Value:
    """Returns `1 / row_sum`, or 0 for a row that saw no key, whose output is then zeros."""
    return jit.select(row_sum.equals(0), 0, 1 / row_sum.to(dtype))


def normalised(total: Value, factor: Value) -> Value:
    """Returns `total * factor`. Adding 0 drops the sign of a zero, which masked keys can change."""
    return jit.fma(total.to(factor.dtype), factor, 0)

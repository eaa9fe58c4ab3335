"""Chooses the tile sizes of a product. The figures are calculated, and have not been timed.

With few tokens a product is memory-bound, and 4096 channels make only 64 tiles of the usual width.
So each program handles just one or two panels, and its warps divide the depth into *slices*. Each
step handles one record from every slice. The slices are added at the end, so no sum is shared
between programs.
"""

from typing import NamedTuple

import triton

from infini.core.dtypes import DType
from infini.core.platform_facts import KernelLimits
from infini.formats.layout import PANEL, RECORD, Layout

_MOST_STAGES = 4
_WIDE = 8192
"""With at least this many channels, programs of two panels are enough to fill a large GPU."""
_CAN_SLICE = not triton.__version__.startswith(("3.0.", "3.1."))
"""Triton 3.0 and 3.1 refuse some 3-D `tl.dot`s, and report internal errors for others."""


class Tiling(NamedTuple):
    tokens: int
    channels: int
    slices: int
    warps: int
    stages: int


def token_tile(tokens: int, *, per_expert: bool = False) -> int:
    """Returns the number of tokens in a tile: 16, 32 or 128, each of which is compiled separately.

    Experts already provide enough programs, so they switch to the largest tile as soon as it is
    more than half full.
    """
    return 16 if tokens <= 16 else 32 if tokens <= (64 if per_expert else 128) else 128


def choose_tiling(
    tokens: int, channels: int, weight: Layout | DType, x: DType, limits: KernelLimits
) -> Tiling:
    """Returns the tiling of a product.

    `tokens` is a result of `token_tile`, `channels` counts the channels of all experts, and `x` is
    the input's dtype after any rounding to int8.
    """
    is_rounded = not x.is_float
    if tokens == 128:
        # Scaling needs a second set of sums in registers, and storing sums needs shared memory.
        is_narrow = is_rounded or limits.shared_memory < 128 * 128 * 4
        width, slices, warps = (64, 1, 4) if is_narrow else (128, 1, 8)
    elif not _CAN_SLICE:
        width, slices, warps = 2 * PANEL, 1, 2
    elif tokens == 32:
        width, slices, warps = 2 * PANEL, 4, 4
    else:
        width = PANEL if channels < _WIDE else 2 * PANEL
        slices, warps = (16 if is_rounded else 8) * PANEL // width, 4

    # Count the bytes that one row needs per record. Each scale or minimum takes a 32-bit word, and
    # a float that `float_dot` splits takes three bfloat16 terms.
    factor_bytes = 4 * weight.groups * 3 if isinstance(weight, Layout) and weight.scale else 0
    weight_bytes = weight.bits * RECORD // 8 + factor_bytes
    x_bytes = x.size * RECORD + (factor_bytes if is_rounded else 0)
    floats = weight.floats if isinstance(weight, Layout) else weight
    term_bytes = 0 if is_rounded or (x is floats and x.size == 2) else 3 * 2 * RECORD

    def stages_within(room: int) -> int:
        room -= slices * (width + tokens) * term_bytes
        return min(room // (slices * (width * weight_bytes + tokens * x_bytes)), _MOST_STAGES)

    while slices > warps and stages_within(limits.shared_memory // 2) < 3:
        # Fit two programs on a multiprocessor, so that one runs while the other waits.
        slices //= 2
    return Tiling(tokens, width, slices, warps, max(stages_within(limits.shared_memory), 1))

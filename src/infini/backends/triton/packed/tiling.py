"""How a product is cut into programs. The figures come from counting, and are not timed.

Few tokens leave a product bound by memory, and 4096 channels are only 64 tiles of the usual width.
So a program takes just a panel or two, and its warps share the depth: each step takes a record in
every *slice*. The slices are added at the end, so no sum is shared between programs.
"""

from typing import NamedTuple

import triton

from infini.core.dtypes import DType
from infini.core.platform_facts import KernelLimits
from infini.formats.layout import PANEL, RECORD, Layout

_MOST_STAGES = 4
_WIDE = 8192
"""From so many channels on, a large GPU has enough programs of two panels."""
_CAN_SLICE = not triton.__version__.startswith(("3.0.", "3.1."))
"""Early versions refuse some products of three axes, and report errors within others."""


class Tiling(NamedTuple):
    tokens: int
    channels: int
    slices: int
    warps: int
    stages: int


def token_tile(tokens: int, *, per_expert: bool = False) -> int:
    """Each of the three is compiled apart. Experts have programs enough, so they change to the
    largest tile as soon as it is half full."""
    return 16 if tokens <= 16 else 32 if tokens <= (64 if per_expert else 128) else 128


def choose_tiling(
    tokens: int, channels: int, weight: Layout | DType, x: DType, limits: KernelLimits
) -> Tiling:
    """For a `token_tile`, the `channels` of all experts, and the input's dtype after rounding."""
    is_rounded = not x.is_float
    if tokens == 128:
        # Scaling takes a second set of sums in registers, and storing them takes shared memory.
        is_narrow = is_rounded or limits.shared_memory < 128 * 128 * 4
        width, slices, warps = (64, 1, 4) if is_narrow else (128, 1, 8)
    elif not _CAN_SLICE:
        width, slices, warps = 2 * PANEL, 1, 2
    elif tokens == 32:
        width, slices, warps = 2 * PANEL, 4, 4
    else:
        width = PANEL if channels < _WIDE else 2 * PANEL
        slices, warps = (16 if is_rounded else 8) * PANEL // width, 4

    # These are a row's bytes in a record. A factor takes a word, and a split float three terms.
    factor_bytes = 4 * weight.groups * 3 if isinstance(weight, Layout) and weight.scale else 0
    weight_bytes = weight.bits * RECORD // 8 + factor_bytes
    x_bytes = x.size * RECORD + (factor_bytes if is_rounded else 0)
    floats = weight.floats if isinstance(weight, Layout) else weight
    term_bytes = 0 if is_rounded or (x is floats and x.size == 2) else 3 * 2 * RECORD

    def stages_within(room: int) -> int:
        room -= slices * (width + tokens) * term_bytes
        return min(room // (slices * (width * weight_bytes + tokens * x_bytes)), _MOST_STAGES)

    while slices > warps and stages_within(limits.shared_memory // 2) < 3:
        slices //= 2  # Two programs fit a multiprocessor, and one runs while the other waits.
    return Tiling(tokens, width, slices, warps, max(stages_within(limits.shared_memory), 1))

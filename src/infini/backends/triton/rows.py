"""Cuts tensors of one shape into tiles of whole rows, for kernels that work along the last axis."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import triton
import triton.language as tl

from infini.backends.triton import layout
from infini.backends.triton.language import this_task
from infini.backends.triton.program import Program
from infini.core.integers import ceil_div, power_of_two
from infini.core.platform_facts import KernelLimits
from infini.core.tensor import Tensor

_ELEMENTS_PER_WARP = 512


class Tile(NamedTuple):
    rows: int
    columns: int


def holding(width: int, limits: KernelLimits) -> Tile:
    """Returns a tile that holds whole rows of `width`, if they fit. Short rows share a tile."""
    columns = power_of_two(width) if width <= limits.max_row else limits.max_row // 2
    return Tile(max(limits.tile // columns, 1), columns)


def launch(
    program: Program,
    kernel: Any,
    tile: Tile,
    tensors: Mapping[str, Tensor | None],
    *,
    across: int = 1,
    keep_rows: bool = False,
    **arguments: Any,
) -> None:
    """Plans a kernel that gets its rows from `locate`, with `across` programs per tile of rows.

    The kernel sees `tensors` as `[size0, size1, size2, width]`, with the sizes of the first tensor.
    If `keep_rows` is true, `size2` is the caller's second-to-last axis, and is merged with no
    other.
    """
    present = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    for views in _with_four_axes(list(present.values()), keep_rows):
        size0, size1, size2, width = views[0].shape
        program.launch(
            kernel,
            size0 * size1 * ceil_div(size2, tile.rows) * across,
            warps=max(tile.rows * tile.columns // _ELEMENTS_PER_WARP, 1),
            **{**tensors, **dict(zip(present, views, strict=True)), **arguments},
            size1=size1,
            size2=size2,
            width=width,
            ROWS=tile.rows,
            COLUMNS=tile.columns,
        )


def _with_four_axes(tensors: list[Tensor], keep_rows: bool) -> Iterator[list[Tensor]]:
    fixed = 2 if keep_rows else 1
    for views in layout.pieces(tensors, tensors[0].rank - fixed, kept=4 - fixed):
        yield [layout.padded(view, 4) for view in views]


@triton.jit
def locate(task, size1, size2, ROWS: tl.constexpr):
    """Returns a tile's indices on the three leading axes.

    The third result holds the row indices, with shape `[ROWS, 1]`, and may run past `size2`.
    """
    tiles = (size2 + ROWS - 1) // ROWS
    outer = task // tiles
    return outer // size1, outer % size1, task % tiles * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit
def locate_across(
    first_task, size1, size2, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr, INDEX: tl.constexpr
):
    """Returns the results of `locate` and the tile's column indices.

    This is for kernels that divide each row among programs, `COLUMNS` elements each.
    """
    task, across = this_task(first_task, INDEX), (width + COLUMNS - 1) // COLUMNS
    i, j, row = locate(task // across, size1, size2, ROWS)
    return i, j, row, task % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]

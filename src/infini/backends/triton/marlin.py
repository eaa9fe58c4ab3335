"""Repacking quantised weights into the Marlin layout."""

from collections.abc import Iterable

import triton
import triton.language as tl

from infini.backends.triton.language import kernel, this_task
from infini.backends.triton.planners import implements
from infini.backends.triton.program import Program
from infini.contracts.marlin import AWQ_FIELDS, Block
from infini.core.integers import ceil_div
from infini.core.tensor import Tensor


@implements("gptq_marlin_repack")
def gptq_marlin_repack(
    program: Program, b_q_weight: Tensor, perm: Tensor, num_bits: int, is_a_8bit: bool, out: Tensor
) -> None:
    _plan(program, b_q_weight, perm if perm.size else None, Block(num_bits, is_a_8bit), None, out)


@implements("awq_marlin_repack")
def awq_marlin_repack(
    program: Program, b_q_weight: Tensor, num_bits: int, is_a_8bit: bool, out: Tensor
) -> None:
    _plan(program, b_q_weight, None, Block(num_bits, is_a_8bit), _digits(AWQ_FIELDS[num_bits]), out)


def _plan(
    program: Program,
    source: Tensor,
    perm: Tensor | None,
    block: Block,
    awq_fields: int | None,
    out: Tensor,
) -> None:
    size_k, size_n = 16 * out.shape[0], 2 * out.shape[1] // block.bits
    rows, columns = zip(*map(block.source, range(8)), strict=True)
    words = program.limits.tile // 4
    program.launch(
        _repack,
        ceil_div(out.size, words),
        source=source,
        perm=perm,
        out=out,
        size_k=size_k,
        size_n=size_n,
        BITS=block.bits,
        ROWS=block.rows,
        COLUMNS=block.columns,
        ROW_ORDER=_digits(row % 4 + row // (block.rows // 2) * 4 for row in rows),
        COLUMN_ORDER=_digits(column // 8 for column in columns),
        AWQ_FIELDS=awq_fields,
        WORDS=words,
    )


def _digits(values: Iterable[int]) -> int:
    """Packs a table of values below 8 into one integer, as its octal digits."""
    return sum(value << 3 * place for place, value in enumerate(values))


# fmt: off
@kernel()
def _repack(
    first_task, size_k, size_n,
    source, source_stride0, source_stride1,
    perm, perm_stride0,
    out, out_stride0, out_stride1,
    BITS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, ROW_ORDER: tl.constexpr,
    COLUMN_ORDER: tl.constexpr, AWQ_FIELDS: tl.constexpr, WORDS: tl.constexpr, INDEX: tl.constexpr,
):
    PER_WORD: tl.constexpr = 32 // BITS
    word = this_task(first_task, INDEX) * WORDS + tl.arange(0, WORDS)[:, None]
    field = tl.arange(0, PER_WORD)[None, :]
    block, across = word // (ROWS * COLUMNS // PER_WORD), size_n // COLUMNS
    number = (word % (ROWS * COLUMNS // PER_WORD)).to(tl.int32) * PER_WORD + field
    # The value's index is split as in `Block.source` of `contracts/marlin.py`.
    a, b, c = number // 32, number // 8 % 4, number % 8
    row_digit = _digit(ROW_ORDER, c)
    row = block // across * ROWS + ROWS // 8 * (a % 4) + row_digit % 4 + row_digit // 4 * ROWS // 2
    column = block % across * COLUMNS + a // 4 + 8 * _digit(COLUMN_ORDER, c) + COLUMNS // 4 * b
    exists = row < size_k
    if AWQ_FIELDS is None:
        if perm is not None:
            moved = tl.load(perm + row * perm_stride0, exists)
            exists, row = exists & (moved >= 0) & (moved < size_k), moved.to(INDEX)
        source += row // PER_WORD * source_stride0 + column * source_stride1
        source_field = (row % PER_WORD).to(tl.int32)
    else:
        source += row * source_stride0 + column // PER_WORD * source_stride1
        source_field = _digit(AWQ_FIELDS, (column % PER_WORD).to(tl.int32))
    values = (tl.load(source, exists, other=0) >> source_field * BITS) & ((1 << BITS) - 1)
    line, place = word // (size_n * BITS // 2), word % (size_n * BITS // 2)
    packed = tl.sum(values << field * BITS, 1)[:, None]
    tl.store(out + line * out_stride0 + place * out_stride1, packed, line < size_k // 16)
# fmt: on


@triton.jit
def _digit(DIGITS: tl.constexpr, place):
    return (tl.full((), DIGITS, tl.int32) >> 3 * place) & 7

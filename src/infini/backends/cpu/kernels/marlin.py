"""Repacks quantised weights into the Marlin layout. Memory is read once and written once.

A block has eight runs of 128 values, which come from the same rows and from adjacent columns. So
each lane of a vector builds a word of a different run from loads along the rows, and a
transposition then puts the words in order.
"""

import functools
import operator
from collections.abc import Callable

from infini import jit
from infini.backends.cpu.drivers import layout
from infini.backends.cpu.drivers.planners import implements
from infini.backends.cpu.drivers.program import Program
from infini.contracts.marlin import AWQ_FIELDS, BLOCK_VALUES, Block
from infini.core.dtypes import uint32
from infini.core.tensor import Tensor
from infini.jit import Array, Const, Span, Value

_RUNS = 8
_BLOCK_COST = 60

Reader = Callable[[Value], Value]
"""A function that returns one row's values in the `_RUNS` columns from a given column on. Each
value is in the low bits of its lane, and the higher bits are arbitrary."""


@implements("gptq_marlin_repack")
def gptq_marlin_repack(
    program: Program,
    b_q_weight: Tensor,
    perm: Tensor,
    size_n: int,
    num_bits: int,
    is_a_8bit: bool,
    out: Tensor,
) -> None:
    block = Block(num_bits, is_a_8bit)
    _plan(program, b_q_weight, perm if perm.size else None, size_n, block, out, is_awq=False)


@implements("awq_marlin_repack")
def awq_marlin_repack(
    program: Program, b_q_weight: Tensor, size_n: int, num_bits: int, is_a_8bit: bool, out: Tensor
) -> None:
    _plan(program, b_q_weight, None, size_n, Block(num_bits, is_a_8bit), out, is_awq=True)


def _plan(
    program: Program,
    packed: Tensor,
    perm: Tensor | None,
    size_n: int,
    block: Block,
    out: Tensor,
    is_awq: bool,
) -> None:
    count = out.size * 32 // block.bits // BLOCK_VALUES
    cost = count * _BLOCK_COST
    tasks, blocks = layout.batches(count, cost)
    packed, out = packed.reinterpret(uint32), out.reinterpret(uint32)
    arguments = (packed, perm, out, blocks, size_n // block.columns)
    program.run(_repack, tasks, *arguments, cost=cost, block=block, is_awq=is_awq)


def _gptq_row(packed: Array, row: Value, bits: int) -> Reader:
    place = row * bits
    words, shift = packed.at(place >> 5), (place & 31).to(uint32)
    return lambda column: words[Span(column, _RUNS)] >> shift


def _awq_row(packed: Array, row: Value, bits: int) -> Reader:
    fields = AWQ_FIELDS[bits]
    shifts = jit.concatenate([jit.constant(bits * field, uint32) for field in fields])
    words, per_word = packed.at(row), len(fields)
    return lambda column: jit.concatenate(
        [
            words[(column >> per_word.bit_length() - 1) + i] >> shifts
            for i in range(_RUNS // per_word)
        ]
    )


@jit.kernel
def _repack(
    task: Value,
    packed: Array,
    perm: Array | None,
    out: Array,
    blocks: layout.Batches[Value],
    blocks_across: Value,
    *,
    block: Const[Block],
    is_awq: Const[bool],
) -> None:
    bits, per_word = block.bits, 32 // block.bits
    run_words = BLOCK_VALUES // _RUNS // per_word
    words, each_run = jit.scratch(uint32, run_words, _RUNS), Span(0, _RUNS)
    # A run is 4 x 4 groups of 8 values. The first index steps over rows, the second over columns.
    group = [block.source(number) for number in range(8)]
    row_step, column_step = block.source(32)[0], block.source(8)[1]

    def reader(row: Value) -> Reader:
        row = row if perm is None else jit.index(perm[row])
        return (_awq_row if is_awq else _gptq_row)(packed, row, bits)

    for number in blocks.of(task):
        top, left = number // blocks_across * block.rows, number % blocks_across * block.columns
        for down in jit.loop(4):
            rows = {row: reader(top + down * row_step + row) for row in dict(group)}
            for across in jit.loop(4):
                values = [rows[row](left + across * column_step + column) for row, column in group]
                for word in range(8 // per_word):
                    fields = values[word * per_word :][:per_word]
                    words[(4 * down + across) * (8 // per_word) + word, each_run] = _pack(
                        fields, bits
                    )

        blocks_per_row = blocks_across * block.columns // 64
        stream = out.at(number // blocks_per_row).shifted(
            number % blocks_per_row * run_words * _RUNS
        )
        for start in jit.loop(0, run_words, _RUNS):
            square = [words[start + offset, each_run] for offset in range(_RUNS)]
            for run, vector in enumerate(jit.transpose(square)):
                stream[Span(run * run_words + start, _RUNS)] = vector


def _pack(fields: list[Value], bits: int) -> Value:
    shifted = [(field & (1 << bits) - 1) << bits * number for number, field in enumerate(fields)]
    return functools.reduce(operator.or_, shifted)

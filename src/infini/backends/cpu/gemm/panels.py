"""Plans the product of tokens and a packed weight."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, cast

from infini import jit
from infini.backends.cpu import microkernels
from infini.backends.cpu.drivers import layout as tasks
from infini.backends.cpu.drivers.program import BYTES_PER_NANOSECOND, FLOPS_PER_NANOSECOND, Program
from infini.backends.cpu.gemm import packed, packed_amx
from infini.backends.cpu.gemm import packed_tuning as tuning
from infini.backends.cpu.gemm.epilogue import Epilogue
from infini.backends.cpu.gemm.records import Header, PackedRecord
from infini.backends.cpu.microkernels.operands import Record
from infini.backends.cpu.microkernels.packed import PackedMicrokernel
from infini.core.dtypes import float32
from infini.core.tensor import Number, Tensor
from infini.formats.layout import PANEL, Layout
from infini.formats.packed import PackedWeight
from infini.formats.table import FORMATS
from infini.jit import Array, Const, Index, Value
from infini.jit.memory import CACHE_LINE


class Panels(NamedTuple):
    """The data of a packed weight, as a `packed.Weight`."""

    data: Array
    layout: Layout

    def records(
        self, firsts: Sequence[Value], vectors: int, start: Index, stop: Index, streams: bool
    ) -> Iterator[tuple[Value, list[Record]]]:
        layout, lanes = self.layout, jit.lanes_of(float32)
        width, last = vectors * lanes, self.data.shape[0] - 1
        places = [
            (
                self.data.at(jit.minimum(first // PANEL + distance // PANEL, last)),
                distance % PANEL if width >= PANEL else (first & PANEL - 1) + distance,
            )
            for first in firsts
            for distance in range(0, width, lanes)
        ]
        for block in jit.loop(start // layout.records, stop // layout.records):
            headers = [
                Header(layout, panel.shifted(block * layout.block_bytes), channel, lanes)
                for panel, channel in places
            ]
            # If a block has one record, its factors are read after the codes, to save registers.
            factors = [header.factors() if layout.records > 1 else None for header in headers]
            for within in jit.loop(layout.records):
                for header in headers[:: PANEL // lanes] if streams else ():
                    header.prefetch(within)
                pairs = zip(headers, factors, strict=True)
                found: list[Record] = [PackedRecord(each, within, known) for each, known in pairs]
                yield block * layout.records + within, found

    def prefetcher(
        self, first: Value, channels: int, start: Value, count: Value, calls: Value
    ) -> Callable[[], None]:
        layout = self.layout
        begin, size = (number // layout.records * layout.block_bytes for number in (start, count))
        share = jit.maximum(jit.ceil_div(size, calls), CACHE_LINE // 2)
        done, panels = jit.Variable(jit.index(0)), self.data.shifted(first // PANEL, begin)

        def prefetch() -> None:
            with jit.when(done.value < size):
                start, done.value = done.value & -CACHE_LINE, done.value + share
                for offset in jit.loop(start, done.value & -CACHE_LINE, CACHE_LINE):
                    for panel in range(jit.ceil_div(channels, PANEL)):
                        panels.prefetch(panel, offset, level=2)

        return prefetch


def multiply(
    program: Program, input: Tensor, weight: PackedWeight, epilogue: Epilogue[Tensor, Number]
) -> None:
    """Plans the sums `input[i, :] . weight[j, :]` and their epilogue, whose tensors must be 2-D."""
    count, layout = epilogue.out.shape[0], FORMATS[weight.format].layout
    select = functools.partial(
        microkernels.select_packed, program.target, layout, input.dtype, not layout.floats
    )
    counts = tuning.gemv_counts(select(in_tiles=False), count)
    microkernel = select(in_tiles=not counts)
    in_tiles = not counts or microkernel.needs_tiles
    records = jit.ceil_div(weight.columns, layout.block) * layout.records
    blocks = tuning.blocking(program.target, microkernel)
    height = blocks.mr if in_tiles else 1
    tokens = packed_tokens(program, microkernel, input, records, height, weight.order)
    cost = count * weight.rows * (weight.columns / FLOPS_PER_NANOSECOND + 1)
    cost += weight.data.size / BYTES_PER_NANOSECOND
    run = functools.partial(program.run, cost=cost, flush_denormals=True, microkernel=microkernel)
    operands = tokens, weight.data, epilogue
    if not in_tiles:
        panels = weight.data.shape[0]
        streams = tuning.gemv_streams(program.target, count, panels, program.threads)
        task_count, share = tasks.batches(jit.ceil_div(panels, streams), cost)
        run(_gemv, task_count, *operands, records, share, counts=counts, streams=streams)
    else:
        mc, nc = tuning.task_size(blocks, count, weight.rows, program.threads)
        across = jit.ceil_div(weight.rows, nc)
        unpacks = tuning.unpacks(microkernel, count)
        run(_gemm, jit.ceil_div(count, mc) * across, *operands, mc, nc, across, unpacks=unpacks)


def packed_tokens(
    program: Program,
    microkernel: PackedMicrokernel,
    input: Tensor,
    records: int,
    height: int = 1,
    order: Tensor | None = None,
) -> Tensor:
    """Adds a step that packs each row of `input` into `records` records, and returns them as
    `[tile, record, token, word]`. A tile has `height` tokens, and the last may be partly unset."""
    count = math.prod(input.shape[:-1])
    shape = jit.ceil_div(count, height), records, height, microkernel.token_record_words
    tokens = program.buffer(microkernel.compute_dtype, shape)
    cost = count * records * tuning.PREPARING_NANOSECONDS
    step = tuning.PREPARED_RECORDS // (height if shape[0] < program.threads else 1)
    across = jit.ceil_div(records, step)
    task_count, pieces = tasks.batches(shape[0] * across, cost)
    arguments = input, order, tokens, count, step, across, pieces
    program.run(_prepare, task_count, *arguments, cost=cost, microkernel=microkernel)
    return tokens


def tile_of(tokens: Array, microkernel: PackedMicrokernel, height: int, row: Index) -> list[Array]:
    """Returns `[record, word]` for each token of the tile from `row` on, given `packed_tokens`.

    The distances within a tile are compiled in, so that its tokens share an address register.
    """
    words = microkernel.token_record_words
    first = tokens.at(row // height).restrided((tokens.shape[1], words), (height * words, 1))
    return [first.shifted(0, (row % height + n) * words) for n in range(height)]


def gemm(
    microkernel: PackedMicrokernel,
    weight: packed.Weight,
    first: Value,
    channels: Value,
    tokens: Array,
    count: Value,
    sums: Array,
    following: Value,
    unpacks: bool,
) -> None:
    """Runs `packed.gemm` or its AMX equivalent, on tokens that are packed in the microkernel's
    tiles. For AMX the weight must be a `Panels`."""
    mr, records = tuning.blocking(jit.target(), microkernel).mr, jit.index(tokens.shape[1])

    def tokens_of(line: Value, height: int) -> list[Array]:
        return tile_of(tokens, microkernel, mr, line)[:height]

    layout, part = microkernel.layout, (first, channels)
    if not microkernel.needs_tiles:
        packed.gemm(microkernel, weight, *part, tokens_of, count, records, sums, following, unpacks)
        return
    data = cast(Panels, weight).data
    if layout.floats:
        packed_amx.multiply_floats(layout, data, *part, tokens, count, sums, following)
    elif unpacks:
        packed_amx.multiply_codes(microkernel, weight, *part, tokens, count, sums, following)
    else:
        packed_amx.stream_codes(microkernel, data, *part, tokens, count, sums)


@jit.kernel
def _prepare(
    task: Value,
    input: Array,
    order: Array | None,
    tokens: Array,
    count: Value,
    step: Value,
    across: Value,
    pieces: tasks.Batches[Value],
    *,
    microkernel: Const[PackedMicrokernel],
) -> None:
    _, records, height, _ = tokens.shape
    for piece in pieces.of(task):
        tile, start = piece // across, piece % across * step
        lines, stop = jit.minimum(height, count - tile * height), jit.minimum(start + step, records)
        for line in jit.loop(lines):
            token = input.row(tile * height + line)
            for number in jit.loop(start, stop):
                out = tokens.at(tile, number, line)
                packed.prepare_record(microkernel, token, order, number, out)
        for number in jit.loop(start, stop):
            microkernel.arrange(tokens.at(tile, number), lines)


@jit.kernel
def _gemv(
    task: Value,
    tokens: Array,
    data: Array,
    epilogue: Epilogue[Array, Value],
    records: Value,
    panels: tasks.Batches[Value],
    *,
    microkernel: Const[PackedMicrokernel],
    counts: Const[range],
    streams: Const[int],
) -> None:
    """The panels of a pass come from different parts of the weight, because several sequential
    streams measured more bandwidth than one."""
    (count, channels), weight = epilogue.out.shape, Panels(data, microkernel.layout)
    height = counts[-1]
    sums = jit.scratch(microkernel.compute_dtype, height, streams, PANEL)
    for panel in panels.of(task):
        firsts = [(panel + n * panels.count) * PANEL for n in range(streams)]
        lines = [tile_of(tokens, microkernel, 1, row)[0] for row in range(height)]
        packed.gemv(microkernel, weight, firsts, lines, jit.index(count), records, sums, counts[0])
        for stream in jit.loop(streams):
            first = (panel + stream * panels.count) * PANEL
            length = jit.maximum(jit.minimum(channels - first, PANEL), 0)
            for row in jit.loop(count):
                epilogue.store_line(row, first, length, sums.at(row, stream))


@jit.kernel
def _gemm(
    task: Value,
    tokens: Array,
    data: Array,
    epilogue: Epilogue[Array, Value],
    mc: Value,
    nc: Value,
    across: Value,
    *,
    microkernel: Const[PackedMicrokernel],
    unpacks: Const[bool],
) -> None:
    row, first = task // across * mc, task % across * nc
    count = jit.minimum(mc, epilogue.out.shape[0] - row)
    channels = jit.minimum(nc, epilogue.out.shape[1] - first)
    block = tokens.shifted(row // tuning.blocking(jit.target(), microkernel).mr)
    sums = packed.block_of_sums(microkernel)
    weight = Panels(data, microkernel.layout)
    gemm(microkernel, weight, first, channels, block, count, sums, first + channels, unpacks)
    for line in jit.loop(count):
        epilogue.store_line(row + line, first, channels, sums.at(line))

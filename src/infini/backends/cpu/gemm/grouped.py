"""The grouped product: each job multiplies some tokens by the weight of one expert.

How many tokens a job has is known only at run time, so a task chooses between `packed.gemv` and
`packed.gemm` itself. Both give the same bits.
"""

from collections.abc import Iterator
from typing import Generic, NamedTuple

from infini import jit
from infini.backends.cpu import microkernels
from infini.backends.cpu.drivers.generics import IntT, TensorT
from infini.backends.cpu.drivers.program import BYTES_PER_NANOSECOND, FLOPS_PER_NANOSECOND, Program
from infini.backends.cpu.gemm import packed
from infini.backends.cpu.gemm import packed_tuning as tuning
from infini.backends.cpu.gemm.panels import Panels, gemm, tile_of
from infini.backends.cpu.gemm.plain_rows import PlainRows, has_whole_records
from infini.backends.cpu.microkernels import PackedMicrokernel
from infini.core.dtypes import DType, bfloat16, float32, int64, uint8, uint16
from infini.core.tensor import Tensor
from infini.formats.layout import PANEL, Layout
from infini.formats.packed import PackedWeight
from infini.formats.table import FORMATS
from infini.jit import Array, Span, Struct, Value
from infini.jit.memory import CACHE_LINE

Experts = Tensor | PackedWeight
"""The experts' weights: floats of shape `[expert, row, column]`, or all their rows packed."""
_PACKED_WORDS = 128
"""How many words of each row of a plain weight are transposed at once."""


def layout_of(weight: Experts) -> Layout:
    """Returns the weight's packed layout. A plain weight is converted to this layout by the task
    that uses it, a few rows at a time."""
    if isinstance(weight, PackedWeight):
        return FORMATS[weight.format].layout
    return FORMATS["bf16" if weight.dtype is bfloat16 else "f32"].layout


class Method(NamedTuple):
    """The compile-time choices of a grouped product."""

    few: PackedMicrokernel
    """The microkernel of `gemv`, for which the tokens are prepared."""
    many: PackedMicrokernel | None
    """The microkernel of `gemm`, or `None` if no job can have enough tokens for it."""
    height: int
    """The most tokens that go to `gemv`."""
    streams: int
    unpacks: bool
    parts: int
    """The number of matrices per expert. A task computes the same channels of each."""
    reads_rows: bool
    """Whether a plain weight is read as `PlainRows`, which overlaps its loads with the arithmetic.
    If not, a task packs each block of channels first."""

    def job_size(self, target: jit.Target, records: int) -> int:
        """Returns the largest number of tokens in one job."""
        return tuning.job_size(target, self.many, records) if self.many else self.height


class Schedule(Struct, Generic[TensorT]):
    """The jobs of a grouped product. A route is a token's choice of an expert, and its *place* is
    its index after the routes are sorted by expert."""

    jobs: TensorT
    """One row per job: its expert, its first place, and its token count, which is 0 if unused."""
    tokens: TensorT
    """The token at each place."""
    places: TensorT
    """The place of each route, as `[token, choice]`. Routes without an expert are left unset."""


def schedule(program: Program, ids: Tensor, experts: int, job_size: int) -> Schedule[Tensor]:
    """Adds a step that sorts the checked ids by expert, and splits each expert's routes into jobs
    of nearly equal size."""
    jobs = min(ids.size, experts + ids.size // job_size)
    made = Schedule(*(program.buffer(int64, x) for x in ((jobs, 3), (ids.size,), ids.shape)))
    counters = program.buffer(int64, (experts,))
    program.run(_sort, 1, ids, counters, made, job_size, cost=2 * ids.size + experts)
    return made


@jit.kernel
def _sort(task: Value, ids: Array, counters: Array, made: Schedule[Array], job_size: Value) -> None:
    def routes() -> Iterator[tuple[Value, Value, Value]]:
        for token in jit.loop(ids.shape[0]):
            for choice in jit.loop(ids.shape[1]):
                expert = jit.index(ids[token, choice])
                with jit.when(expert >= 0):
                    yield token, choice, expert

    for expert in jit.loop(counters.shape[0]):
        counters[expert] = 0
    for _, _, expert in routes():
        counters[expert] += 1
    job, start = jit.Variable(0), jit.Variable(0)
    for expert in jit.loop(counters.shape[0]):
        count, counters[expert] = counters[expert], start.value
        end, pieces = start.value + count, jit.ceil_div(count, job_size)
        for piece in jit.loop(pieces):
            size = jit.ceil_div(end - start.value, pieces - piece)
            for field, value in enumerate((expert, start.value, size)):
                made.jobs[job.value, field] = value
            job.value += 1
            start.value += size
    for unused in jit.loop(job.value, made.jobs.shape[0]):
        made.jobs[unused, 2] = 0
    for token, choice, expert in routes():
        made.tokens[counters[expert]], made.places[token, choice] = token, counters[expert]
        counters[expert] += 1


class Shape(NamedTuple):
    """The sizes of a grouped product, and how it is cut into tasks."""

    weight: Experts
    method: Method
    channels: int
    records: int
    width: int
    """The channels per task. They form whole records of the product that may follow this one."""
    cost: float


def shape_of(
    program: Program, weight: Experts, experts: int, parts: int, dtype: DType, ids: Tensor
) -> Shape:
    """Sizes a product for tokens of `dtype`. The routing is unknown, so the cost is a guess."""
    target, layout, tokens = program.target, layout_of(weight), ids.shape[0]
    rows = weight.rows // experts if isinstance(weight, PackedWeight) else weight.shape[1]
    records = jit.ceil_div(weight.shape[-1], layout.block) * layout.records
    busy = min(ids.size, experts)
    width = tuning.job_width(rows // parts, program.threads, busy)
    few, many = (
        microkernels.select_packed(target, layout, dtype, not layout.floats, in_tiles=in_tiles)
        for in_tiles in (False, True)
    )
    streams = tuning.gemv_streams(target, tokens, width // PANEL, 1)
    height = 0 if few.needs_tiles else 1 if tokens == 1 else tuning.MOST_GEMV_TOKENS
    unpacks = tuning.unpacks(many, ids.size // busy)
    reads_rows = isinstance(weight, Tensor) and has_whole_records(weight)
    reads_rows = reads_rows and not (few.needs_tiles or (tokens > height and many.needs_tiles))
    # The rows of one panel already give enough memory streams, and each transposition is costly.
    if reads_rows:
        streams, unpacks = 1, True
    tiled = many if tokens > height else None
    method = Method(few, tiled, height, streams, unpacks, parts, reads_rows)
    cost = ids.size * rows * (weight.shape[-1] / FLOPS_PER_NANOSECOND + 1)
    cost += busy * rows * weight.shape[-1] * layout.bits / 8 / BYTES_PER_NANOSECOND
    return Shape(weight, method, rows // parts, records, width, cost)


class Block(NamedTuple):
    """The sums of a job's tokens from `place` on, for `channels` channels from `first` on."""

    place: Value
    tokens: Value
    first: Value
    channels: Value
    sums: list[Array]
    """One `[token, channel]` array per part. Up to `RECORD` elements past the end may be read."""


class Product(Struct, Generic[TensorT, IntT]):
    jobs: TensorT
    tokens: TensorT
    """The tokens from `panels.packed_tokens`, with one token per tile."""
    rows: TensorT | None
    """The index in `tokens` for each place, or `None` if the tokens are already in that order."""
    weight: TensorT
    """The data of a packed weight, or a plain one."""
    channels: IntT
    width: IntT
    tiles: TensorT | None
    """A thread's copy of its job's tokens, in the tiles of `gemm`."""
    panels: TensorT | None
    """A thread's copy of some rows of a plain weight."""

    def blocks(self: "Product[Array, Value]", task: Value, method: Method) -> Iterator[Block]:
        """In a kernel, loops over the blocks of sums of one task."""
        across = jit.ceil_div(self.channels, self.width)
        expert, place, count = (self.jobs[task // across, field] for field in range(3))
        with jit.when(count.equals(0)):
            jit.stop()
        begin = task % across * self.width
        if method.many:
            with jit.when(count > method.height):
                self._gather(method, place, count)
        microkernel = method.many or method.few
        sums = packed.block_of_sums(microkernel, method.parts, spare_tiles=1)
        weight: Panels | PlainRows
        if method.reads_rows:
            weight = PlainRows(self.weight.at(expert))
        else:
            data = self.panels.view(uint8) if self.panels else self.weight
            weight = Panels(data, microkernel.layout)
        step, end = tuning.MOST_CHANNELS, jit.minimum(begin + self.width, self.channels)

        def origin_of(part: jit.Index, first: Value) -> tuple[Value, Value]:
            """Returns a panel's first row and the rows to skip, as experts may start mid-panel."""
            if method.reads_rows:
                return part * self.channels + first, jit.index(0)
            row = (expert * method.parts + part) * self.channels + first
            row = jit.index(0) if self.panels else row
            return row & -PANEL, row & PANEL - 1

        for first in jit.loop(begin, end, step):
            channels = jit.minimum(step, end - first)
            for part in jit.loop(method.parts):
                if self.panels:
                    rows = self.weight.at(expert).shifted(part * self.channels + first)
                    _pack(rows, channels, self.panels, microkernel.layout)
                origin, skipped = origin_of(part, first)
                is_last = part.equals(method.parts - 1)
                following = jit.select(
                    is_last, origin_of(0, first + step)[0], origin + self.channels
                )
                following = jit.select(
                    is_last & (first + step >= self.channels), origin + channels, following
                )
                rest, out = (weight, origin, skipped + channels), sums.at(part)
                if method.height:
                    with jit.when(count <= method.height):
                        self._gemv(method, *rest, place, count, out)
                if method.many and self.tiles:
                    with jit.when(count > method.height):
                        gemm(
                            method.many,
                            *rest,
                            self.tiles,
                            count,
                            out,
                            following & -PANEL,
                            method.unpacks,
                        )
            found = [sums.at(n).shifted(0, origin_of(n, first)[1]) for n in range(method.parts)]
            yield Block(place, count, first, channels, found)

    def _token(self: "Product[Array, Value]", method: Method, place: Value) -> Array:
        return tile_of(self.tokens, method.few, 1, self.rows[place] if self.rows else place)[0]

    def _gather(self: "Product[Array, Value]", method: Method, place: Value, count: Value) -> None:
        many, tiles = method.many, self.tiles
        assert many is not None
        assert tiles is not None
        mr = tuning.blocking(jit.target(), many).mr
        for line in jit.loop(count):
            token = self._token(method, place + line)
            out = tile_of(tiles, many, mr, line)[0]
            for number in jit.loop(self.tokens.shape[1]):
                many.copy_record(method.few, token.at(number), out.at(number))
        for first in jit.loop(0, count, mr):
            for number in jit.loop(self.tokens.shape[1]):
                many.arrange(tiles.at(first // mr, number), jit.minimum(mr, count - first))

    def _gemv(
        self: "Product[Array, Value]",
        method: Method,
        weight: packed.Weight,
        first: Value,
        channels: Value,
        place: Value,
        count: Value,
        sums: Array,
    ) -> None:
        few, height, streams = method.few, method.height, method.streams
        records = jit.index(self.tokens.shape[1])
        lines = [self._token(method, place + jit.minimum(n, count - 1)) for n in range(height)]
        total = jit.ceil_div(channels, PANEL)
        passes, found = jit.ceil_div(total, streams), jit.scratch(float32, height, streams, PANEL)
        for panel in jit.loop(passes):
            starts = [jit.minimum(panel + n * passes, total - 1) * PANEL for n in range(streams)]
            packed.gemv(few, weight, [first + x for x in starts], lines, count, records, found)
            for line in jit.loop(count):
                for n, start in enumerate(starts):
                    sums[line, Span(start, PANEL)] = found[line, n, Span(0, PANEL)]


def product(
    program: Program,
    shape: Shape,
    jobs: Tensor,
    job_size: int,
    tokens: Tensor,
    rows: Tensor | None = None,
) -> tuple[int, Product[Tensor, int]]:
    """Returns the number of tasks, and the `Product` to pass to their kernel."""
    weight, method, channels, records, width, _ = shape
    tiles = panels = None
    if method.many:
        mr = tuning.blocking(program.target, method.many).mr
        sizes = jit.ceil_div(job_size, mr), records, mr, method.many.token_record_words
        tiles = program.thread_buffer(float32, sizes)
    if isinstance(weight, Tensor) and not method.reads_rows:
        count, size = method.few.layout.data_shape(
            min(width, tuning.MOST_CHANNELS), weight.shape[2]
        )
        panels = program.thread_buffer(float32, (count, size // float32.size))
    data = weight if isinstance(weight, Tensor) else weight.data
    tasks = jobs.shape[0] * jit.ceil_div(channels, width)
    return tasks, Product(jobs, tokens, rows, data, channels, width, tiles, panels)


def _pack(rows: Array, count: Value, out: Array, layout: Layout) -> None:
    """Packs `count` rows of floats, as words of one float32 or two bfloat16."""
    lanes, words, columns = jit.lanes_of(float32), out.shape[1] // PANEL, rows.shape[1]
    lines = jit.scratch(float32, lanes, _PACKED_WORDS)
    elements, source = lines, rows
    if layout.floats is bfloat16:
        elements, source = lines.view(uint16), rows.view(uint16)
    per_word = float32.size // elements.dtype.size
    for first in jit.loop(0, jit.ceil_div(count, PANEL) * PANEL, lanes):
        panel = out.at(first // PANEL).shifted(first % PANEL)
        for word in jit.loop(0, words, _PACKED_WORDS):
            size, start = jit.minimum(words - word, _PACKED_WORDS), word * per_word
            length = jit.minimum(columns - start, size * per_word)
            for n in jit.loop(lanes):
                row = source.at(jit.minimum(first + n, count - 1)).shifted(start)
                for k in jit.loop(length // per_word & -lanes, size, lanes):
                    lines[n, Span(k, lanes)] = 0.0
                for k in jit.loop(0, length, CACHE_LINE // rows.dtype.size):
                    source.prefetch(first + n + lanes, start + k, level=2)
                for span in jit.spans(length, lanes * per_word):
                    elements[n, Span(span.start, span.lanes)] = row[span].to(elements.dtype)
            for k in jit.loop(0, size, lanes):
                square = jit.transpose([lines[n, Span(k, lanes)] for n in range(lanes)])
                for number, vector in enumerate(square):
                    panel[Span((word + k + number) * PANEL, lanes)] = vector

"""Turns the blocks of a file into a packed weight. Bandwidth is the limit."""

from infini import jit
from infini.backends.cpu.drivers import layout as tasks
from infini.backends.cpu.drivers.program import BYTES_PER_NANOSECOND, Program
from infini.backends.cpu.drivers.standalone import standalone
from infini.backends.cpu.gemm.records import Header, RecordWriter
from infini.core import dtypes
from infini.core.dtypes import DType, uint32
from infini.core.tensor import Tensor
from infini.formats.layout import PANEL, QUAD, RECORD, Minimum
from infini.formats.table import FORMATS
from infini.jit import Array, Const, Span, Value

_WINDOW = 16
"""The bytes of each row that are transposed at once. No block is shorter."""
_PREFETCH_BYTES = 512


@standalone
def pack(program: Program, blocks: Tensor, rows: Tensor, format: str, out: Tensor) -> None:
    """Packs a weight whose row i is `blocks[rows[i]]`. The caller checks all sizes and indices."""
    cost = 4 * out.size / BYTES_PER_NANOSECOND
    count, panels = tasks.batches(out.shape[0], cost)
    program.run(_pack, count, blocks, rows, out, panels, cost=cost, format=format)


class _Blocks:
    """A `Block` of each row of a panel, with a row in each lane."""

    def __init__(self, rows: list[Array], size: int) -> None:
        self._rows, self._size = rows, size
        self._words: dict[int, Value] = {}

    def word(self, offset: int) -> Value:
        if offset not in self._words:
            # The window moves back by whole words until it ends within the block.
            start = offset - (max(offset + _WINDOW - self._size, 0) + 3 & -4)
            windows = [row[Span(start, _WINDOW)].view(uint32) for row in self._rows]
            words = jit.transpose([jit.concatenate(windows[n::4]) for n in range(4)])
            self._words.update(zip(range(start, start + _WINDOW, 4), words, strict=True))
        return self._words[offset]

    def byte(self, offset: int) -> Value:
        return self.read(offset, dtypes.uint8).to(uint32)

    def read(self, offset: int, dtype: DType) -> Value:
        """Returns the bits of a field."""
        starts = range(offset + dtype.size - 4, offset + 1)
        start = next((n for n in starts if n in self._words), min(offset, self._size - 4))
        return (self.word(start) >> 8 * (offset - start)).to(dtypes.UNSIGNED_OF_BITS[dtype.bits])


@jit.kernel
def _pack(
    task: Value,
    source: Array,
    rows: Array,
    out: Array,
    panels: tasks.Batches[Value],
    *,
    format: Const[str],
) -> None:
    row = FORMATS[format]
    layout, size, last = row.layout, row.block_bytes, rows.shape[0] - 1
    codes_of, scale_dtype = row.codes, layout.scale
    assert codes_of is not None
    assert scale_dtype is not None
    for panel in panels.of(task):
        lines = [source.at(rows[jit.minimum(panel * PANEL + n, last)]) for n in range(PANEL)]
        for number in jit.loop(source.shape[1] // size):
            starts = [line.shifted(number * size) for line in lines]
            for start in starts:
                for offset in range(0, size, jit.memory.CACHE_LINE):
                    start.prefetch(offset + _PREFETCH_BYTES, level=2)
            blocks = _Blocks(starts, size)
            header = Header(layout, out.at(panel).shifted(number * layout.block_bytes), 0, PANEL)
            header.store(0, blocks.read(row.scale_at, scale_dtype))
            if layout.minimum is not Minimum.NONE:
                dtype = dtypes.uint8 if layout.minimum is Minimum.ZERO_POINT else dtypes.float16
                header.store(layout.minimum_at, blocks.read(row.minimum_at, dtype))
            for record in range(layout.records):
                writer = RecordWriter(header, record)
                depths = range(record * RECORD, (record + 1) * RECORD, QUAD)
                writer.store_quads([codes_of(blocks, k) for k in depths])
                for group in range(layout.groups):
                    if row.groups:
                        writer.store_group(
                            group, *row.groups(blocks, record * layout.groups + group)
                        )

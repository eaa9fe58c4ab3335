"""Quantises a float weight. Each lane holds one channel, so no search has to sum across lanes."""

from collections.abc import Callable

from infini import jit
from infini.backends.cpu.drivers import layout as tasks
from infini.backends.cpu.drivers.program import Program
from infini.backends.cpu.drivers.standalone import standalone
from infini.backends.cpu.gemm.records import Header, RecordWriter
from infini.core.dtypes import float16, float32, int32, uint32
from infini.core.tensor import Tensor
from infini.formats.layout import PANEL, QUAD, RECORD
from infini.formats.table import FORMATS, Quantizer
from infini.jit import Array, Const, Index, Span, Value, Variable, conversions

_NANOSECONDS_FOR_A_WEIGHT = 0.5
_IMMODERATE = 2.0**28
"""Weights of this magnitude are rejected. No quantised format can hold them, and the sums of a
search would overflow on slightly larger ones."""
_NEGLIGIBLE = 1e-15
"""A group whose values are all smaller becomes zeros."""


@standalone
def quantize(program: Program, weight: Tensor, format: str, out: Tensor) -> None:
    """Quantises `weight` into `out`, and fails if the format cannot hold one of its values. The
    caller checks all sizes."""
    cost = weight.size * _NANOSECONDS_FOR_A_WEIGHT
    count, panels = tasks.batches(out.shape[0], cost)
    program.run(_quantize, count, weight, out, panels, cost=cost, format=format)


class _Block:
    """The floats of one block, for a vector of channels."""

    def __init__(self, header: Header) -> None:
        self.header, self.layout = header, header.layout
        self.span = Span(0, header.lanes)
        self._values = jit.scratch(float32, self.layout.block, header.lanes)

    def load(self, weight: Array, first_row: Value, start: Value) -> None:
        (rows, columns), lanes = weight.shape, self.span.lanes
        lines = jit.scratch(float32, lanes, self.layout.block)
        count = jit.minimum(columns - start, self.layout.block)
        for number in jit.loop(lanes):
            line = weight.at(jit.minimum(first_row + number, rows - 1)).shifted(start)
            for k in jit.loop(count & -lanes, self.layout.block, lanes):
                lines[number, Span(k, lanes)] = 0.0
            for span in jit.spans(count, lanes):
                lines[number, Span(span.start, lanes)] = line[span].to(float32)
        for k in jit.loop(0, self.layout.block, lanes):
            square = jit.transpose([lines[n, Span(k, lanes)] for n in range(lanes)])
            for n, vector in enumerate(square):
                self._values[k + n, self.span] = vector

    def __getitem__(self, k: Index) -> Value:
        return self._values[k, self.span]

    def zero(self) -> Value:
        return jit.constant(0, float32, self.span.lanes)

    def require_moderate(self) -> None:
        largest = Variable(self.zero().view(int32))
        for k in jit.loop(self.layout.block):
            largest.value = jit.maximum(largest.value, abs(self[k]).view(int32))
        _fail_where(~(largest.value.view(float32) < _IMMODERATE))

    def store_factor(self, start: int, factor: Value) -> Value:
        """Puts a float16 into the header, and returns it as it is stored."""
        self.header.store(start, conversions.narrow(factor, float16))
        stored = jit.rounded(factor, float16)
        _fail_where((stored * 0.0).is_nan())
        return stored

    def store_codes(self, record: Index, code: Callable[[int, Value], Value]) -> None:
        """`code(group, value)` gives the unsigned code, in a group of this record."""
        quads = []
        for first in range(0, RECORD, QUAD):
            word = jit.constant(0, uint32, self.span.lanes)
            for k in range(first, first + QUAD):
                value = code(k // self.layout.group, self[record * RECORD + k])
                word |= value.to(int32).view(uint32) << k % QUAD * 8
            quads.append(word)
        RecordWriter(self.header, record).store_quads(quads)


def _fail_where(mask: Value) -> None:
    with jit.when(jit.bits_of(mask).differs(0)):
        jit.fail()


def _inverse(x: Value, numerator: float = 1.0) -> Value:
    """Returns `numerator / x`, or 0 if `x` is too small for a float16 scale to tell from 0."""
    return jit.select(abs(x) < 1e-30, 0, numerator / x)


def _clamped(x: Value, low: float, high: float) -> Value:
    return jit.minimum(jit.maximum(x, low), high)


def _nearest(x: Value, low: float, high: float) -> Value:
    return jit.round_to_even(_clamped(x, low, high))


def _extreme(block: _Block, start: Index, count: int) -> Value:
    """Returns the first value of the largest magnitude, with its sign."""
    extreme = Variable(block.zero())
    for k in jit.loop(start, start + count):
        extreme.value = jit.select(abs(block[k]) > abs(extreme.value), block[k], extreme.value)
    return extreme.value


def _cast(block: _Block) -> None:
    writer = RecordWriter(block.header, 0)
    for pair in jit.loop(RECORD // 2):
        writer.store_floats(pair, block[2 * pair], block[2 * pair + 1])


def _by_largest_magnitude(block: _Block) -> None:
    offset = block.layout.offset
    scale = abs(_extreme(block, 0, RECORD)) / (offset - 1)
    block.store_factor(0, scale)
    inverse = _inverse(scale)

    def code(group: int, value: Value) -> Value:
        size = abs(value * inverse)
        whole = size.to(int32).to(float32)
        size = whole + (size - whole >= 0.5).to(float32)  # Ties go away from zero.
        return jit.select(value < 0, -size, size) + offset

    block.store_codes(0, code)


def _by_extreme_value(block: _Block) -> None:
    layout = block.layout
    scale = _extreme(block, 0, RECORD) / -layout.offset
    block.store_factor(0, scale)
    inverse = _inverse(scale)
    block.store_codes(
        0,
        lambda _, value: jit.minimum(value * inverse + (layout.offset + 0.5), layout.largest_code),
    )


def _search_scale(block: _Block, start: Value) -> Value:
    """Returns the group's scale. Each squared error is weighted by the square of its value."""
    layout, extreme = block.layout, _extreme(block, start, block.layout.group)
    best_scale, best_fit = Variable(block.zero()), Variable(block.zero())
    for trial in jit.loop(19):
        # Try the default scale first, then ranges from 0.9 codes narrower to 0.9 codes wider.
        tenths = jit.select(trial.equals(0), 0, trial - 10 + jit.index(trial > 9))
        inverse = -(tenths.to(float32) * 0.1 + layout.offset) * _inverse(extreme)
        products, squares = Variable(block.zero()), Variable(block.zero())
        for k in jit.loop(start, start + layout.group):
            code = _nearest(block[k] * inverse, -layout.offset, layout.offset - 1)
            weighted = block[k] * block[k] * code
            products.value = jit.fma(weighted, block[k], products.value)
            squares.value = jit.fma(weighted, code, squares.value)
        scale = products.value * _inverse(squares.value)
        is_better = scale * products.value > best_fit.value
        best_scale.value = jit.select(is_better, scale, best_scale.value)
        best_fit.value = jit.select(is_better, scale * products.value, best_fit.value)
    return jit.select(abs(extreme) < _NEGLIGIBLE, 0, best_scale.value)


def _by_search(block: _Block) -> None:
    layout, span = block.layout, block.span
    scales = jit.scratch(float32, layout.block // layout.group, span.lanes)
    extreme = Variable(block.zero())
    for number in jit.loop(scales.shape[0]):
        scales[number, span] = scale = _search_scale(block, number * layout.group)
        extreme.value = jit.select(abs(scale) > abs(extreme.value), scale, extreme.value)
    to_byte = _inverse(extreme.value, -128.0)
    unit = block.store_factor(0, _inverse(to_byte))
    for record in jit.loop(layout.records):
        inverses = []
        for group in range(layout.groups):
            byte = _nearest(scales[record * layout.groups + group, span] * to_byte, -128, 127)
            RecordWriter(block.header, record).store_group(group, byte.to(int32), byte.to(int32))
            inverses.append(_inverse(unit * byte))

        def code(group: int, value: Value, inverses: list[Value] = inverses) -> Value:
            return _nearest(value * inverses[group] + layout.offset, 0, layout.largest_code)

        block.store_codes(record, code)


def _search_range(block: _Block, start: Value) -> tuple[Value, Value]:
    """Returns the group's scale and minimum. Each squared error is weighted by the magnitude of its
    value plus the group's root mean square."""
    layout, span = block.layout, block.span
    top, depths = layout.largest_code, layout.group
    low, high, squares = Variable(block.zero()), Variable(block[start]), Variable(block.zero())
    for k in jit.loop(start, start + depths):
        low.value, high.value = jit.minimum(low.value, block[k]), jit.maximum(high.value, block[k])
        squares.value = jit.fma(block[k], block[k], squares.value)
    floor = jit.sqrt(squares.value / depths)
    weights, codes = (jit.scratch(float32, depths, span.lanes) for _ in range(2))
    total, moment = Variable(block.zero()), Variable(block.zero())
    for k in jit.loop(depths):
        weights[k, span] = weight = floor + abs(block[start + k])
        total.value += weight
        moment.value = jit.fma(weight, block[start + k], moment.value)

    best_scale = Variable((high.value - low.value) / top)
    least_error = Variable(block.zero() + float("inf"))
    for trial in jit.loop(-1, 21):  # The first trial only measures the plain choice.
        steps = jit.select(trial < 0, top, trial.to(float32) * 0.1 + (top - 1))
        inverse = steps * _inverse(high.value - low.value)
        sums = [Variable(block.zero()) for _ in range(3)]
        for k in jit.loop(depths):
            codes[k, span] = code = _nearest((block[start + k] - low.value) * inverse, 0, top)
            weighted = weights[k, span] * code
            sums[0].value += weighted
            sums[1].value = jit.fma(weighted, code, sums[1].value)
            sums[2].value = jit.fma(weighted, block[start + k], sums[2].value)
        linear, square, mixed = (each.value for each in sums)
        determinant = total.value * square - linear * linear
        scale = (total.value * mixed - moment.value * linear) / determinant
        base = (square * moment.value - linear * mixed) / determinant
        scale, base = jit.select(base > 0, mixed / square, scale), jit.minimum(base, 0)
        scale = jit.select(trial < 0, best_scale.value, scale)
        base = jit.select(trial < 0, low.value, base)
        errors = [Variable(block.zero()) for _ in range(4)]
        for first in jit.loop(0, depths, len(errors)):
            for n, error in enumerate(errors):
                miss = jit.fma(scale, codes[first + n, span], base) - block[start + first + n]
                error.value = jit.fma(weights[first + n, span] * miss, miss, error.value)
        summed = errors[0].value + errors[1].value + (errors[2].value + errors[3].value)
        is_better = (summed < least_error.value) & ((determinant > 0) | (trial < 0))
        for kept, new in ((least_error, summed), (best_scale, scale), (low, base)):
            kept.value = jit.select(is_better, new, kept.value)
    return best_scale.value, -low.value


def _by_search_with_minimum(block: _Block) -> None:
    layout, span, most = block.layout, block.span, 63.0
    found = jit.scratch(float32, 2, layout.records, span.lanes)
    largest = [Variable(block.zero()) for _ in range(2)]
    for record in jit.loop(layout.records):
        for kind, factor in enumerate(_search_range(block, record * RECORD)):
            found[kind, record, span] = factor
            largest[kind].value = jit.maximum(largest[kind].value, factor)
    units = [
        block.store_factor(start, each.value / most)
        for start, each in zip((0, layout.minimum_at), largest, strict=True)
    ]
    for record in jit.loop(layout.records):
        scale, minimum = (
            _nearest(found[kind, record, span] * _inverse(each.value, most), 0, most)
            for kind, each in enumerate(largest)
        )
        RecordWriter(block.header, record).store_group(0, scale.to(int32), minimum.to(int32))
        factors = _inverse(units[0] * scale), units[1] * minimum

        def code(group: int, value: Value, factors: tuple[Value, Value] = factors) -> Value:
            return _nearest((value + factors[1]) * factors[0], 0, layout.largest_code)

        block.store_codes(record, code)


_QUANTIZERS = {
    Quantizer.CAST: _cast,
    Quantizer.LARGEST_MAGNITUDE: _by_largest_magnitude,
    Quantizer.EXTREME_VALUE: _by_extreme_value,
    Quantizer.SEARCH: _by_search,
    Quantizer.SEARCH_WITH_MINIMUM: _by_search_with_minimum,
}


@jit.kernel
def _quantize(
    task: Value, weight: Array, out: Array, panels: tasks.Batches[Value], *, format: Const[str]
) -> None:
    layout, quantizer = FORMATS[format].layout, FORMATS[format].quantizer
    assert quantizer is not None
    lanes = jit.lanes_of(float32)
    for panel in panels.of(task):
        for number in jit.loop(out.shape[1] // layout.block_bytes):
            for channel in jit.loop(0, PANEL, lanes):
                place = out.at(panel).shifted(number * layout.block_bytes)
                block = _Block(Header(layout, place, channel, lanes))
                block.load(weight, panel * PANEL + channel, number * layout.block)
                if not layout.floats:
                    block.require_moderate()
                _QUANTIZERS[quantizer](block)

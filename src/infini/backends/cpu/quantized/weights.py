"""4-bit and 8-bit weights as operands of the matrix core: `(q - zero) * scale`, by groups."""

from typing import Any, NamedTuple

from infini import jit
from infini.backends.cpu.gemm import blocked, gemv_dot, tuning
from infini.backends.cpu.microkernels import Microkernel, tiles
from infini.backends.cpu.program import Program
from infini.core.dtypes import DType, int32, int64, uint32
from infini.jit import Array, Index, Span, Value
from infini.jit.lanes import shuffle


class Weights(NamedTuple):
    """One expert's tensors."""

    bytes: Array
    scales: Array
    zeros: Array | None
    bits: int

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    @property
    def k(self) -> Index:
        return self.bytes.shape[1] * (8 // self.bits)

    def group_parameters(
        self, row: Value, groups: Span, compute_dtype: DType
    ) -> tuple[Value, Value]:
        """The scales and the zeros."""
        scales = self.scales[row, groups].to(compute_dtype)
        if self.zeros is None:
            return scales, jit.constant(1 << self.bits - 1, compute_dtype, groups.lanes)
        per_byte = 8 // self.bits
        packed = self.zeros[row >> per_byte - 1, groups].to(int32)
        shift = ((row & per_byte - 1) * self.bits).to(int32)
        return scales, (packed >> shift & (1 << self.bits) - 1).to(compute_dtype)


class Lines(NamedTuple):
    """A `blocked.Broadcast`, from the row `first` on."""

    weights: Weights
    first: Value
    unit: int
    """How many weights are widened at once. It divides a group and every step of depth."""

    def lines(
        self,
        first: Value,
        limit: Value,
        start: Value,
        k: Value,
        scratch: Array,
        microkernel: Microkernel,
    ) -> list[Array]:
        def widen(line: Value, out: Array) -> None:
            self._widen(line, start, k, out, microkernel)

        return blocked.widened_lines(widen, first, limit, scratch)

    def _widen(
        self, line: Value, start: Value, count: Value, out: Array, microkernel: Microkernel
    ) -> None:
        weights, row, compute_dtype = self.weights, self.first + line, microkernel.accumulator_dtype
        out = out.view(microkernel.element_dtype)
        size, end = weights.k // weights.scales.shape[1], start + count
        lanes = min(max(jit.lanes_of(compute_dtype), weights.per_word), self.unit)
        for group in jit.loop(start // size, jit.ceil_div(end, size)):
            scale, zero = weights.group_parameters(row, Span(group, 1), compute_dtype)
            low, high = jit.maximum(group * size, start), jit.minimum((group + 1) * size, end)
            for k in jit.loop(low, high, self.unit):
                source = weights.bytes.at(row).shifted(k >> 8 // weights.bits - 1)
                for part in range(0, self.unit, lanes):
                    values = _unpacked(source, part, lanes, weights.bits).to(compute_dtype)
                    out[Span(k - start + part, lanes)] = jit.fma(values, scale, -zero * scale)

    def prefetcher(self, line: Value, start: Value, microkernel: Microkernel) -> blocked.Prefetch:
        bits = self.weights.bits
        upcoming = self.weights.bytes.shifted(self.first + line, start * bits >> 3)
        return blocked.prefetcher_of(upcoming, bits, microkernel)


def _unpacked(source: Array, start: int, count: int, bits: int) -> Value:
    if bits == 8:
        return source[Span(start, count)].to(int32)
    places = range(start // 2, (start + count) // 2, 4)
    words = jit.concatenate([source[Span(n, 4)].view(uint32).spread(8) for n in places])
    return (words >> (jit.iota(count, uint32) & 7) * 4 & 15).view(int32)


# For a few tokens, a chunk is one vector of words. Its weights are never shifted into place: each
# field is masked where it lies, and the tokens are scaled down to match. The zero and the scale are
# applied once per word. That leaves three instructions for a vector of weights.


def chunk_size(lanes: int, bits: int) -> int:
    """The elements of a prepared token for one chunk: a vector for each field, and their sum."""
    return lanes * (32 // bits + 1)


def prepare_token(token: Array, line: Array, bits: int, microkernel: Microkernel) -> None:
    compute_dtype, fields, k = line.dtype, 32 // bits, token.shape[0]
    lanes = jit.lanes_of(compute_dtype)
    chunk, size = jit.scratch(compute_dtype, fields * lanes), fields * lanes
    for number in jit.loop(jit.ceil_div(k, size)):
        count = jit.minimum(k - number * size, size)
        with jit.when(count < size):
            tiles.clear_line(chunk, size)
        microkernel.widen_line(token.shifted(number * size), chunk, count)
        values, out = chunk[Span(0, size)], line.shifted(number * chunk_size(lanes, bits))
        total = jit.constant(0, compute_dtype, lanes)
        for field in range(fields):
            factors = shuffle(values, values, range(field, size, fields))
            total -= factors
            out[Span(field * lanes, lanes)] = factors * 0.5 ** (field % (fields - 1) * bits)
        out[Span(size, lanes)] = total


class Groups(NamedTuple):
    """Scratch memory for the scales and zeros of `DOT_ROWS` rows: tensors when planned, and arrays
    when traced."""

    parameters: Any
    """Blocks of `[2, DOT_ROWS, lanes]`, so that those of one group are fixed distances apart."""
    places: Any
    """For each word of a row, where its group is in `parameters`."""

    @staticmethod
    def plan(program: Program, compute_dtype: DType, groups: int, words: int) -> "Groups":
        lanes = program.target.lanes(compute_dtype)
        return Groups(
            program.thread_buffer(compute_dtype, (2 * tuning.DOT_ROWS * (groups + lanes),)),
            program.thread_buffer(int64, (words + lanes,)),
        )

    def place(self, group: Index) -> Index:
        within = group & jit.lanes_of(self.parameters.dtype) - 1
        return (group - within) * (2 * tuning.DOT_ROWS) + within

    def span(self, place: Index, kind: int, row: Index, lanes: int) -> Span:
        distance = (kind * tuning.DOT_ROWS + row) * jit.lanes_of(self.parameters.dtype)
        return Span(place + distance, lanes)

    def locate_words(self, weights: Weights, step: int) -> None:
        """Fills `places` for every `step`th word. Those beyond the end get the last group."""
        count = weights.scales.shape[1]
        per_group = (weights.bytes.shape[1] >> 2) // count
        for word in jit.loop(0, self.places.shape[0], step):
            self.places[word] = self.place(jit.minimum(word // per_group, count - 1))


class Rows:
    """`gemv_dot.Rows`, for tokens that `prepare_token` has made."""

    def __init__(
        self, weights: Weights, first: Value, ahead: Value, groups: Groups, shared_words: int
    ) -> None:
        """Each `shared_words` words of a chunk lie in one group."""
        self._weights, self._groups, self._shared_words = weights, groups, shared_words
        self._rows = [gemv_dot.row_at(weights.bytes, first + n) for n in range(tuning.DOT_ROWS)]
        self._upcoming = [weights.bytes.at(first + ahead + n) for n in range(tuning.DOT_ROWS)]
        compute_dtype, (height, count) = groups.parameters.dtype, weights.scales.shape
        self._lanes = lanes = jit.lanes_of(compute_dtype)
        self._words = jit.index(weights.bytes.shape[1] >> 2)
        self._whole = self._words & -lanes
        self._tails = jit.scratch(uint32, tuning.DOT_ROWS, lanes)
        for number in jit.loop(tuning.DOT_ROWS):
            row = jit.minimum(first + number, height - 1)
            for span in jit.spans(count, lanes):
                for kind, values in enumerate(weights.group_parameters(row, span, compute_dtype)):
                    place = groups.span(groups.place(span.start), kind, number, lanes)
                    groups.parameters[place] = values
            for word in jit.loop(self._whole, self._words):
                tail = weights.bytes[row, Span(4 * word, 4)].view(uint32)
                self._tails[number, word - self._whole] = tail

    def add_products(self, sums: tiles.Accumulators, lhs: Array) -> None:
        lanes = self._lanes
        for word in jit.loop(0, self._whole, lanes):
            for row in self._upcoming:
                row.prefetch(4 * word, level=2)
            words = [row[Span(4 * word, 4 * lanes)].view(uint32) for row in self._rows]
            self._add_chunk(sums, lhs, word, words)
        with jit.when(self._whole < self._words):
            # Beyond the end the tokens are 0, so what the words hold there does not matter.
            words = [self._tails[number, Span(0, lanes)] for number in range(len(self._rows))]
            self._add_chunk(sums, lhs, self._whole, words)

    def _add_chunk(
        self, sums: tiles.Accumulators, lhs: Array, word: Value, words: list[Value]
    ) -> None:
        bits, fields, lanes = self._weights.bits, self._weights.per_word, self._lanes
        lhs, groups, shared = lhs.shifted(0, word * (fields + 1)), self._groups, self._shared_words
        places = [groups.places[word + n] for n in range(0, lanes, shared)]

        def parameter(kind: int, row: int) -> Value:
            pieces = [groups.parameters[groups.span(place, kind, row, 1)] for place in places]
            return jit.concatenate([piece.spread(shared) for piece in pieces])

        def factors(field: int) -> list[Value]:
            return [lhs[line, Span(field * lanes, lanes)] for line in range(len(sums))]

        parts = [[parameter(1, row) * f for f in factors(fields)] for row in range(len(words))]
        for field in range(fields):
            for row, packed in enumerate(words):
                # The last field would reach the sign, so that one is shifted.
                is_last, mask = field == fields - 1, (1 << bits) - 1 << field * bits
                values = (packed >> field * bits if is_last else packed & mask).view(int32)
                for line, factor in enumerate(factors(field)):
                    parts[row][line] = jit.fma(values.to(lhs.dtype), factor, parts[row][line])
        for line, totals in enumerate(sums):
            for row, total in enumerate(totals):
                total.value = jit.fma(parts[row][line], parameter(0, row), total.value)

"""The kernel of `S = decay * S + outer(key, update)` and `out = query @ S`, for each token in turn.

A task has some columns of one head of one sequence. It widens a chunk of tokens into scratch
memory, and takes each tile of the state through them in L1, at three vector operations an element,
or four with the delta rule's correction. A lone token updates the pool in place if its layout
allows. Either way the state is read from memory once and written once.
"""

from collections.abc import Iterator
from typing import Generic, NamedTuple

from infini import jit
from infini.backends.cpu.drivers.generics import IntT, TensorT
from infini.backends.cpu.drivers.program import BYTES_PER_NANOSECOND, FLOPS_PER_NANOSECOND, Program
from infini.backends.cpu.kernels.recurrent import ragged, tiles
from infini.backends.cpu.kernels.recurrent.rules import DeltaRule, Gates, Rule, Scan
from infini.core.tensor import Number, Tensor
from infini.jit import Array, Span, Struct, Value

_CHUNK = 16
_TASKS_PER_THREAD = 4


class _Heads(Struct, Generic[TensorT]):
    """The tokens of a call, as `[tokens, heads, size]`."""

    keys: TensorT
    queries: TensorT
    values: TensorT
    out: TensorT


class _Split(Struct, Generic[IntT]):
    """Each head is split into `parts` tasks of `columns` columns."""

    parts: IntT
    columns: IntT
    prefetched: IntT
    """The number of tasks whose state the preceding task may prefetch: either all of them or 0."""


def run(
    program: Program,
    rule: DeltaRule[Tensor, Number] | Scan[Tensor, Number],
    keys: Tensor,
    queries: Tensor,
    values: Tensor,
    state: Tensor,
    table: Tensor,
    out: Tensor,
) -> None:
    """Plans the recurrence. `state` is `[slots, heads, V, K]`, and `table` is the table of
    sequences from `ragged`."""
    (tokens, heads, size), key_size, sequences = values.shape, keys.shape[2], table.shape[0]
    dtype, width = state.dtype, tiles.tile_width(program.target, state.dtype)
    # In a batch with prompts, one sequence may be nearly all of the work.
    busy = heads * (sequences if tokens <= 2 * sequences else 1)
    wanted = jit.ceil_div(_TASKS_PER_THREAD * program.threads, busy)
    columns = max(jit.ceil_div(size, width) // wanted, 1) * width
    parts = jit.ceil_div(size, columns)
    tasks = sequences * heads * parts
    steps = state.strides[2:]
    is_dense = steps == (key_size, 1) or (steps == (1, size) and parts == 1)
    # With few tasks, the next one is likely to be another thread's.
    looks_ahead = is_dense and tasks >= _TASKS_PER_THREAD * program.threads
    split = _Split(parts, columns, tasks if looks_ahead else 0)

    padded_key_size = jit.ceil_div(key_size, width) * width
    # The extra row is there because the last token's pass also computes `key @ S` for the key after
    # it. That result is never used.
    widths = (padded_key_size, padded_key_size, columns, columns)
    chunk = _Heads(*(program.thread_buffer(dtype, (_CHUNK + 1, each)) for each in widths))
    held = program.thread_buffer(dtype, (columns // width, key_size, width))
    moved, flops = 2 * min(sequences, tokens) * dtype.size, 7 * tokens
    cost = heads * size * key_size * (moved / BYTES_PER_NANOSECOND + flops / FLOPS_PER_NANOSECOND)
    arguments = rule, _Heads(keys, queries, values, out), state.transpose(2, 3), table, split
    program.run(_recurrence, tasks, *arguments, chunk, held, cost=cost, flush_denormals=True)


class _Place(NamedTuple):
    sequence: ragged.Entry
    head: Value
    column: Value


def _place_of(task: Value, table: Array, heads: jit.Index, split: _Split[Value]) -> _Place:
    pair = task // split.parts
    sequence = ragged.entry(table, jit.minimum(pair // heads, table.shape[0] - 1))
    return _Place(sequence, pair % heads, task % split.parts * split.columns)


def _block(state: Array, slot: Value, place: _Place) -> Array:
    return state.at(slot, place.head).shifted(0, place.column)


@jit.kernel
def _recurrence(
    task: Value,
    rule: Rule,
    tokens: _Heads[Array],
    state: Array,
    table: Array,
    split: _Split[Value],
    chunk: _Heads[Array],
    held: Array,
) -> None:
    _, heads, key_size, size = state.shape
    lanes, width = jit.lanes_of(state.dtype), tiles.tile_width(jit.target(), state.dtype)
    sequence, head, column = place = _place_of(task, table, heads, split)
    count, length = jit.minimum(split.columns, size - column), sequence.stop - sequence.start
    out = tokens.out.shifted(0, head, column)
    out = out.restrided(out.shape[::2], out.strides[::2])
    ragged.zero_padding(sequence, out, count)

    block = _block(state, sequence.slot, place)
    following = _place_of(task + 1, table, heads, split)
    looks_ahead = (
        (task + 1 < split.prefetched) & (following.sequence.source >= 0) & (length <= _CHUNK)
    )
    # When there is nothing to prefetch, the prefetches target this task's own block, so they
    # disturb no other thread.
    following = _place_of(task + jit.index(looks_ahead), table, heads, split)
    next_block = _block(state, following.sequence.source, following)
    ahead = tiles.Lookahead(next_block, looks_ahead, length + 2, fewest=3)
    gates = jit.scratch(state.dtype, len(Gates._fields), _CHUNK)

    for first in jit.loop(sequence.start, sequence.stop, _CHUNK):
        rows = jit.minimum(sequence.stop - first, _CHUNK)
        _widen(rule, tokens, place, first, rows, count, chunk, gates)
        done = jit.Variable(0)
        if wide := tiles.in_place_width(state):
            fits = jit.index(0 if state.has_unit_stride else key_size % lanes).equals(0)
            with jit.when(length.equals(1) & (sequence.source >= 0) & fits):
                done.value = count & -wide
                passes = 1 + rule.recalls
                quicker = tiles.Lookahead(next_block, looks_ahead, passes, passes)
                for start in jit.loop(0, done.value, wide):
                    tile = block.shifted(0, start)
                    _one_token(rule, tile, Span(start, wide), chunk, gates, quicker)

        for start in jit.loop(done.value, count, width):
            # If the sequence fits in one chunk, all its tiles reuse the same scratch memory.
            tile = held.at(jit.select(length > _CHUNK, start // width, 0))
            tile = tile.restrided((key_size, width), (width, 1))
            with jit.when(first.equals(sequence.start)):
                with jit.when(sequence.source >= 0):
                    tiles.copy(block.shifted(0, start), tile, width, count - start, ahead)
                with jit.otherwise():
                    tiles.clear(tile, width)
            for token in _each_token(rule, tile, Span(start, width), rows, chunk, gates, ahead):
                with jit.when(first + token + _CHUNK < sequence.stop):
                    _prefetch(tokens, place, first + token + _CHUNK, Span(start, width))
            with jit.when((first + rows).equals(sequence.stop) & (sequence.slot >= 0)):
                tiles.copy(tile, block.shifted(0, start), width, count - start, ahead)

        for token in jit.loop(rows):
            out_gain = _gates_of(gates, token).out_gain
            for span in jit.spans(count, lanes):
                result, value = chunk.out[token, span] * out_gain, chunk.values[token, span]
                row = first + token
                out[row, span] = rule.finish(result, value, row, head, span.moved(column))


def _group_of(tokens: _Heads[Array], head: Value) -> Value:
    return head // (jit.index(tokens.values.shape[1]) // tokens.keys.shape[1])


def _prefetch(tokens: _Heads[Array], place: _Place, row: Value, span: Span) -> None:
    """Prefetches a tile's part of a row. Rows are too far apart for the hardware prefetcher."""
    for array in (tokens.keys, tokens.queries):
        array.at(row, _group_of(tokens, place.head)).prefetch_span(span)
    for array in (tokens.values, tokens.out):
        array.at(row, place.head).prefetch_span(span.moved(place.column))


def _widen(
    rule: Rule,
    tokens: _Heads[Array],
    place: _Place,
    first: Value,
    rows: Value,
    count: Value,
    chunk: _Heads[Array],
    gates: Array,
) -> None:
    """Fills `chunk` and `gates` from `rows` tokens. Keys are not normalised: the gates do that."""
    dtype, head = gates.dtype, place.head
    lanes, key_size = jit.lanes_of(dtype), tokens.keys.shape[2]
    group = _group_of(tokens, head)
    inputs, squares = jit.scratch(dtype, 2, _CHUNK), jit.scratch(dtype, 2, _CHUNK)
    pairs = (tokens.keys, chunk.keys), (tokens.queries, chunk.queries)
    for token in jit.loop(rows):
        row = first + token
        sums = [jit.Sum(dtype, 1) for _ in pairs]
        for span in jit.spans(key_size, lanes):
            for (source, copy), total in zip(pairs, sums, strict=True):
                copy[token, Span(span.start, lanes)] = vector = source[row, group, span]
                total.add_product(vector, vector)
        for span in jit.spans(count, lanes):
            vector = tokens.values[row, head, span.moved(place.column)]
            chunk.values[token, Span(span.start, lanes)] = vector
        for number, total in enumerate(sums if rule.normalises else ()):
            squares[number, token] = total.total()
        for number, value in enumerate(rule.gate_inputs(row, head)):
            inputs[number, token] = value.to(dtype)
    for start in jit.loop(0, rows, lanes):
        span = Span(start, lanes)
        given = ([array[number, span] for number in range(2)] for array in (inputs, squares))
        for number, gate in enumerate(rule.gates(head, *given)):
            gates[number, span] = gate


def _gates_of(gates: Array, token: jit.Index) -> Gates:
    return Gates(*(gates[number, token] for number in range(len(Gates._fields))))


def _update(value: Value, recalled: Value | None, gates: Gates) -> Value:
    return gates.gain * (
        value if recalled is None else jit.fma(recalled, -gates.recall_gain, value)
    )


def _one_token(
    rule: Rule, tile: Array, span: Span, chunk: _Heads[Array], gates: Array, ahead: tiles.Lookahead
) -> None:
    key, own = chunk.keys.at(0), _gates_of(gates, 0)
    recalled = tiles.recall(tile, span.lanes, key, ahead) if rule.recalls else None
    update = _update(chunk.values[0, span], recalled, own)
    (chunk.out[0, span],) = tiles.advance(
        tile, own.decay, key, update, [chunk.queries.at(0)], ahead
    )


def _each_token(
    rule: Rule,
    tile: Array,
    span: Span,
    rows: Value,
    chunk: _Heads[Array],
    gates: Array,
    ahead: tiles.Lookahead,
) -> Iterator[Value]:
    """Yields each token and applies it to the tile. If the rule needs `key @ S`, the same pass
    computes it for the next key."""
    recalled = None
    if rule.recalls:
        recalled = jit.Variable(tiles.recall(tile, span.lanes, chunk.keys.at(0), None))
    for token in jit.loop(rows):
        yield token
        own = _gates_of(gates, token)
        update = _update(chunk.values[token, span], recalled.value if recalled else None, own)
        probes = [chunk.queries.at(token), *([chunk.keys.at(token + 1)] if recalled else [])]
        results = tiles.advance(tile, own.decay, chunk.keys.at(token), update, probes, ahead)
        chunk.out[token, span] = results[0]
        if recalled:
            recalled.value = results[1]

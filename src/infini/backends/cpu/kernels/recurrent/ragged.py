"""Checks a ragged batch before anything is written, and keeps it as a table of sequences."""

from typing import NamedTuple

from infini import jit
from infini.backends.cpu.drivers.planners import Copies, check_rule
from infini.backends.cpu.drivers.program import Program
from infini.contracts.recurrent import RaggedBatch
from infini.core import dtypes
from infini.jit import Array, Value


class Entry(NamedTuple):
    """A sequence's row of the table."""

    start: Value
    stop: Value
    slot: Value
    """Negative if the sequence has no slot, or no tokens."""
    source: Value
    """The slot, or a negative number if the sequence starts from zeros."""
    padding_stop: Value
    """The rows from `stop` to here get zeros. Only the last sequence has any."""


def entry(table: Array, sequence: Value) -> Entry:
    return Entry(*(table[sequence, field] for field in range(len(Entry._fields))))


def zero_padding(sequence: Entry, out: Array, count: Value) -> None:
    """Clears `count` columns of `out`, `[tokens, columns]`, in the rows after the last sequence."""
    lanes = jit.lanes_of(dtypes.working_float(out.dtype))
    for row in jit.loop(sequence.stop, sequence.padding_stop):
        for span in jit.spans(count, lanes):
            out[row, span] = jit.constant(0, dtypes.working_float(out.dtype))


@check_rule.register
def _check_batch(rule: RaggedBatch, program: Program) -> Copies:
    """Adds a step that checks the batch and builds its table, which the planner gets in place of
    the rule. An empty batch gets one empty sequence."""
    count = rule.state_indices.size
    table = program.buffer(dtypes.int64, (max(count, 1), len(Entry._fields)))
    owners = program.buffer(dtypes.int64, (rule.slots,))
    flags = rule.has_initial_state
    if flags is not None and flags.dtype is dtypes.bool_:
        flags = flags.reinterpret(dtypes.uint8)
    tensors = rule.cu_seqlens, rule.state_indices, flags, table, owners
    program.run(_list_sequences, 1, *tensors, rule.tokens, cost=5 * count)
    return {id(rule): table}


@jit.kernel
def _list_sequences(
    task: Value,
    totals: Array,
    indices: Array,
    flags: Array | None,
    table: Array,
    owners: Array,
    tokens: Value,
) -> None:
    def write(sequence: jit.Index, *fields: jit.Index) -> None:
        for place, field in enumerate(fields):
            table[sequence, place] = jit.index(field)

    count, start = indices.shape[0], jit.Variable(0)
    with jit.when(totals.load_once(0).differs(0)):
        jit.fail()
    write(0, 0, 0, -1, -1, tokens)
    for sequence in jit.loop(count):
        stop, slot = jit.index(totals.load_once(sequence + 1)), indices.load_once(sequence)
        with jit.when(
            (stop < start.value) | (stop > tokens) | (jit.index(slot) >= owners.shape[0])
        ):
            jit.fail()
        slot = jit.select(stop > start.value, jit.index(slot), -1)
        source = slot if flags is None else jit.select(flags[sequence].differs(0), slot, -1)
        padding_stop = jit.select(sequence + 1 < count, stop, tokens)
        write(sequence, start.value, stop, slot, source, padding_stop)
        with jit.when(slot >= 0):
            owners[slot] = sequence
        start.value = stop
    # If two sequences share a slot, the second has overwritten the first as its owner. Only entries
    # that were just written are read, so `owners` needs no clearing.
    for sequence in jit.loop(count):
        slot = entry(table, sequence).slot
        with jit.when(slot >= 0), jit.when(owners[slot].differs(sequence)):
            jit.fail()

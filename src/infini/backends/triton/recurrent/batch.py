"""Finds a sequence's rows and state slot in a ragged batch, safely for any index values.

The rows after the last sequence are treated as one extra sequence, whose output is zeros.
"""

from typing import Any

import triton
import triton.language as tl

from infini.contracts.recurrent import RaggedBatch

VARYING = ("sequences", "tokens", "slots", "totals", "indices", "resumes")


def batch_arguments(batch: RaggedBatch) -> dict[str, Any]:
    return {
        "sequences": batch.state_indices.shape[0],
        "tokens": batch.tokens,
        "slots": batch.slots,
        "totals": batch.cu_seqlens,
        "indices": batch.state_indices,
        "resumes": batch.has_initial_state,
    }


@triton.jit
def rows_of(sequence, sequences, tokens, totals, stride, INDEX: tl.constexpr):
    start = tl.load(totals + sequence * stride).to(tl.int64)
    stop = tl.load(totals + (sequence + 1) * stride, sequence < sequences, other=0).to(tl.int64)
    start = tl.minimum(tl.maximum(start, 0), tokens)
    stop = tl.where(sequence < sequences, tl.minimum(tl.maximum(stop, start), tokens), tokens)
    return start.to(INDEX), stop.to(INDEX)


@triton.jit
def slot_of(
    sequence, slots, height, indices, indices_stride, resumes, resumes_stride, INDEX: tl.constexpr
):
    """Returns the sequence's slot, and how many of the slot's `height` rows to read and to write.

    Each count is `height` or 0. Boolean flags would not work, because the interpreter cannot
    broadcast the result of a comparison.
    """
    slot = tl.load(indices + sequence * indices_stride).to(tl.int64)
    has_slot = (slot >= 0) & (slot < slots)
    written = tl.where(has_slot, height, 0)
    read = written
    if resumes is not None:
        read = tl.where(tl.load(resumes + sequence * resumes_stride) != 0, written, 0)
    return tl.where(has_slot, slot, 0).to(INDEX), read, written

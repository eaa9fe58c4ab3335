"""The mask among new (draft) tokens, which the attention kernel reads as 16-bit words."""

import triton
import triton.language as tl

from infini.backends.triton.language import kernel, this_task
from infini.backends.triton.mapping import as_bits
from infini.backends.triton.program import Program
from infini.core import dtypes
from infini.core.integers import ceil_div
from infini.core.tensor import Tensor

_WORDS = 64


def packed_mask(program: Program, mask: Tensor) -> Tensor:
    """Returns the mask as `[tokens, words]` of int16, with the sequences packed end to end."""
    mask = as_bits(mask.select(0, 0))
    if mask.dtype is dtypes.int16:
        return mask
    tokens, columns = mask.shape
    words = ceil_div(columns, 16)
    out = program.buffer(dtypes.int16, (tokens, words))
    program.launch(
        _pack,
        ceil_div(out.size, _WORDS),
        mask=mask,
        out=out,
        count=out.size,
        words=words,
        columns=columns,
        WORDS=_WORDS,
    )
    return out


# fmt: off
@kernel("count", "words", "columns", "mask", "mask_stride0")
def _pack(
    first_task, count, words, columns, mask, mask_stride0, mask_stride1, out,
    WORDS: tl.constexpr, INDEX: tl.constexpr,
):
    word = this_task(first_task, INDEX) * WORDS + tl.arange(0, WORDS)
    bit = tl.arange(0, 16)[None, :]
    column = (word % words * 16)[:, None] + bit
    entries = mask + (word // words * mask_stride0)[:, None] + column * mask_stride1
    is_seen = tl.load(entries, (word < count)[:, None] & (column < columns), other=1) != 0
    tl.store(out + word, tl.sum(is_seen.to(tl.int32) << bit, 1).to(tl.int16), word < count)
# fmt: on


@triton.jit
def without_hidden(scores, rows, stride, words, is_row, first, INDEX: tl.constexpr):
    """Returns a block of scores with -inf wherever the mask hides the key.

    `first` is the index of the block's first key among the new tokens, and may be negative. A
    branch, or a load in the shape of the scores, would send the scores through shared memory.
    """
    key = tl.arange(0, scores.shape[1])[None, :]
    bits = tl.zeros(scores.shape, tl.int32)
    low = _word(rows, stride, words, is_row, (first >> 4).to(INDEX))
    for step in tl.static_range((scores.shape[1] + 15) // 16):
        high = _word(rows, stride, words, is_row, (first >> 4).to(INDEX) + (step + 1))
        bits = tl.where(key >> 4 == step, ((low | high << 16) >> (first & 15))[:, None], bits)
        low = high
    return tl.where((bits >> (key & 15)) & 1 == 0, float("-inf"), scores)


@triton.jit
def _word(rows, stride, words, is_row, number):
    """Loads word `number` of each mask row. A word outside the mask is all ones, hiding no key."""
    exists = tl.where((number >= 0) & (number < words), is_row, False)
    return tl.load(rows + number * stride, exists, other=-1).to(tl.int32) & 0xFFFF

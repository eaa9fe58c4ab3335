"""Matrix products of quantised operands."""

from typing import NamedTuple

import numpy as np

from infini.contracts import checks
from infini.core import dtypes
from infini.core.contract import Contents, Rule, Tolerance, contract
from infini.core.dtypes import DType
from infini.core.tensor import Tensor


@contract(
    "a, b, scale_a, scale_b, bias?, out_dtype: dtype, out",
    tolerance=Tolerance(1e-5, (2e-3, 1e-3), 1e-2),
    tested_dtypes=dtypes.HALVES,
)
def cutlass_scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    out_dtype: DType,
    out: Tensor,
) -> None:
    """`out = (a @ b) * scale_a * scale_b + bias`, for int8 `a` of `[M, K]` and `b` of `[K, N]`.

    Each scale has one element, or else `scale_a` is `[M, 1]` and `scale_b` is `[1, N]`. `bias` is
    `[N]`, and `out` is `[M, N]` in `out_dtype`, any float. A row-major `a` and a column-major `b`
    are the fast layout. For an even `K` below 131072 the sums are exact integers; otherwise they
    may round as float32 does.
    """
    checks.dtype_in(a, (dtypes.int8,))
    checks.same_dtype(a, b)
    checks.floats(scale_a, scale_b, bias)
    if out_dtype not in dtypes.FLOATS:
        checks.refuse("out_dtype", f"one of {list(dtypes.FLOATS)}", out_dtype, TypeError)
    checks.rank(a, 2)
    checks.shape(b, (a.shape[1], None), like=a)
    height, width = a.shape[0], b.shape[1]
    for scale, shape in ((scale_a, (height, 1)), (scale_b, (1, width))):
        rule = f"one element or the shape {shape}"
        checks.require(scale.size == 1 or scale.shape == shape, scale.name, rule, scale.shape)
    checks.shape(bias, (width,), like=b)
    checks.output(out, (height, width), out_dtype)


class Routing(NamedTuple):
    """The rule that the blocks of routes from `moe_align_block_size` stay within their tables and
    name no route twice. Entries that the operator skips may hold anything."""

    sorted_token_ids: Tensor
    expert_ids: Tensor
    length: Tensor
    block_size: int
    routes: int
    experts: int

    def verify(self, contents: Contents) -> None:
        entries, experts = contents.array(self.sorted_token_ids), contents.array(self.expert_ids)
        length = contents.array(self.length).item()
        room = min(entries.size, experts.size * self.block_size)
        if not 0 <= length <= room:
            checks.refuse(self.length.name, f"a value from 0 to {room}", length, IndexError)
        experts = experts[: -(-length // self.block_size)].astype(np.int64)
        if (wrong := experts[(experts < -1) | (experts >= self.experts)]).size:
            rule = f"values at least -1 and less than {self.experts}"
            checks.refuse(self.expert_ids.name, rule, wrong[0], IndexError)

        entries = entries[: experts.size * self.block_size]
        blocks = np.arange(entries.size) // self.block_size
        is_padding = entries >= self.routes
        padding_so_far = np.cumsum(is_padding)
        has_ended = padding_so_far > (padding_so_far - is_padding)[blocks * self.block_size]
        routes, counts = np.unique(entries[~has_ended & (experts[blocks] >= 0)], return_counts=True)
        name = self.sorted_token_ids.name
        if routes.size and routes[0] < 0:
            checks.refuse(name, "values at least 0", routes[0], IndexError)
        if (repeated := routes[counts > 1]).size:
            checks.refuse(name, "each route once at most", f"{repeated[0]} again")


@contract(
    "input, b_qweight, b_scales, b_qzeros?, topk_weights?, sorted_token_ids, expert_ids, "
    "num_tokens_post_pad, top_k: int, block_size_m: int, block_size_n: int, block_size_k: int, "
    "bit: int, output: out",
    tolerance=Tolerance(1e-4, (2e-3, 1e-3), (1.5e-2, 1e-2)),
    tested_dtypes=dtypes.HALVES,
    has_strict_instances=True,
)
def moe_wna16_gemm(
    input: Tensor,
    b_qweight: Tensor,
    b_scales: Tensor,
    b_qzeros: Tensor | None,
    topk_weights: Tensor | None,
    sorted_token_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_post_pad: Tensor,
    top_k: int,
    block_size_m: int,
    block_size_n: int,
    block_size_k: int,
    bit: int,
    output: Tensor,
) -> list[Rule]:
    """Multiplies each token of `input`, `[M, K]`, by the quantised weights of its experts.

    `bit` is 4 or 8, and a byte holds `u = 8 / bit` values, the first in its lowest bits.
    `b_qweight` is uint8 `[E, N, K / u]`, `b_scales` is `[E, N, G]`, and `b_qzeros` is uint8
    `[E, N / u, G]`, packed along `N`. A weight is `(q - zero) * scale`, with the zero and scale of
    its group of `K / G` values, a multiple of `32 / bit`. The default zero is `2 ** (bit - 1)`.

    The routing tensors are those of `moe_align_block_size` for `block_size_m`. For route `r` in a
    block of expert `e`, row `r` of `output`, `[M, top_k, N]`, is `W[e] @ input[r // top_k]`, times
    element `r` of `topk_weights`, `[M, top_k]`. Skipped are blocks that start at or after
    `num_tokens_post_pad`, blocks of expert -1, and a block's entries from the first that is
    `M * top_k` or more. Rows that no route reaches become 0.

    `block_size_n` and `block_size_k` are hints that do not change the result. A row with an
    infinite input may give NaN in place of an infinity.
    """
    checks.floats(input, topk_weights)
    checks.same_dtype(input, b_scales)
    checks.dtype_in(b_qweight, (dtypes.uint8,))
    checks.same_dtype(b_qweight, b_qzeros)
    checks.one_of("bit", bit, (4, 8))
    names = "top_k", "block_size_m", "block_size_n", "block_size_k"
    for name, size in zip(names, (top_k, block_size_m, block_size_n, block_size_k), strict=True):
        checks.require(0 < size < 2**31, name, f"to be from 1 to {2**31 - 1}", size)

    checks.rank(input, 2)
    (tokens, depth), per_byte, per_word = input.shape, 8 // bit, 32 // bit
    rule = f"a last axis that is a positive multiple of {per_word}"
    checks.require(depth and depth % per_word == 0, "input", rule, input.shape)
    checks.shape(b_qweight, (None, None, depth // per_byte), like=input)
    experts, width = b_qweight.shape[:2]
    checks.shape(b_scales, (experts, width, None), like=b_qweight)
    groups = b_scales.shape[2]
    rule = f"a last axis that cuts {depth} values into equal groups of a multiple of {per_word}"
    checks.require(groups and depth % (groups * per_word) == 0, "b_scales", rule, b_scales.shape)
    checks.shape(b_qzeros, (experts, -(-width // per_byte), groups), like=b_scales)
    checks.shape(topk_weights, (tokens, top_k))
    checks.output(output, (tokens, top_k, width), input.dtype)

    tables = sorted_token_ids, expert_ids, num_tokens_post_pad
    for table in tables:
        checks.dtype_in(table, dtypes.INDICES)
        checks.rank(table, 1)
    checks.shape(num_tokens_post_pad, (1,))
    return [Routing(*tables, block_size_m, tokens * top_k, experts)]

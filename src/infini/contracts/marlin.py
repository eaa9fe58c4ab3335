"""Quantised weights in the layout of the Marlin kernels, and the product that reads them."""

from collections.abc import Iterator
from typing import NamedTuple

from infini.contracts import checks
from infini.core import dtypes
from infini.core.contract import Rule, Tolerance, contract
from infini.core.dtypes import DType, float16, float32, int32
from infini.core.tensor import Tensor

BLOCK_VALUES = 1024
AWQ_FIELDS = {4: (0, 4, 1, 5, 2, 6, 3, 7), 8: (0, 2, 1, 3)}
"""For each bit width, the field of an AWQ word that holds each of the word's columns."""

ORDERS = {
    (4, False): (0, 2, 4, 6, 1, 3, 5, 7),
    (8, False): (0, 2, 1, 3, 4, 6, 5, 7),
    (4, True): (0, 4, 1, 5, 2, 6, 3, 7),
    (8, True): (0, 1, 2, 3, 4, 5, 6, 7),
}


class Block(NamedTuple):
    """The shape and order of the blocks that a matrix is cut into."""

    bits: int
    is_a_8bit: bool

    @property
    def rows(self) -> int:
        return 32 if self.is_a_8bit else 16

    @property
    def columns(self) -> int:
        return BLOCK_VALUES // self.rows

    def source(self, number: int) -> tuple[int, int]:
        """Returns the row and column from which value `number` of the block is taken."""
        a, b, m = number // 32, number // 8 % 4, ORDERS[self][number % 8]
        if self.is_a_8bit:
            return 4 * (a % 4) + m % 4 + 16 * (m // 4), a // 4 + 8 * b
        return 2 * (a % 4) + m % 2 + 8 * (m // 2 % 2), a // 4 + 8 * (m // 4) + 16 * b


def _check_layout(size_k: int, size_n: int, block: Block) -> tuple[int, int]:
    """Checks the sizes, and returns the shape of the matrix in Marlin layout."""
    for name, size, multiple in (("size_k", size_k, block.rows), ("size_n", size_n, 64)):
        rule = f"to be a multiple of {multiple} that is not negative"
        checks.require(size >= 0 and size % multiple == 0, name, rule, size)
    return size_k // 16, size_n * block.bits // 2


def _check_tensor(tensor: Tensor | None, dtype: DType, *shape: int | None) -> None:
    if tensor is not None:
        checks.dtype_in(tensor, (dtype,))
        checks.shape(tensor, shape)


@contract(
    "b_q_weight, perm, size_k: int, size_n: int, num_bits: int, is_a_8bit: bool = False, out",
    tested_dtypes=(int32,),
    has_strict_instances=True,
)
def gptq_marlin_repack(
    b_q_weight: Tensor,
    perm: Tensor,
    size_k: int,
    size_n: int,
    num_bits: int,
    is_a_8bit: bool,
    out: Tensor,
) -> Iterator[Rule]:
    """Rearranges a GPTQ matrix `Q`, `[K, N]`, of 4-bit or 8-bit values into the Marlin layout.

    An int32 word holds `P = 32 / num_bits` values, the first in its lowest bits. `b_q_weight` is
    `[K / P, N]`, and `Q[i, n]` is value `i % P` of its word `[i // P, n]`. `perm` is empty, or is
    `[K]` and replaces row `i` by row `perm[i]`, which `is_a_8bit` does not allow.

    `out`, `[K / 16, 16 * N / P]`, is one stream of values. It holds the blocks of `Q` in row-major
    order, each 16 x 64, or 32 x 32 with `is_a_8bit`. `K` is a multiple of a block's rows, and `N`
    of 64. Value `32 * a + 8 * b + c` of a block (`b < 4`, `c < 8`), with `m = order[c]`, is from

    - row `2 * (a % 4) + m % 2 + 8 * (m // 2 % 2)` and column `a // 4 + 8 * (m // 4) + 16 * b`,
      where `order` is 0 2 4 6 1 3 5 7 for 4 bits and 0 2 1 3 4 6 5 7 for 8;
    - with `is_a_8bit`, row `4 * (a % 4) + m % 4 + 16 * (m // 4)` and column `a // 4 + 8 * b`,
      where `order` is 0 4 1 5 2 6 3 7 for 4 bits and 0 to 7 for 8.
    """
    checks.one_of("num_bits", num_bits, (4, 8))
    shape = _check_layout(size_k, size_n, Block(num_bits, is_a_8bit))
    _check_tensor(b_q_weight, int32, size_k * num_bits // 32, size_n)
    checks.dtype_in(perm, dtypes.INDICES)
    if perm.size:
        checks.require(not is_a_8bit, "perm", "to be empty with `is_a_8bit`", f"shape {perm.shape}")
        checks.shape(perm, (size_k,))
        yield checks.indices(perm, size_k)
    checks.output(out, shape, int32)


@contract(
    "b_q_weight, size_k: int, size_n: int, num_bits: int, is_a_8bit: bool = False, out",
    tested_dtypes=(int32,),
    has_strict_instances=True,
)
def awq_marlin_repack(
    b_q_weight: Tensor, size_k: int, size_n: int, num_bits: int, is_a_8bit: bool, out: Tensor
) -> None:
    """Rearranges an AWQ matrix `Q`, `[K, N]`, into the layout that `gptq_marlin_repack` describes.

    `b_q_weight` is int32, `[K, N / P]`, and `Q[i, n]` is value `f[n % P]` of its word
    `[i, n // P]`, where `f` is 0 4 1 5 2 6 3 7 for 4 bits and 0 2 1 3 for 8.
    """
    checks.one_of("num_bits", num_bits, (4, 8))
    shape = _check_layout(size_k, size_n, Block(num_bits, is_a_8bit))
    _check_tensor(b_q_weight, int32, size_k, size_n * num_bits // 32)
    checks.output(out, shape, int32)


class _WeightType(NamedTuple):
    bits: int
    has_zero_points: bool = False


# The keys are vLLM's ids for its scalar types, as passed in `b_type_id`.
_WEIGHT_TYPES = {
    1125899907892224: _WeightType(4),
    1125899906843648: _WeightType(4, has_zero_points=True),
    1125899906908928: _WeightType(4),
    562949953487106: _WeightType(4),
    1125899923621888: _WeightType(8),
    1125899906844672: _WeightType(8, has_zero_points=True),
    1125899906909952: _WeightType(8),
    2814749767172868: _WeightType(8),
}


def _check_presence(name: str, tensor: Tensor | None, is_wanted: bool, reason: str) -> None:
    rule = f"to be {'passed' if is_wanted else 'None'} {reason}"
    checks.require((tensor is not None) == is_wanted, name, rule, tensor)


def _check_row_order(g_idx: Tensor | None, perm: Tensor | None, size_k: int) -> bool:
    """Checks `g_idx` and `perm`, and returns whether they reorder the rows."""
    _check_presence("perm_or_none", perm, g_idx is not None, "like `g_idx_or_none`")
    if g_idx is None or perm is None:
        return False
    is_right = g_idx.shape[-1:] in ((size_k,), (0,))
    checks.require(is_right, g_idx.name, f"a last axis of {size_k} or 0", f"shape {g_idx.shape}")
    checks.dtype_in(g_idx, (int32,))
    _check_tensor(perm, int32, *[None] * (perm.rank - 1), g_idx.shape[-1])
    return g_idx.shape[-1] > 0


@contract(
    "a, b_q_weight, b_bias_or_none?, b_scales, a_scales?, global_scale?, b_zeros_or_none?, "
    "g_idx_or_none?, perm_or_none?, workspace: inout, sorted_token_ids, expert_ids, "
    "num_tokens_past_padded, topk_weights, moe_block_size: int, top_k: int, "
    "mul_topk_weights: bool, b_type_id: int, size_m: int, size_n: int, size_k: int, "
    "is_full_k: bool, use_atomic_add: bool, use_fp32_reduce: bool, is_zp_float: bool, "
    "thread_k: int = -1, thread_n: int = -1, blocks_per_sm: int = -1, out",
    tolerance=Tolerance(float16=2e-2, bfloat16=5e-2),
    tested_dtypes=dtypes.HALVES,
    has_strict_instances=True,
)
def moe_wna16_marlin_gemm(
    a: Tensor,
    b_q_weight: Tensor,
    b_bias_or_none: Tensor | None,
    b_scales: Tensor,
    a_scales: Tensor | None,
    global_scale: Tensor | None,
    b_zeros_or_none: Tensor | None,
    g_idx_or_none: Tensor | None,
    perm_or_none: Tensor | None,
    workspace: Tensor,
    sorted_token_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_past_padded: Tensor,
    topk_weights: Tensor,
    moe_block_size: int,
    top_k: int,
    mul_topk_weights: bool,
    b_type_id: int,
    size_m: int,
    size_n: int,
    size_k: int,
    is_full_k: bool,
    is_zp_float: bool,
    thread_k: int,
    thread_n: int,
    blocks_per_sm: int,
    out: Tensor,
) -> None:
    """vLLM's operator of this name, which defines the numerics and the order of the scales, zero
    points and bias. It exists only where vLLM is linked.

    For route `r` of expert `e`, `out[r] = a[r // top_k] @ W[e] + bias[e]`, times `topk_weights[r]`
    if `mul_topk_weights`. The routes come from `moe_align_block_size` with `moe_block_size`.

    `a`, `[M, K]`, is float16, bfloat16, or int8 with float32 `a_scales`, `[M, 1]`. `b_q_weight`
    holds `E` matrices in the layout of `gptq_marlin_repack`. `b_scales`, `[E, G, N]`, the bias,
    `[E, N]`, and `out`, `[M * top_k, N]`, share a 16-bit float dtype, which is that of a float `a`.

    | `b_type_id`, 4 bits | `b_type_id`, 8 bits | Values |
    | --- | --- | --- |
    | 1125899907892224 | 1125899923621888 | unsigned, offset by 8 or 128 |
    | 1125899906843648 | 1125899906844672 | unsigned, with zero points |
    | 1125899906908928 | 1125899906909952 | signed |
    | 562949953487106 | 2814749767172868 | e2m1 or e4m3fn |

    Zero points are packed in int32, `[E, G, N / P]`, or are float16, `[E, G, N]`, if `is_zp_float`.
    `g_idx_or_none` and `perm_or_none` come together, with a last axis of `K` or 0. `workspace` is
    int32 scratch memory. The last three integers tune speed, and -1 leaves the choice to vLLM.
    """
    checks.one_of("b_type_id", b_type_id, _WEIGHT_TYPES)
    bits, has_zero_points = _WEIGHT_TYPES[b_type_id]
    checks.dtype_in(a, (*dtypes.HALVES, dtypes.int8))
    checks.shape(a, (size_m, size_k))
    _check_presence("a_scales", a_scales, not a.dtype.is_float, f"when `a` is {a.dtype}")
    _check_tensor(a_scales, float32, size_m, 1)
    _check_tensor(b_q_weight, int32, None, *_check_layout(size_k, size_n, Block(bits, False)))

    experts, dtype = b_q_weight.shape[0], b_scales.dtype
    checks.dtype_in(b_scales, (a.dtype,) if a.dtype.is_float else dtypes.HALVES)
    checks.shape(b_scales, (experts, None, size_n))
    _check_tensor(b_bias_or_none, dtype, experts, size_n)
    checks.floats(global_scale)
    groups = b_scales.shape[1]
    # A shard of reordered rows has the whole matrix's scales, so `groups` need not divide `size_k`.
    is_shard = _check_row_order(g_idx_or_none, perm_or_none, size_k) and not is_full_k
    rule = f"a number of groups that divides `size_k`, {size_k}"
    checks.require(groups and (is_shard or size_k % groups == 0), "b_scales", rule, groups)

    _check_presence("b_zeros_or_none", b_zeros_or_none, has_zero_points, "for this `b_type_id`")
    if has_zero_points and is_zp_float:
        checks.dtype_in(b_scales, (float16,))
        _check_tensor(b_zeros_or_none, float16, experts, groups, size_n)
    else:
        _check_tensor(b_zeros_or_none, int32, experts, groups, size_n * bits // 32)

    for vector in (workspace, sorted_token_ids, expert_ids):
        _check_tensor(vector, int32, None)
    checks.require(workspace.size, "workspace", "at least one element", "none")
    checks.dtype_in(num_tokens_past_padded, (int32,))
    checks.dtype_in(topk_weights, (float32,) if mul_topk_weights else (float32, *dtypes.HALVES))
    checks.one_of("moe_block_size", moe_block_size, (8, 16, 32, 48, 64))
    checks.require(top_k >= 1, "top_k", "to be at least 1", top_k)
    for tensor, size in ((num_tokens_past_padded, 1), (topk_weights, size_m * top_k)):
        checks.require(tensor.size == size, tensor.name, f"a size of {size}", tensor.size)
    tuning = {"thread_k": thread_k, "thread_n": thread_n, "blocks_per_sm": blocks_per_sm}
    for name, value in tuning.items():
        checks.require(value >= -1, name, "to be at least -1", value)
    checks.output(out, (size_m * top_k, size_n), dtype)

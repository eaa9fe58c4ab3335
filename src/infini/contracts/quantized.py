"""Matrix products of quantised operands."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from infini.contracts import checks
from infini.core import dtypes
from infini.core.contract import Contents, Rule, Tolerance, contract
from infini.core.dtypes import DType
from infini.core.samples import Array, Case, Draw, Vary, Workload, varies
from infini.core.tensor import Tensor


@contract(
    "a, b, scale_a, scale_b, bias?, out_dtype: dtype, out",
    tolerance=Tolerance(1e-5, 1e-2, 1e-2),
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


def _scaled_arguments(draw: Draw, height: int, width: int, depth: int) -> dict[str, Any]:
    def scales(*shape: int) -> Array:
        values = (0.5 + draw.random.random(shape)) / (74 * max(depth, 1) ** 0.25)
        return draw.array(values, dtypes.float32)

    return {
        "a": draw.normal(height, depth, dtype=dtypes.int8),
        "b": draw.normal(width, depth, dtype=dtypes.int8).T,
        "scale_a": scales(height, 1),
        "scale_b": scales(1, width),
        "bias": draw.normal(width),
        "out_dtype": draw.dtype,
    }


@cutlass_scaled_mm.cases
def _scaled_cases(draw: Draw) -> Iterator[Case]:
    for sizes in ((1, 48, 64), (3, 21, 150), (0, 16, 16), (33, 80, 1040)):
        yield Case(str(sizes), _scaled_arguments(draw, *sizes))
    scales = {name: draw.array([0.004], dtypes.float32) for name in ("scale_a", "scale_b")}
    yield Case("one scale each", {**_scaled_arguments(draw, 2, 32, 48), **scales, "bias": None})


@cutlass_scaled_mm.workloads
def _scaled_workloads(draw: Draw) -> Iterator[Workload]:
    sizes = [(rows, 4096, 4096) for rows in (1, 16, 128, 512)]
    for rows, width, depth in [*sizes, (77, 3420, 1280)]:
        make = functools.partial(_scaled_arguments, draw, rows, width, depth)
        yield Workload(f"{rows} x {width} x {depth}", make, 2 * rows * width * depth, cold=("b",))


class Routing(NamedTuple):
    """The rule that blocks of routes, as `moe_align_block_size` makes them, stay within their
    tables and name no route twice. What an operator skips may hold anything."""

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
    tolerance=Tolerance(1e-4, 2e-2, 5e-2),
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


def _routing_arguments(draw: Draw, choices: Array, experts: int, size: int) -> dict[str, Any]:
    entries = np.full(choices.size + experts * (size - 1), choices.size)
    owners, length = np.full(-(-entries.size // size), -1), 0
    for expert in range(experts):
        routes = np.flatnonzero(choices == expert)
        blocks = -(-routes.size // size)
        entries[length : length + routes.size] = routes
        owners[length // size :][:blocks] = expert
        length += blocks * size
    return {
        "sorted_token_ids": draw.array(entries, dtypes.int32),
        "expert_ids": draw.array(owners, dtypes.int32),
        "num_tokens_post_pad": draw.array([length], dtypes.int32),
    }


def _expert_arguments(
    draw: Draw,
    tokens: int,
    top_k: int,
    weights: tuple[int, int, int],
    group: int,
    bit: int = 4,
    is_symmetric: bool = False,
    block_size: int = 16,
) -> dict[str, Any]:
    (experts, width, depth), per_byte = weights, 8 // bit
    choices = draw.random.random((tokens, experts)).argsort()[:, :top_k]
    scales = (0.5 + draw.random.random((experts, width, depth // group))) / 2**bit / depth**0.5
    zeros = draw.normal(experts, -(-width // per_byte), depth // group, dtype=dtypes.uint8)
    return {
        "input": draw.normal(tokens, depth, scale=3),
        "b_qweight": draw.normal(experts, width, depth // per_byte, dtype=dtypes.uint8),
        "b_scales": draw.array(scales),
        "b_qzeros": None if is_symmetric else zeros,
        "topk_weights": None if is_symmetric else draw.uniform(tokens, top_k, dtype=dtypes.float32),
        **_routing_arguments(draw, choices, experts, block_size),
        "top_k": top_k,
        "block_size_m": block_size,
        "block_size_n": 128,
        "block_size_k": group,
        "bit": bit,
    }


@moe_wna16_gemm.cases
def _expert_cases(draw: Draw) -> Iterator[Case]:
    yield Case("no token", _expert_arguments(draw, 0, 2, (4, 8, 128), 128))
    yield Case("one token", _expert_arguments(draw, 1, 2, (4, 136, 384), 128))
    yield Case("8 bits", _expert_arguments(draw, 3, 2, (3, 20, 192), 64, 8, is_symmetric=True))
    arguments = _expert_arguments(draw, 40, 2, (5, 40, 640), 128)
    arguments["expert_ids"][1] = -1
    yield Case("many tokens, and a block of no expert", arguments)


@varies(moe_wna16_gemm)
def _expert_variation(draw: Vary) -> Case:
    bit, group = draw.option(4, 8), draw.option(8, 24, 32, 128)
    tokens, width, groups = draw.sizes(3, room=8 / group)
    experts, is_symmetric = draw.between(1, 4), draw.option(False, True)
    weights, block_size = (experts, width, max(groups, 1) * group), draw.pick(1, 5, 16, 64)
    arguments = _expert_arguments(
        draw, tokens, draw.between(1, experts), weights, group, bit, is_symmetric, block_size
    )
    owners = arguments["expert_ids"]
    owners[draw.random.random(len(owners)) < 0.1] = -1
    return Case("", arguments)


@moe_wna16_gemm.workloads
def _expert_workloads(draw: Draw) -> Iterator[Workload]:
    dense, sparse = (1, 4096, 4096), (32, 1536, 2048)
    sizes = [(tokens, 1, dense) for tokens in (1, 4, 128)]
    for tokens, top_k, weights in [*sizes, (1, 8, sparse), (16, 8, sparse), (300, 8, sparse)]:
        experts, width, depth = weights
        make = functools.partial(_expert_arguments, draw, tokens, top_k, weights, 128)
        yield Workload(
            f"{tokens} x {width} x {depth}, {top_k} of {experts} experts",
            make,
            flops=2 * tokens * top_k * width * depth,
            moved_bytes=min(tokens * top_k, experts) * width * depth // 2,
            cold=("b_qweight", "b_scales", "b_qzeros"),
        )

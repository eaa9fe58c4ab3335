"""The gated delta rule and Mamba-2's selective scan.

The rows of a head's state are independent. So each program keeps a block of rows in registers while
it loops over a sequence's tokens, and the state is read once and written once.
"""

import math
from typing import Any

import triton
import triton.language as tl

from infini.backends.triton.elementwise import silu
from infini.backends.triton.language import fma, from_bits, kernel, load, store, this_task, widen
from infini.backends.triton.planners import implements
from infini.backends.triton.program import Program, exactly
from infini.backends.triton.recurrent.batch import VARYING, batch_arguments, rows_of, slot_of
from infini.contracts.recurrent import L2_NORM_EPSILON, RaggedBatch
from infini.core.errors import Declined
from infini.core.integers import ceil_div, power_of_two
from infini.core.tensor import Number, Tensor, constant

_BLOCK = 2048
"""The number of state elements that one warp holds.

A sum across warps would cost a barrier per token, so a program has one warp unless a row is longer
than this.
"""
_L2_NORM_EPSILON = tl.constexpr(L2_NORM_EPSILON)


@implements("gated_delta_rule")
def gated_delta_rule(
    program: Program,
    rules: tuple[RaggedBatch],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    scale: Number,
    use_qk_l2norm_in_kernel: bool,
    beta_is_logit: bool,
    out: Tensor,
) -> None:
    _launch(
        program,
        _delta_rule,
        rules[0],
        state,
        groups=k.shape[1],
        q=q,
        k=k,
        v=v,
        g=g,
        beta=beta,
        A_log=A_log,
        dt_bias=dt_bias,
        scale=exactly(scale, state.dtype),
        out=out,
        NORMALIZES=use_qk_l2norm_in_kernel,
        BETA_IS_LOGIT=beta_is_logit,
    )


@implements("selective_scan")
def selective_scan(
    program: Program,
    rules: tuple[RaggedBatch],
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    state: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    dt_softplus: bool,
    dt_min: Number | None,
    dt_max: Number | None,
    out: Tensor,
) -> None:
    _launch(
        program,
        _selective_scan,
        rules[0],
        state,
        groups=B.shape[1],
        x=x,
        dt=dt,
        A=A,
        B=B,
        C=C,
        z=z,
        dt_bias=dt_bias,
        D=D.unsqueeze(1).broadcast_to(x.shape[1:]) if D and D.rank == 1 else D,
        dt_min=exactly(dt_min or constant(-math.inf), state.dtype),
        dt_max=exactly(dt_max or constant(math.inf), state.dtype),
        out=out,
        SOFTPLUS=dt_softplus,
    )


def _launch(
    program: Program, scan: Any, batch: RaggedBatch, state: Tensor, groups: int, **arguments: Any
) -> None:
    _, heads, height, width = state.shape
    columns = power_of_two(width)
    if columns > program.limits.max_row:
        raise Declined(f"a row of the state has {width} elements")
    rows = min(max(_BLOCK // columns, 1), power_of_two(height))
    program.launch(
        scan,
        batch.cu_seqlens.size * heads * ceil_div(height, rows),
        warps=max(columns // _BLOCK, 1),
        fuses=False,
        **batch_arguments(batch),
        **arguments,
        state=state,
        heads=heads,
        heads_per_group=heads // groups,
        height=height,
        width=width,
        ROWS=rows,
        COLUMNS=columns,
    )


# fmt: off
@kernel(*VARYING, "scale", "g", "beta", "A_log", "dt_bias")
def _delta_rule(
    first_task, sequences, tokens, slots, heads, heads_per_group, height, width, scale: tl.int64,
    totals, totals_stride0, indices, indices_stride0, resumes, resumes_stride0,
    state, state_stride0, state_stride1, state_stride2, state_stride3,
    q, q_stride0, q_stride1, q_stride2, k, k_stride0, k_stride1, k_stride2,
    v, v_stride0, v_stride1, v_stride2, out, out_stride0, out_stride1, out_stride2,
    g, g_stride0, g_stride1, beta, beta_stride0, beta_stride1,
    A_log, A_log_stride0, dt_bias, dt_bias_stride0,
    NORMALIZES: tl.constexpr, BETA_IS_LOGIT: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, INDEX: tl.constexpr,
):
    WORK: tl.constexpr = state.dtype.element_ty
    sequence, head, row, column = _locate(first_task, heads, height, ROWS, COLUMNS, INDEX)
    start, stop = rows_of(sequence, sequences, tokens, totals, totals_stride0, INDEX)
    is_row, is_column = row < height, column < width
    outs = out + head * out_stride1 + row * out_stride2
    if sequence == sequences:
        _clear(outs, out_stride0, start, stop, is_row)
    elif start < stop:
        slot, read, written = slot_of(
            sequence, slots, height, indices, indices_stride0, resumes, resumes_stride0, INDEX
        )
        block = state + slot * state_stride0 + head * state_stride1
        block += row * state_stride2 + column * state_stride3
        memory = load(block, (row < read) & is_column)
        queries = q + head // heads_per_group * q_stride1 + column * q_stride2
        keys = k + head // heads_per_group * k_stride1 + column * k_stride2
        values = v + head * v_stride1 + row * v_stride2
        if A_log is not None:
            rate = -tl.exp(_scalar(A_log + head * A_log_stride0, WORK))
        if dt_bias is not None:
            bias = _scalar(dt_bias + head * dt_bias_stride0, WORK)
        for token in range(start, stop):
            query = load(queries + token * q_stride0, is_column)
            key = load(keys + token * k_stride0, is_column)
            value = load(values + token * v_stride0, is_row)
            gate = _scalar(g + token * g_stride0 + head * g_stride1, WORK)
            strength = _scalar(beta + token * beta_stride0 + head * beta_stride1, WORK)
            if NORMALIZES:
                query, key = _normalized(query), _normalized(key)
            if dt_bias is not None:
                gate += bias
            if A_log is not None:
                gate = rate * _softplus(gate)
            if BETA_IS_LOGIT:
                strength = 1 / (1 + tl.exp(-strength))
            memory *= tl.exp(gate)
            error = strength * (value - _times(memory, key, is_column))
            memory = _add_outer(memory, error, key)
            result = _times(memory, query * from_bits(scale, WORK), is_column)
            store(outs + token * out_stride0, result, is_row)
        store(block, memory, (row < written) & is_column)


@kernel(*VARYING, "dt_min", "dt_max", "dt", "A", "dt_bias")
def _selective_scan(
    first_task, sequences, tokens, slots, heads, heads_per_group, height, width,
    dt_min: tl.int64, dt_max: tl.int64,
    totals, totals_stride0, indices, indices_stride0, resumes, resumes_stride0,
    state, state_stride0, state_stride1, state_stride2, state_stride3,
    B, B_stride0, B_stride1, B_stride2, C, C_stride0, C_stride1, C_stride2,
    x, x_stride0, x_stride1, x_stride2, z, z_stride0, z_stride1, z_stride2,
    out, out_stride0, out_stride1, out_stride2, dt, dt_stride0, dt_stride1,
    A, A_stride0, D, D_stride0, D_stride1, dt_bias, dt_bias_stride0,
    SOFTPLUS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, INDEX: tl.constexpr,
):
    WORK: tl.constexpr = state.dtype.element_ty
    sequence, head, row, column = _locate(first_task, heads, height, ROWS, COLUMNS, INDEX)
    start, stop = rows_of(sequence, sequences, tokens, totals, totals_stride0, INDEX)
    is_row, is_column = row < height, column < width
    outs = out + head * out_stride1 + row * out_stride2
    if sequence == sequences:
        _clear(outs, out_stride0, start, stop, is_row)
    elif start < stop:
        slot, read, written = slot_of(
            sequence, slots, height, indices, indices_stride0, resumes, resumes_stride0, INDEX
        )
        block = state + slot * state_stride0 + head * state_stride1
        block += row * state_stride2 + column * state_stride3
        memory = load(block, (row < read) & is_column)
        queries = C + head // heads_per_group * C_stride1 + column * C_stride2
        keys = B + head // heads_per_group * B_stride1 + column * B_stride2
        values = x + head * x_stride1 + row * x_stride2
        rate = _scalar(A + head * A_stride0, WORK)
        least, most = from_bits(dt_min, WORK), from_bits(dt_max, WORK)
        if D is not None:
            skip = load(D + head * D_stride0 + row * D_stride1, is_row).to(WORK)
        if dt_bias is not None:
            bias = _scalar(dt_bias + head * dt_bias_stride0, WORK)
        for token in range(start, stop):
            query = load(queries + token * C_stride0, is_column)
            key = load(keys + token * B_stride0, is_column)
            value = load(values + token * x_stride0, is_row)
            step = _scalar(dt + token * dt_stride0 + head * dt_stride1, WORK)
            if dt_bias is not None:
                step += bias
            if SOFTPLUS:
                step = _softplus(step)
            step = tl.where(step < least, least, step)
            step = tl.where(step > most, most, step)
            memory = _add_outer(memory * tl.exp(step * rate), step * value, key)
            result = _times(memory, query, is_column)
            if D is not None:
                result = fma(skip, value, result)
            if z is not None:
                gates = z + token * z_stride0 + head * z_stride1 + row * z_stride2
                result *= silu(load(gates, is_row), True)
            store(outs + token * out_stride0, result, is_row)
        store(block, memory, (row < written) & is_column)


@triton.jit
def _locate(
    first_task, heads, height, ROWS: tl.constexpr, COLUMNS: tl.constexpr, INDEX: tl.constexpr
):
    """Returns the program's sequence and head, and the indices of its block of their state."""
    task, blocks = this_task(first_task, INDEX), (height + ROWS - 1) // ROWS
    row = task % blocks * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :].to(INDEX)
    return task // blocks // heads, task // blocks % heads, row, column
# fmt: on


@triton.jit
def _clear(outs, stride, start, stop, mask):
    for token in range(start, stop):
        store(outs + token * stride, tl.zeros(outs.shape, tl.float32), mask)


@triton.jit
def _scalar(pointer, WORK: tl.constexpr):
    return widen(tl.load(pointer)).to(WORK)


@triton.jit
def _times(memory, vector, is_column):
    """Returns the matrix-vector product of `memory` and `vector`, as a column.

    The padding columns are masked, because an infinite update leaves NaN in them.
    """
    return tl.sum(tl.where(is_column, memory * vector, 0), 1)[:, None]


@triton.jit
def _add_outer(memory, left, right):
    return fma(tl.broadcast_to(left, memory.shape), tl.broadcast_to(right, memory.shape), memory)


@triton.jit
def _normalized(vector):
    squares = tl.sum(vector * vector, 1)[:, None]
    return vector * (1 / tl.sqrt(squares + tl.full((), _L2_NORM_EPSILON, vector.dtype)))


@triton.jit
def _softplus(x):
    """Returns `log(1 + exp(x))`.

    The factor `small / (total - 1)` restores the digits of `small` that are lost when 1 is added.
    """
    small = tl.exp(-tl.abs(x))
    total = 1 + small
    return tl.maximum(x, 0) + tl.where(total == 1, small, tl.log(total) * (small / (total - 1)))

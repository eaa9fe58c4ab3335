"""Recurrent layers, computed one sequence and one token at a time.

These formulas wait for the device in order to read the sequences' lengths.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from infini.backends.aten.formulas import formula, widened
from infini.contracts.recurrent import L2_NORM_EPSILON

_SOFTPLUS_THRESHOLD = 40  # From here on softplus is the identity, even in float64.


def _each_sequence(
    advance: Callable[[Tensor, slice], tuple[Tensor, Tensor]],
    like: Tensor,
    state: Tensor,
    cu_seqlens: Tensor,
    state_indices: Tensor,
    has_initial_state: Tensor | None,
) -> Tensor:
    """Runs `advance` on each sequence, updates `state`, and returns all the outputs.

    `advance(state, rows)` returns the outputs of a sequence's rows, and its state after them.
    """
    totals, slots = cu_seqlens.tolist(), state_indices.tolist()
    resumes = [True] * len(slots) if has_initial_state is None else has_initial_state.tolist()
    out = torch.zeros_like(like)
    for start, stop, slot, resume in zip(totals, totals[1:], slots, resumes, strict=False):
        if not 0 <= start < stop <= len(like):
            continue
        has_slot = 0 <= slot < len(state)
        first = state[slot].clone() if has_slot and resume else state.new_zeros(state.shape[1:])
        out[start:stop], last = advance(first.to(like.dtype), slice(start, stop))
        if has_slot:
            state[slot] = last
    return out


def _for_each_head(grouped: Tensor, heads: int) -> Tensor:
    return grouped.repeat_interleave(heads // grouped.shape[1], 1)


@formula()
def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    cu_seqlens: Tensor,
    state_indices: Tensor,
    has_initial_state: Tensor | None,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    scale: float,
    use_qk_l2norm_in_kernel: bool,
    beta_is_logit: bool,
) -> Tensor:
    q, k, v, g, beta = (x.to(state.dtype) for x in (q, k, v, g, beta))
    if use_qk_l2norm_in_kernel:
        q, k = (x * (x.square().sum(-1, keepdim=True) + L2_NORM_EPSILON).rsqrt() for x in (q, k))
    q, k = (_for_each_head(x, v.shape[1]) for x in (q * scale, k))
    if A_log is not None:
        g = g if dt_bias is None else g + dt_bias.to(g.dtype)
        g = -A_log.to(g.dtype).exp() * F.softplus(g, threshold=_SOFTPLUS_THRESHOLD)
    decay, beta = g.exp(), beta.sigmoid() if beta_is_logit else beta

    def advance(memory: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        outputs = []
        for t in range(rows.start, rows.stop):
            memory = memory * decay[t, :, None, None]
            error = v[t] - (memory * k[t, :, None]).sum(-1)
            memory = memory + (beta[t, :, None] * error)[..., None] * k[t, :, None]
            outputs.append((memory * q[t, :, None]).sum(-1))
        return torch.stack(outputs), memory

    return _each_sequence(advance, v, state, cu_seqlens, state_indices, has_initial_state)


@formula()
def selective_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    state: Tensor,
    cu_seqlens: Tensor,
    state_indices: Tensor,
    has_initial_state: Tensor | None,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    dt_softplus: bool,
    dt_min: float | None,
    dt_max: float | None,
) -> Tensor:
    x, dt, A, B, C = (tensor.to(state.dtype) for tensor in (x, dt, A, B, C))
    B, C = (_for_each_head(tensor, x.shape[1]) for tensor in (B, C))
    dt = dt if dt_bias is None else dt + dt_bias.to(dt.dtype)
    dt = F.softplus(dt, threshold=_SOFTPLUS_THRESHOLD) if dt_softplus else dt
    for limit, hold in ((dt_min, torch.maximum), (dt_max, torch.minimum)):
        if limit is not None:
            dt = hold(dt, dt.new_ones(()) * float(limit))
    decay, update = (dt * A).exp(), dt[..., None] * x

    def advance(memory: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        outputs = []
        for t in range(rows.start, rows.stop):
            memory = memory * decay[t, :, None, None] + update[t, ..., None] * B[t, :, None]
            outputs.append((memory * C[t, :, None]).sum(-1))
        y = torch.stack(outputs)
        if D is not None:
            y = y + (D if D.dim() > 1 else D[:, None]).to(y.dtype) * x[rows]
        return y if z is None else y * F.silu(widened(z[rows])), memory

    return _each_sequence(advance, x, state, cu_seqlens, state_indices, has_initial_state)


@formula()
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor,
    cu_seqlens: Tensor,
    state_indices: Tensor,
    has_initial_state: Tensor | None,
    activation: str | None,
) -> Tensor:
    x = widened(x)
    weight, width = weight.to(x.dtype), weight.shape[1]

    def advance(earlier: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        inputs, count = torch.cat([earlier.T, x[rows]]), rows.stop - rows.start
        window = inputs[len(inputs) - count - (width - 1) :]
        y = window[:count] * weight[:, 0]
        for tap in range(1, width):
            y = y + window[tap : tap + count] * weight[:, tap]
        y = y if bias is None else y + bias.to(y.dtype)
        return F.silu(y) if activation else y, inputs[count:].T

    return _each_sequence(advance, x, state, cu_seqlens, state_indices, has_initial_state)


@formula()
def rms_norm_gated(
    x: Tensor,
    weight: Tensor | None,
    z: Tensor,
    eps: float,
    group_size: int | None,
    norm_before_gate: bool,
    activation: str,
) -> Tensor:
    x, gate = widened(x), (torch.sigmoid if activation == "sigmoid" else F.silu)(widened(z))
    x = x if norm_before_gate else x * gate
    sizes = (x.shape[-1] // group_size, group_size) if group_size else (1, x.shape[-1])
    y = F.rms_norm(torch.unflatten(x, -1, sizes), sizes[1:], None, eps).flatten(-2)
    y = y if weight is None else y * weight.to(y.dtype)
    return y * gate if norm_before_gate else y

"""The operators of recurrent layers, which carry a state from token to token."""

import math
from typing import NamedTuple

import numpy as np

from infini.contracts import checks
from infini.core import dtypes
from infini.core.contract import Contents, Rule, Tolerance, contract
from infini.core.tensor import Number, Tensor

L2_NORM_EPSILON = 1e-6
SILU_NAMES = ("silu", "swish")

_TOLERANCE = Tolerance((1e-5, 1e-5), (2e-3, 1e-3), (1.5e-2, 1e-2))
_BATCH = "state: inout, cu_seqlens, state_indices, has_initial_state?"
_RAGGED = """
Sequence `i` has the rows from `cu_seqlens[i]` to `cu_seqlens[i + 1]`. These totals start at 0, and
rows after the last sequence get zeros. Its state is `state[state_indices[i]]`, which is updated in
place. Where `has_initial_state[i]`, a bool or an integer, is 0, the sequence starts from zeros
whatever the slot holds. No `has_initial_state` means that every sequence goes on from its slot.

A sequence with a negative index has no slot: it starts from zeros, and its state is dropped. A
sequence with no tokens leaves its slot alone. Two sequences with tokens may not name one slot.

In slot 0 on CPU, `out` and the state have the same bits whether a sequence comes whole, in chunks
or token by token, and alone or in a batch.
"""


class RaggedBatch(NamedTuple):
    """The rule that the sequences lie within `tokens` rows, and that their state indices are below
    `slots` and not shared."""

    cu_seqlens: Tensor
    state_indices: Tensor
    has_initial_state: Tensor | None
    tokens: int
    slots: int

    def verify(self, contents: Contents) -> None:
        totals = contents.array(self.cu_seqlens).astype(np.int64)
        checks.require(totals[0] == 0, "cu_seqlens", "to start at 0", totals[0])
        checks.IndicesWithin(self.cu_seqlens, 0, self.tokens + 1).verify(contents)
        lengths = np.diff(totals)
        for place in np.flatnonzero(lengths < 0)[:1]:
            got = f"{totals[place]} and then {totals[place + 1]}"
            checks.refuse("cu_seqlens", "values that never decrease", got)
        checks.IndicesWithin(self.state_indices, checks.ANY_NEGATIVE, self.slots).verify(contents)
        indices = contents.array(self.state_indices)
        used, counts = np.unique(indices[(indices >= 0) & (lengths > 0)], return_counts=True)
        for slot in used[counts > 1][:1]:
            rule = "another slot for each sequence with tokens"
            checks.refuse("state_indices", rule, f"{slot} more than once")


def _check_batch(
    rows: Tensor,
    state: Tensor,
    cu_seqlens: Tensor,
    state_indices: Tensor,
    has_initial_state: Tensor | None,
) -> list[Rule]:
    for tensor in (cu_seqlens, state_indices):
        checks.dtype_in(tensor, dtypes.INDICES)
        checks.rank(tensor, 1)
    checks.shape(cu_seqlens, (state_indices.shape[0] + 1,), like=state_indices)
    if has_initial_state is not None:
        checks.dtype_in(has_initial_state, (dtypes.bool_, *dtypes.INDICES))
        checks.shape(has_initial_state, state_indices.shape, like=state_indices)
    tokens, slots = rows.shape[0], state.shape[0]
    return [RaggedBatch(cu_seqlens, state_indices, has_initial_state, tokens, slots)]


def _check_heads(values: Tensor, keys: Tensor, queries: Tensor, state: Tensor) -> None:
    """Checks that `values` is `[tokens, heads, V]`, `keys` and `queries` are `[tokens, groups, K]`,
    and `state` is `[slots, heads, V, K]`."""
    checks.floats(values)
    checks.same_dtype(values, keys, queries)
    checks.rank(values, 3)
    tokens, heads, size = values.shape
    checks.shape(keys, (tokens, None, None), like=values)
    checks.shape(queries, keys.shape, like=keys)
    _, groups, key_size = keys.shape
    rule = f"a size on axis 1 that divides the {heads} heads of `{values.name}`"
    checks.require(groups and heads % groups == 0, keys.name, rule, f"shape {keys.shape}")
    checks.require(key_size, keys.name, "a last axis that is not empty", f"shape {keys.shape}")
    checks.dtype_in(state, (dtypes.working_float(values.dtype),))
    checks.shape(state, (None, heads, size, key_size), like=values)


def _default_scale(q: Tensor) -> float:
    return 1 / math.sqrt(max(q.shape[-1], 1)) if q.rank else 1.0


@contract(
    f"q, k, v, g, beta, {_BATCH}, A_log?, dt_bias?, scale: float?, "
    "use_qk_l2norm_in_kernel: bool = False, beta_is_logit: bool = False, out",
    computed={"scale": _default_scale},
    tolerance=_TOLERANCE,
)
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
    out: Tensor,
) -> list[Rule]:
    """The recurrence of Gated DeltaNet, as in Qwen3.5. For each token and head, in turn,
    `S *= exp(g)`, `S += outer(beta * (v - S @ k), k)` and `out = scale * S @ q`.

    `q` and `k` are `[tokens, key heads, K]`, and `v` and `out` are `[tokens, heads, V]`. Head `h`
    reads key head `h // (heads / key heads)`. `g` and `beta` are `[tokens, heads]`. `state` is
    `[slots, heads, V, K]` as in vLLM, with any strides, and is float32 unless `v` is float64. No
    `scale` means `K ** -0.5`.

    With `A_log`, `g` stands for `-exp(A_log) * softplus(g + dt_bias)`, where both are `[heads]`.
    With `beta_is_logit`, `beta` stands for `sigmoid(beta)`. Each of the four may have any float
    dtype. `use_qk_l2norm_in_kernel` first divides `q` and `k` by `sqrt(sum(x ** 2) + 1e-6)`.
    """
    _check_heads(v, k, q, state)
    checks.floats(g, beta, A_log, dt_bias)
    for tensor in (g, beta):
        checks.shape(tensor, v.shape[:2], like=v)
    for parameter in (A_log, dt_bias):
        checks.shape(parameter, v.shape[1:2], like=v)
    if dt_bias is not None and A_log is None:
        checks.refuse("A_log", "to be given with `dt_bias`", None, TypeError)
    checks.output(out, v.shape, v.dtype)
    return _check_batch(v, state, cu_seqlens, state_indices, has_initial_state)


@contract(
    f"x, dt, A, B, C, {_BATCH}, D?, z?, dt_bias?, dt_softplus: bool = False, "
    "dt_min: float?, dt_max: float?, out",
    tolerance=_TOLERANCE,
)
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
    dt_min: Number | None,
    dt_max: Number | None,
    out: Tensor,
) -> list[Rule]:
    """The recurrence of Mamba-2. For each token and head, in turn,
    `S = exp(dt * A) * S + outer(dt * x, B)` and `out = (S @ C + D * x) * silu(z)`.

    `x`, `z` and `out` are `[tokens, heads, P]`, and `B` and `C` are `[tokens, groups, N]`. Head `h`
    reads group `h // (heads / groups)`. `dt` is `[tokens, heads]`, `A` and `dt_bias` are `[heads]`,
    and `D` is `[heads]` or `[heads, P]`; these four may have any float dtype. `state` is
    `[slots, heads, P, N]`, with any strides, and is float32 unless `x` is float64.

    `dt` first gets `dt_bias` added, then goes through softplus if `dt_softplus`, and is then held
    between `dt_min` and `dt_max`. What is `None` is left out.
    """
    _check_heads(x, B, C, state)
    checks.floats(dt, A, D, dt_bias)
    checks.same_dtype(x, z)
    checks.shape(z, x.shape, like=x)
    checks.shape(dt, x.shape[:2], like=x)
    for parameter in (A, dt_bias):
        checks.shape(parameter, x.shape[1:2], like=x)
    checks.shape(D, x.shape[1:] if D is not None and D.rank > 1 else x.shape[1:2], like=x)
    for limit in (dt_min, dt_max):
        if limit is not None:
            checks.require(limit.is_within(-math.inf), limit.name, "to be a number", limit)
    checks.output(out, x.shape, x.dtype)
    return _check_batch(x, state, cu_seqlens, state_indices, has_initial_state)


@contract(f"x, weight, bias?, {_BATCH}, activation: str?, out", tolerance=_TOLERANCE)
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor,
    cu_seqlens: Tensor,
    state_indices: Tensor,
    has_initial_state: Tensor | None,
    activation: str | None,
    out: Tensor,
) -> list[Rule]:
    """Convolves each channel along its sequence, whose earlier inputs are in the state:
    `out[t] = activation(bias + sum(weight[:, j] * x[t - (width - 1) + j] for j in range(width)))`.

    `x` and `out` are `[tokens, channels]`, and may be one tensor. `weight` is `[channels, width]`
    and `bias` is `[channels]`, of any float dtypes. `activation` is `None`, or `"silu"` or its
    other name `"swish"`.

    `state` is `[slots, channels, length]`, with any strides and a length of `width - 1` or more.
    It holds a sequence's latest inputs, the newest last. It is float32 or of the dtype of `x`, and
    float64 if that is.
    """
    checks.floats(x, weight, bias)
    checks.rank(x, 2)
    channels = x.shape[1]
    checks.shape(weight, (channels, None), like=x)
    width = weight.shape[1]
    checks.require(width, "weight", "a width of 1 or more", f"shape {weight.shape}")
    checks.shape(bias, (channels,), like=x)
    checks.dtype_in(state, list(dict.fromkeys((dtypes.working_float(x.dtype), x.dtype))))
    checks.shape(state, (None, channels, None), like=x)
    rule = f"a length of {width - 1} or more to match `weight`"
    checks.require(state.shape[2] >= width - 1, "state", rule, f"shape {state.shape}")
    checks.one_of("activation", activation, (None, *SILU_NAMES))
    checks.output(out, x.shape, x.dtype)
    return _check_batch(x, state, cu_seqlens, state_indices, has_initial_state)


for _operator in (gated_delta_rule, selective_scan, causal_conv1d):
    _operator.doc += "\n" + _RAGGED.rstrip()


@contract(
    "x, weight?, z, eps: float = 1e-6, group_size: int?, norm_before_gate: bool = True, "
    "activation: str = 'swish', out",
    tolerance=_TOLERANCE,
)
def rms_norm_gated(
    x: Tensor,
    weight: Tensor | None,
    z: Tensor,
    group_size: int | None,
    activation: str,
    out: Tensor,
) -> None:
    """`out = rms_norm(x) * weight * activation(z)` if `norm_before_gate`, as in Qwen3.5, and
    otherwise `out = rms_norm(x * activation(z)) * weight`, as in Mamba-2. It is rounded once.

    Each `group_size` elements of the last axis are normalised on their own, and by default all of
    it. `z` is like `x`. `weight` has the size of the last axis and any float dtype, and no `weight`
    means 1. `activation` is `"swish"`, its other name `"silu"`, or `"sigmoid"`.
    """
    checks.floats(x, weight)
    checks.rank(x, 1, math.inf)
    checks.same_dtype(x, z)
    checks.shape(z, x.shape, like=x)
    checks.shape(weight, x.shape[-1:], like=x)
    if group_size is not None:
        rule = f"to be positive and to divide the last axis of `x`, {x.shape[-1]}"
        checks.require(
            group_size > 0 and x.shape[-1] % group_size == 0, "group_size", rule, group_size
        )
    checks.one_of("activation", activation, (*SILU_NAMES, "sigmoid"))
    checks.output(out, x.shape, x.dtype)

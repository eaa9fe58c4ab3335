"""A recurrent layer between its two projections: a convolution, a recurrence and a gated norm."""

from typing import Any

import numpy as np

from infini import ops
from infini.models.batch import Activations, Batch
from infini.models.config import Config
from infini.models.kv_cache import LayerStates
from infini.models.weights import Array, Recurrent


def recur(
    config: Config, weights: Recurrent, states: LayerStates, batch: Batch, work: Activations
) -> None:
    """Reads `work.projected`, writes `work.recalled`, and advances the sequences' states."""
    run = _delta_rule if config.traits.recurrence == "delta_rule" else _mamba2
    run(config, weights, states, batch, work)


def _delta_rule(
    config: Config, weights: Recurrent, states: LayerStates, batch: Batch, work: Activations
) -> None:
    sizes = config.recurrence
    qkv, gate, beta, dt = _columns(work.projected, sizes.channels, sizes.values, sizes.heads)
    _convolve(qkv, weights, states, batch, out=work.convolved)
    q, k, v = _columns(work.convolved, sizes.keys, sizes.keys)
    out = _heads(work.recalled, sizes.heads)
    ops.gated_delta_rule(
        _heads(q, sizes.key_heads),
        _heads(k, sizes.key_heads),
        _heads(v, sizes.heads),
        dt,
        beta,
        states.recurrent,
        **_sequences(batch),
        A_log=weights.decay,
        dt_bias=weights.dt_bias,
        use_qk_l2norm_in_kernel=True,
        beta_is_logit=True,
        out=out,
    )
    ops.rms_norm_gated(out, weights.norm, z=_heads(gate, sizes.heads), eps=config.eps, out=out)


def _mamba2(
    config: Config, weights: Recurrent, states: LayerStates, batch: Batch, work: Activations
) -> None:
    sizes, out = config.recurrence, work.recalled
    gate, vkq, dt = _columns(work.projected, sizes.values, sizes.channels)
    _convolve(vkq, weights, states, batch, out=work.convolved)
    v, k, q = _columns(work.convolved, sizes.values, sizes.keys)
    ops.selective_scan(
        _heads(v, sizes.heads),
        dt,
        weights.decay,
        _heads(k, sizes.key_heads),
        _heads(q, sizes.key_heads),
        states.recurrent,
        **_sequences(batch),
        D=weights.skip,
        dt_bias=weights.dt_bias,
        dt_softplus=True,
        out=_heads(out, sizes.heads),
    )
    ops.rms_norm_gated(
        out,
        weights.norm,
        z=gate,
        eps=config.eps,
        group_size=sizes.values // sizes.key_heads,
        norm_before_gate=False,
        out=out,
    )


def _convolve(x: Array, weights: Recurrent, states: LayerStates, batch: Batch, out: Array) -> None:
    filters, bias = weights.conv, weights.conv_bias
    ops.causal_conv1d(
        x, filters, bias, states.conv, **_sequences(batch), activation="silu", out=out
    )


def _sequences(batch: Batch) -> dict[str, Any]:
    return {
        "cu_seqlens": batch.query_starts,
        "state_indices": batch.state_indices,
        "has_initial_state": batch.has_initial_state,
    }


def _columns(rows: Array, *widths: int) -> list[Array]:
    """Splits the columns into views of these widths, and a last view of the remaining ones."""
    return np.split(rows, np.cumsum(widths), axis=1)


def _heads(rows: Array, count: int) -> Array:
    return rows.reshape(len(rows), count, -1)

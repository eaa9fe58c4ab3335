"""Replacements for the recurrent layers of Qwen3.5 and Granite 4, and for their gated norms.

The kernels update the states where transformers' cache holds them, in its layouts and dtypes. So
the original code can take over at any token.
"""

# mypy: disable-error-code="no-any-return"
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from infini import ops
from infini.contracts.recurrent import SILU_NAMES
from infini.integrations.acceleration import blocks
from infini.integrations.acceleration.layers import PLAIN
from infini.integrations.acceleration.replacement import (
    REFUSALS,
    Whole,
    apply,
    can_fuse,
    is_inference,
)

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
"""float64 is left out, because transformers then keeps a float32 state and our operators do not."""
_UNUSUAL = ("cache_params", "cu_seq_lens_q", "seq_idx")
"""Keywords that send a call to the original code: the cache's old name, and the bounds of packed
sequences."""


class GatedNorm(Whole):
    """Qwen's gated norm, which normalises first and then applies the gate."""

    operators = ("rms_norm_gated",)

    def run(self, module: Any, hidden_states: Tensor, gate: Any = None) -> Tensor | None:
        weight = module.weight
        if not is_inference(module, hidden_states, gate) or type(weight) not in PLAIN:
            return None
        try:
            return self.normalize(module, hidden_states, weight, gate)
        except REFUSALS:
            return None

    def normalize(self, module: Any, x: Tensor, weight: Tensor, gate: Tensor) -> Tensor | None:
        activation = vars(module).get("activation", "silu")
        return ops.rms_norm_gated(x, weight, gate, module.variance_epsilon, None, True, activation)


class GroupedNorm(GatedNorm):
    """Granite's gated norm, which applies the gate first, and promotes the result's dtype."""

    def normalize(self, module: Any, x: Tensor, weight: Tensor, gate: Tensor) -> Tensor | None:
        if weight.dtype is not x.dtype:
            return None
        size = vars(module).get("group_size")
        return ops.rms_norm_gated(x, weight, gate, module.variance_epsilon, size, False)


def _is_dense(tensor: Any, *dtypes: torch.dtype) -> bool:
    return (
        type(tensor) in PLAIN
        and tensor.is_cpu
        and tensor.dtype in dtypes
        and not (tensor.requires_grad and torch.is_grad_enabled())
    )


def _is_stock(cache: Any, number: int) -> bool:
    """Whether the layer's part of the cache only keeps the latest states."""
    if cache is None:
        return True
    if type(cache).__module__ != "transformers.cache_utils" or number >= len(cache.layers):
        return False
    held = cache.layers[number]
    return (
        (type(held).__module__, type(held).__name__)
        == ("transformers.cache_utils", "LinearAttentionLayer")
        and "cumulative_length_linear" in vars(held)
        and not held.record_past  # Assisted generation keeps older states, to go back to.
    )


class _Step:
    """One call of a layer: its sequences as a ragged batch, and their states."""

    window: Any
    """The convolution's latest inputs."""
    state: Any

    def __init__(
        self, module: Any, x: Tensor, mask: Tensor | None, cache: Any, shape: tuple[int, ...]
    ) -> None:
        """`shape` is that of one sequence's recurrent state."""
        self._module, self._cache, self._dtype = module, cache, x.dtype
        self._mask = None if mask is None else mask[:, :, None].to(x.dtype)
        self._apply = apply if can_fuse(x) else torch.nn.Module.__call__
        self.batch, self.length, _ = x.shape
        self.window = self.state = None
        if cache is not None:
            self.window = cache.get_conv_state(module.layer_idx)
            self.state = cache.get_recurrent_state(module.layer_idx)
        self.resumes = self.window is not None
        channels, _, width = module.conv1d.weight.shape
        self._shapes = (self.batch, channels, width), (self.batch, *shape)
        if not self.resumes:
            self.window = x.new_empty(self._shapes[0])
            self.state = x.new_empty(self._shapes[1], dtype=torch.float32)
        numbers = np.arange(self.batch + 1)
        resumed = None if self.resumes else np.zeros(self.batch, bool)
        self.sequences = numbers * self.length, numbers[:-1], resumed
        """The operators' `cu_seqlens`, `state_indices` and `has_initial_state`."""

    def has_usual_states(self) -> bool:
        are_dense = _is_dense(self.window, self._dtype) and _is_dense(self.state, torch.float32)
        return are_dense and (self.window.shape, self.state.shape) == self._shapes

    def masked(self, x: Tensor) -> Tensor:
        """Sets the padding tokens to zero."""
        if self._mask is None:
            return x
        return ops.mul(x.reshape(self.batch, self.length, -1), self._mask).view(x.shape)

    def project(self, name: str, x: Tensor) -> Tensor:
        return self._apply(self._module._modules[name], x)

    def rows(self, x: Tensor, *names: str) -> list[Tensor] | None:
        """Returns these projections with a row for each token, if the kernels can take them."""
        found = [self.project(name, x) for name in names]
        are_usual = all(_is_dense(each, x.dtype) for each in found)
        return [each.flatten(0, 1) for each in found] if are_usual else None

    def convolve(self, x: Tensor) -> Tensor:
        """Applies the causal convolution and SiLU. This is a step's first change to the cache."""
        module, cache = self._module, self._cache
        weight, bias = module.conv1d.weight, module.conv1d.bias
        out = ops.causal_conv1d(x, weight[:, 0], bias, self.window, *self.sequences, "silu")
        if self.resumes:
            cache.layers[module.layer_idx].cumulative_length_linear.add_(self.length)
        elif cache is not None:
            inputs = x.view(self.batch, self.length, -1).mT
            cache.update_conv_state(inputs, module.layer_idx, conv_kernel_size=weight.shape[2])
        return out

    def keep_state(self) -> None:
        if self._cache is not None and not self.resumes:
            self._cache.update_recurrent_state(self.state, self._module.layer_idx)


class _Mixer(Whole):
    """Projections, a short convolution, a recurrence, a gated norm and a last projection."""

    vectors: ClassVar[tuple[str, ...]] = ("A_log", "dt_bias")
    """The recurrence's parameters."""

    @classmethod
    def objection(cls, module: Any) -> str | None:
        if blocks.cache_keyword(module) != "cache":
            return blocks.UNKNOWN_SIGNATURE
        return None if module.activation in SILU_NAMES else "its activation is not SiLU"

    @classmethod
    def absorbed(cls, module: Any) -> dict[str, tuple[str, ...]]:
        return dict.fromkeys(("conv1d", "act"), ("causal_conv1d",))

    def run(
        self,
        module: Any,
        hidden_states: Tensor,
        cache: Any = None,
        attention_mask: Any = None,
        **others: Any,
    ) -> Tensor | None:
        x, mask, conv = hidden_states, attention_mask, module.conv1d
        if not (is_inference(module, x) and x.ndim == 3 and x.numel() and x.dtype in _FLOATS):
            return None
        if mask is not None and not (is_inference(module, mask) and mask.shape == x.shape[:2]):
            return None
        weights = conv.weight, conv.bias, *(getattr(module, name) for name in self.vectors)
        if not all(each is None or _is_dense(each, *_FLOATS) for each in weights):
            return None
        if any(others.get(name) is not None for name in _UNUSUAL):
            return None
        if not _is_stock(cache, module.layer_idx):
            return None
        step = _Step(module, x, mask, cache, self.state_shape(module))
        mixed = self.mix(module, step.masked(x), step) if step.has_usual_states() else None
        if mixed is None:
            return None
        step.keep_state()
        return step.project("out_proj", mixed.reshape(step.batch, step.length, -1).to(x.dtype))

    def state_shape(self, module: Any) -> tuple[int, ...]:
        raise NotImplementedError

    def mix(self, module: Any, x: Tensor, step: _Step) -> Tensor | None:
        """Returns the norm's output. It returns `None` only before the cache has changed."""
        raise NotImplementedError


class GatedDeltaNet(_Mixer):
    operators = ("causal_conv1d", "gated_delta_rule", "mul")

    def state_shape(self, module: Any) -> tuple[int, ...]:
        return module.num_v_heads, module.head_k_dim, module.head_v_dim

    def inputs(self, module: Any, x: Tensor, step: _Step) -> list[Tensor] | None:
        """Returns the joined q, k and v, the gate, beta's logit and the decay's input."""
        return step.rows(x, "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")

    def mix(self, module: Any, x: Tensor, step: _Step) -> Tensor | None:
        if (inputs := self.inputs(module, x, step)) is None:
            return None
        qkv, z, b, a = inputs
        q, k, v = step.convolve(qkv).split_with_sizes(
            [module.key_dim, module.key_dim, module.value_dim], 1
        )
        tokens, key_size, size = len(qkv), module.head_k_dim, module.head_v_dim
        out = ops.gated_delta_rule(
            q.view(tokens, -1, key_size),
            k.view(tokens, -1, key_size),
            v.view(tokens, -1, size),
            a,
            b,
            step.state.mT,
            *step.sequences,
            A_log=module.A_log,
            dt_bias=module.dt_bias,
            use_qk_l2norm_in_kernel=True,
            beta_is_logit=True,
        )
        return module.norm(out.view(-1, size), z.reshape(-1, size))


class InterleavedDeltaNet(GatedDeltaNet):
    """Qwen3-Next's two projections are ordered by key head."""

    def inputs(self, module: Any, x: Tensor, step: _Step) -> list[Tensor] | None:
        if (rows := step.rows(x, "in_proj_qkvz", "in_proj_ba")) is None:
            return None
        q, k, v, z, b, a = module.fix_query_key_value_ordering(*(each[None] for each in rows))
        return [torch.cat([each[0].flatten(1) for each in (q, k, v)], 1), z, b[0], a[0]]


class Mamba2(_Mixer):
    operators = ("causal_conv1d", "selective_scan", "mul")
    vectors = ("A_log", "dt_bias", "D")

    def state_shape(self, module: Any) -> tuple[int, ...]:
        return module.num_heads, module.head_dim, module.ssm_state_size

    def mix(self, module: Any, x: Tensor, step: _Step) -> Tensor | None:
        if (rows := step.rows(x, "in_proj")) is None:
            return None
        inner, heads, groups = module.intermediate_size, module.num_heads, module.n_groups
        gate, mixed, dt = rows[0].split_with_sizes([inner, module.conv_dim, heads], 1)
        widths = [inner, *[groups * module.ssm_state_size] * 2]
        values, B, C = step.masked(step.convolve(mixed)).split_with_sizes(widths, 1)
        # transformers does not limit the time step of a single token that goes on from a state.
        low, high = (None, None) if step.resumes and step.length == 1 else module.time_step_limit
        tokens = len(dt)
        out = ops.selective_scan(
            values.view(tokens, heads, -1),
            dt,
            -module.A_log.float().exp(),
            B.view(tokens, groups, -1),
            C.view(tokens, groups, -1),
            step.state,
            *step.sequences,
            D=module.D,
            dt_bias=module.dt_bias,
            dt_softplus=True,
            dt_min=low,
            dt_max=high,
        )
        shape = step.batch, step.length, inner
        return module.norm(out.view(shape), gate.view(shape))

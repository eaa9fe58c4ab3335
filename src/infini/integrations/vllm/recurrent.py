"""Recurrent layers and their gated norms. Importing this module registers them with vLLM.

vLLM splits a step into prompts and generated tokens, which have different kernels. Ours take the
whole batch, and update the states in vLLM's blocks.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.custom_op import CustomOp, PluggableLayer
from vllm.model_executor.layers import layernorm
from vllm.model_executor.layers.mamba import mamba_mixer2, short_conv
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

from infini import ops
from infini.integrations.vllm import layers, states
from infini.integrations.vllm.steps import run


def _replaces(cls: Any) -> Any:
    """Registers a layer in place of its last base."""
    original = cls.__bases__[-1]
    registry = CustomOp if issubclass(cls, CustomOp) else PluggableLayer
    registry.register_oot(cls, name=original.__name__)
    cls.name = original.name  # vLLM's `custom_ops` setting refers to a layer by this name.
    return cls


@_replaces
class RMSNormGated(layernorm.RMSNormGated):
    def forward_cpu(self, x: Tensor, z: Tensor | None = None) -> Any:
        if z is None or z.shape != x.shape or z.dtype is not x.dtype:
            return self.forward_native(x, z)
        options = self.eps, self.group_size, self.norm_before_gate, self.activation
        return layers.elementwise(ops.rms_norm_gated, x, self.weight, z, *options)


@_replaces
class Mixer2RMSNormGated(mamba_mixer2.Mixer2RMSNormGated):
    def forward_cpu(self, x: Tensor, gate: Tensor) -> Any:
        is_local = self.n_groups % self.tp_size == 0  # Otherwise a group spans workers.
        if not (self.use_rms_norm and is_local and gate.dtype is x.dtype):
            return self.forward_native(x, gate)
        options = self.variance_epsilon, self.group_size, False
        return layers.elementwise(ops.rms_norm_gated, x, self.weight, gate, *options)


class _Stateful:
    """What the layers share: a short convolution, and states in vLLM's cache."""

    prefix: str
    kv_cache: tuple[Tensor, ...]

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._has_connector = get_current_vllm_config().kv_transfer_config is not None

    def get_attn_backend(self) -> type[states.Backend]:
        return states.Backend

    def get_cache_checkpoint_alignment(self) -> None:
        """Our kernels keep only a chunk's last state, so vLLM ends a chunk where it wants one."""

    def convolution(self) -> Any:
        return self.conv1d  # type: ignore[attr-defined]

    def bind_kv_cache(self, kv_cache: Tensor) -> None:
        """Lays the convolution's weight out as its kernel reads it fastest."""
        super().bind_kv_cache(kv_cache)  # type: ignore[misc]
        self._window = self.kv_cache[0] if is_conv_state_dim_first() else self.kv_cache[0].mT
        self._taps = self.convolution().weight.detach()[:, 0].T.contiguous().T

    def state(self) -> Tensor:
        """Returns the recurrent states with their last two axes swapped in memory, which our kernel
        reads fastest. That is safe because vLLM copies only whole states. With a KV connector they
        keep vLLM's layout, since it may share them with a GPU."""
        pool = self.kv_cache[1]
        if self._has_connector:
            return pool
        return pool.view(*pool.shape[:2], pool.shape[3], pool.shape[2]).mT

    def sequences(self) -> tuple[Tensor, ...] | None:
        """Returns the step's sequences, or `None` while vLLM measures memory and has no cache."""
        batch = (get_forward_context().attn_metadata or {}).get(self.prefix)
        return None if batch is None else batch.sequences

    def convolve(self, x: Tensor, sequences: tuple[Tensor, ...], activation: str | None) -> Tensor:
        inputs = self._taps, self.convolution().bias, self._window, *sequences
        return layers.elementwise(ops.causal_conv1d, x, *inputs, activation)


@_replaces
class ShortConv(_Stateful, short_conv.ShortConv):
    """LFM2's short convolution."""

    def convolution(self) -> Any:
        return self.conv

    def forward(self, hidden_states: Tensor, output: Tensor) -> None:
        before, after, x = self.in_proj(hidden_states)[0].chunk(3, -1)
        x = before * x
        if sequences := self.sequences():
            x = self.convolve(x, sequences, None)
        run(ops.copy, self.out_proj(after * x)[0], out=output[: len(x)])


@_replaces
class MambaMixer2(_Stateful, mamba_mixer2.MambaMixer2):
    def forward(self, hidden_states: Tensor, mup_vector: Tensor | None = None) -> Any:
        gate, projected = self._project_in(hidden_states)
        if mup_vector is not None:
            projected = projected * mup_vector
            gate = projected[:, : self.tped_intermediate_size]
        sizes = [self.tped_conv_size, self.tped_dt_size]
        mixed, dt = projected[:, -sum(sizes) :].split(sizes, -1)
        if not (sequences := self.sequences()):
            return self.out_proj(self.norm(torch.zeros_like(gate), gate))[0]
        x, B, C = self.split_hidden_states_B_C_fn(self.convolve(mixed, sequences, self.activation))
        x = x.unflatten(1, (-1, self.head_dim))
        B, C = (each.unflatten(1, (-1, self.ssm_state_size)) for each in (B, C))
        out = layers.elementwise(
            ops.selective_scan,
            *(x, dt, self.A, B, C, self.state(), *sequences),
            D=self.D,
            dt_bias=self.dt_bias,
            dt_softplus=True,
        )
        return self.out_proj(self.norm(out.flatten(1), gate))[0]


@_replaces
class QwenGatedDeltaNetAttention(_Stateful, qwen_gdn_linear_attn.QwenGatedDeltaNetAttention):
    def forward_cpu(self, hidden_states: Tensor) -> Any:
        qkvz, ba = self.in_proj_qkvz(hidden_states)[0], self.in_proj_ba(hidden_states)[0]
        keys, values = self.key_dim // self.tp_size, self.value_dim // self.tp_size
        if self.gqa_interleaved_layout:
            *parts, z, b, a = self.fix_query_key_value_ordering(qkvz, ba)
            mixed = qkvz.new_empty(len(qkvz), 2 * keys + values)
            run(ops.cat, [each.flatten(1) for each in parts], 1, out=mixed)
        else:
            mixed, z = qkvz.split([2 * keys + values, values], -1)
            z, (b, a) = z.unflatten(1, (-1, self.head_v_dim)), ba.chunk(2, -1)
        if not (sequences := self.sequences()):
            return self._output_projection(torch.zeros_like(z), z)
        mixed = self.convolve(mixed, sequences, self.activation)
        q, k, v = mixed.split_with_sizes([keys, keys, values], -1)
        q, k = (each.view(len(each), -1, self.head_k_dim) for each in (q, k))
        run(
            ops.gated_delta_rule,
            *(q, k, v.view(z.shape), a, b, self.state(), *sequences, self.A_log, self.dt_bias),
            use_qk_l2norm_in_kernel=True,
            beta_is_logit=True,
            out=(out := z.new_empty(z.shape)),
        )
        return self._output_projection(out, z)

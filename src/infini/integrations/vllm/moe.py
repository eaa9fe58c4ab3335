"""Mixtures of experts, on packed weights. Importing this module registers them with vLLM."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers import activation
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter

from infini import ops
from infini.contracts.fused_moe import NO_EXPERT
from infini.contracts.packed import ACTIVATIONS
from infini.formats.packed import PANEL, PackedWeight
from infini.integrations.vllm import linear
from infini.integrations.vllm.steps import run
from infini.quantization import quantize

_Activation = Callable[[Tensor], Tensor]
_SIGMOID = 1
"""The `scoring_func` of `grouped_topk`."""


class Router(CPURouter):
    def _compute_routing(
        self, hidden_states: Tensor, router_logits: Tensor, indices_type: Any, **keywords: Any
    ) -> Any:
        is_sigmoid, bias = self.scoring_func == "sigmoid", self.e_score_correction_bias
        has_groups = self.use_grouped_topk and self.num_expert_group > 1
        if has_groups:  # Our kernel scores a group as DeepSeek V3 does.
            fits = is_sigmoid and bias is not None
        else:
            fits = is_sigmoid or self.scoring_func == "softmax"
        if self.custom_routing_function or not fits:
            return super()._compute_routing(hidden_states, router_logits, indices_type, **keywords)
        shape, scale = (len(router_logits), self.top_k), float(self.routed_scaling_factor)
        weights = torch.empty(shape, dtype=torch.float32, device="cpu")
        ids, places = (torch.empty(shape, dtype=torch.int32, device="cpu") for _ in range(2))
        renormalize = bool(self.renormalize)
        if has_groups:
            choice = self.num_expert_group, self.topk_group, self.top_k, renormalize, scale
            run(ops.grouped_topk, router_logits.float(), bias, *choice, _SIGMOID, weights, ids)
            return weights, ids
        inputs = router_logits, bias, None, renormalize
        if is_sigmoid:
            run(ops.topk_sigmoid, *inputs, scale, weights, ids, places)
            return weights, ids
        run(ops.topk_softmax, *inputs, weights, ids, places)
        # None of vLLM's routers scales a plain softmax.
        is_scaled = scale != 1 and (self.use_grouped_topk or bias is not None)
        return weights * scale if is_scaled else weights, ids


class PackedExperts(FusedMoEMethodBase):
    """The product of a layer of experts. A subclass creates the weights, and calls `adopt`."""

    is_monolithic = False

    def __init__(self, moe: Any) -> None:
        if moe.is_lora_enabled:
            raise NotImplementedError(
                "infini-ops has no LoRA for experts; name the other layers that adapters change "
                "with --lora-target-modules"
            )
        # Skip the `__init__` of vLLM's subclass, which looks for vLLM's own kernels.
        FusedMoEMethodBase.__init__(self, moe)

    def adopt(self, layer: Any, w13: PackedWeight, w2: PackedWeight) -> None:
        """Takes the rows of each of this process's experts in turn: its gate rows and then its up
        rows, and its down rows."""
        self._weights, self._activation = (w13, w2), _activation(layer)
        self._biases = (layer.w13_bias, layer.w2_bias) if self.moe.has_bias else (None, None)
        is_plain = not self.moe.has_bias and layer.swiglu_limit is None
        self._is_fused = is_plain and layer.activation.value in ACTIVATIONS

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Returns `None`, since only vLLM's own kernels read this configuration."""

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared: Any
    ) -> Tensor:
        """vLLM runs the shared experts itself, and adds up the shards of several processes."""
        if layer.expert_map is not None:
            topk_ids = layer.expert_map[topk_ids]
        if layer.apply_router_weight_on_input:  # Each token then has one expert.
            x, topk_weights = x * topk_weights.to(x.dtype), torch.ones_like(topk_weights)
        out = torch.empty(x.shape, dtype=x.dtype, device="cpu")
        if self._is_fused:
            kind = layer.activation.value
            run(ops.fused_moe, x, *self._weights, topk_weights, topk_ids, kind, out)
        else:
            run(self._one_by_one, x, topk_weights, topk_ids, out)
        return out

    def _one_by_one(self, x: Tensor, weights: Tensor, ids: Tensor, out: Tensor) -> None:
        """Runs the experts one at a time, for biases and activations that `fused_moe` lacks."""
        total = torch.zeros(x.shape, dtype=torch.float32, device="cpu")
        for expert in sorted({*ids.flatten().tolist()} - {NO_EXPERT}):
            tokens, places = torch.where(ids == expert)
            inner = self._activation(self._product(0, expert, x[tokens]))
            result = self._product(1, expert, inner).float() * weights[tokens, places, None]
            total.index_add_(0, tokens, result)
        out.copy_(total)

    def _product(self, stage: int, expert: int, x: Tensor) -> Tensor:
        weight, bias = self._weights[stage], self._biases[stage]
        rows = weight.rows // self.moe.num_local_experts
        extra = expert * rows % PANEL  # A view starts where a panel does.
        out = linear.multiply(x, weight.narrow(expert * rows - extra, extra + rows), None)
        return out[:, extra:] if bias is None else out[:, extra:] + bias[expert]


def _activation(layer: Any) -> _Activation:
    """Returns the layer's activation, as a function of all that its first product gives."""
    kind, limit, config = layer.activation.value, layer.swiglu_limit, layer.moe_config
    gate = {"alpha": layer.swiglu_alpha, "beta": layer.swiglu_beta}
    gate = {name: value for name, value in gate.items() if value is not None}
    clamped = functools.partial(activation.SiluAndMulWithClamp, limit)
    makers: dict[str, Callable[[], _Activation]] = {
        "silu": activation.SiluAndMul if limit is None else clamped,
        "gelu": activation.GeluAndMul,
        "gelu_tanh": lambda: activation.GeluAndMul("tanh"),
        "swigluoai": activation.SwigluOAIAndMul,
        "swigluoai_uninterleave": lambda: clamped(**gate),
        "swiglustep": lambda: activation.SwigluStepAndMul(7.0 if limit is None else limit),
        "situ": lambda: activation.SituAndMul(
            config.activation_situ_beta, config.activation_situ_linear_beta
        ),
        "silu_no_mul": lambda: functional.silu,
        "gelu_no_mul": lambda: functional.gelu,
        "gelu_tanh_no_mul": lambda: torch.nn.GELU("tanh"),
        "relu2_no_mul": activation.ReLUSquaredActivation,
    }
    if kind not in makers:
        raise NotImplementedError(f"infini-ops has no experts with the activation {kind}")
    return makers[kind]()


@CustomOp.register_oot(name="UnquantizedFusedMoEMethod")
class FloatExperts(PackedExperts, UnquantizedFusedMoEMethod):
    """Replaces vLLM's method for unquantised experts. It is registered as a custom operator because
    `Platform.get_moe_backends` serves only some quantised layers."""

    supports_eplb = supports_expert_substitution = False  # Both write to the weights.

    maybe_roundup_sizes = FusedMoEMethodBase.maybe_roundup_sizes

    def process_weights_after_loading(self, layer: Any) -> None:
        packed = []
        for name in ("w13_weight", "w2_weight"):
            weight = getattr(layer, name)
            packed.append(quantize(weight.detach(), linear.FLOAT_FORMATS[weight.dtype]))
            setattr(layer, name, linear.stand_in(packed[-1], weight.dtype))
        self.adopt(layer, *packed)

"""Decoder layers as a list for `run_calls`, for one token a sequence or a continuous batch."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from infini import ops
from infini.core import dtypes
from infini.integrations.acceleration import attention, blocks, paging, rotation
from infini.integrations.acceleration.layers import PLAIN, WEIGHTS, Linear, RmsNorm, Silu
from infini.integrations.acceleration.quantized import QuantizedWeight, packed_form
from infini.integrations.acceleration.replacement import can_fuse, unhooked
from infini.runtime import _launcher

OPERATORS = ("linear", "rms_norm", "swiglu", "add", "cat", *blocks.Attention.operators)
_MOST_CACHE_BYTES = 16 << 20
"""A layer's cache grows by a copy, and the old one is kept until its queue has run."""
_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
_MLP = ("gate_proj", "up_proj", "down_proj")
_NORMS = ("input_layernorm", "post_attention_layernorm")


class _Unusual(Exception):
    """The layer has to run by itself."""


class _Projection(NamedTuple):
    linear: Any
    weight: Any
    bias: Tensor | None


_named = tuple.__new__
"""Makes a named tuple in a third of the time that calling its class takes."""


class Queue:
    """If one of its calls fails, the layers can still run by themselves."""

    def __init__(self, x: Tensor) -> None:
        self._x, self._dtype, self._tokens = x, x.dtype, x.shape[:2]
        self._out = x.new_empty(x.shape)
        self._calls: list[tuple[Any, ...]] = []
        self._grown: dict[Any, tuple[Tensor, Tensor]] = {}
        self._room_for_caches = _MOST_CACHE_BYTES
        self._buffers: dict[tuple[int, ...], list[NDArray[Any]]] = {}
        self._derived: dict[tuple[int, ...], tuple[Any, ...]] = {}

    def add(self, layer: Any, keywords: dict[str, Any]) -> bool:
        """Whether the layer has joined."""
        try:
            if self._room_for_caches > 0:
                self._add(layer._modules, keywords)
                return True
        except _Unusual:
            pass
        return False

    def run(self) -> Tensor:
        _launcher.run_calls(self._calls)
        for held, (keys, values) in self._grown.items():
            held.keys, held.values = keys, values
        return self._out

    def _add(self, children: dict[str, Any], keywords: dict[str, Any]) -> None:
        module, mlp = children["self_attn"], children["mlp"]
        forward = unhooked(module)
        if not isinstance(forward, blocks.Attention) or forward.is_gated:
            raise _Unusual
        if type(unhooked(mlp)) is not blocks.GatedMlp:
            raise _Unusual
        if "act_fn" not in mlp._modules or type(unhooked(mlp._modules["act_fn"])) is not Silu:
            raise _Unusual
        to_q, to_k, to_v, to_o = self._arguments(module._modules, _ATTENTION, Linear)
        to_gate, to_up, to_down = self._arguments(mlp._modules, _MLP, Linear)
        first_norm, second_norm = self._arguments(children, _NORMS, RmsNorm)
        cache: Any = keywords.get(forward.cache_keyword)
        is_paged, size = type(cache) is paging.Step, module.head_dim
        held = None if is_paged else self._part_of_cache(module, cache)
        length = 0 if held is None else held.keys.shape[2] + 1
        positions, table, band = self._angles_and_band(forward, module, keywords, length)
        branch, gate, up, q, k, v, mixed, q_heads, k_heads, v_heads, mixed_heads = self._room(
            size, to_q.weight.shape[0], to_k.weight.shape[0], to_gate.weight.shape[0], is_paged
        )

        x, out, rms_norm = self._x, self._out, ops.rms_norm
        head_norms = []
        if forward.norms_heads:
            q_norm, k_norm = self._arguments(module._modules, ("q_norm", "k_norm"), RmsNorm)
            head_norms = [
                (rms_norm, q_heads, *q_norm, q_heads),
                (rms_norm, k_heads, *k_norm, k_heads),
            ]
        if held is None:
            heads = q_heads, k_heads, v_heads, mixed_heads
            if not (attend := cache.calls(module.layer_idx, *heads, module.scaling)):
                raise _Unusual
        else:
            keys = out.new_empty((len(out), held.keys.shape[1], length, size))
            values = torch.empty_like(keys)
            attend = [
                (ops.cat, (held.keys, k_heads), 2, keys),
                (ops.cat, (held.values, v_heads), 2, values),
                attention.call_of(q_heads, keys, values, band, module.scaling, mixed_heads),
            ]
            self._grown[held] = keys, values
            self._room_for_caches -= 2 * keys.nbytes
        self._calls += [
            (rms_norm, x, *first_norm, branch),
            (to_q.linear, branch, to_q.weight, to_q.bias, q),
            (to_k.linear, branch, to_k.weight, to_k.bias, k),
            (to_v.linear, branch, to_v.weight, to_v.bias, v),
            *head_norms,
            (ops.rotary_embedding, positions, q, k, table, size, True),
            *attend,
            (to_o.linear, mixed, to_o.weight, to_o.bias, branch),
            (ops.add, x, branch, out),
            (rms_norm, out, *second_norm, branch),
            (to_gate.linear, branch, to_gate.weight, to_gate.bias, gate),
            (to_up.linear, branch, to_up.weight, to_up.bias, up),
            (ops.swiglu, up, gate, up),
            (to_down.linear, up, to_down.weight, to_down.bias, branch),
            (ops.add, out, branch, out),
        ]
        self._x = out

    def _arguments(self, children: dict[str, Any], names: tuple[str, ...], kind: type) -> list[Any]:
        """Of each child a `_Projection`, or a norm's weight and epsilon."""
        found: list[Any] = []
        dtype = self._dtype
        for name in names:
            child = children[name]
            if type(unhooked(child)) is not kind:
                raise _Unusual
            state = child.__dict__
            weight = state["_parameters"].get("weight")
            if (
                type(weight) not in (WEIGHTS if kind is Linear else PLAIN)
                or weight.dtype is not dtype
            ):
                raise _Unusual
            if kind is RmsNorm:
                found.append((weight, state["variance_epsilon"]))
                continue
            bias = state["_parameters"].get("bias", child)  # If not there, it is computed.
            if bias is not None and (type(bias) not in PLAIN or bias.dtype is not dtype):
                raise _Unusual
            if type(weight) is not QuantizedWeight:
                found.append(_named(_Projection, (ops.linear, weight, bias)))
            elif weight.form[3]:
                raise _Unusual
            else:
                found.append(_named(_Projection, (ops.quantized_linear, packed_form(weight), bias)))
        return found

    def _part_of_cache(self, module: Any, cache: Any) -> Any:
        """One whose `update` would only append."""
        number = module.layer_idx
        if not _is_stock(cache, "DynamicCache") or cache.offloading or number >= len(cache.layers):
            raise _Unusual
        held = cache.layers[number]
        if not _is_stock(held, "DynamicLayer") or held in self._grown:
            raise _Unusual
        for each in (held.keys, held.values):
            if type(each) is not Tensor or each.dtype is not self._dtype or each.ndim != 4:
                raise _Unusual
        return held

    def _angles_and_band(
        self, forward: blocks.Attention, module: Any, keywords: dict[str, Any], length: int
    ) -> tuple[Any, ...]:
        """`length` counts the keys of a `DynamicCache`. A paged cache gives 0, and has no mask."""
        config = module.config
        if type(config) is not attention.ConfigView or (
            module.training and module.attention_dropout
        ):
            raise _Unusual
        key = id(config.viewed), module.head_dim, length, *map(id, keywords.values())
        if key not in self._derived:
            is_usual = (
                can_fuse(self._x) and forward.is_usual(keywords) and attention.is_usual(keywords)
            )
            if not is_usual or (length and config.viewed._attn_implementation != "sdpa"):
                raise _Unusual
            angles = rotation.angles_of(module, keywords["position_embeddings"], self._out)
            if angles is None or angles[1].dtype is not self._dtype:
                raise _Unusual
            band = self._band(module, keywords["attention_mask"], length) if length else None
            self._derived[key] = *angles, band
        return self._derived[key]

    def _band(self, module: Any, mask: Any, length: int) -> object:
        if mask is None:
            return None
        fits = (
            type(mask) is Tensor
            and mask.is_cpu
            and mask.dtype is torch.bool
            and mask.shape == (len(self._out), 1, 1, length)
        )
        if not fits:
            raise _Unusual
        return attention.band_of(module, mask) or mask

    def _room(
        self, size: int, queries: int, keys: int, inner: int, is_paged: bool
    ) -> list[NDArray[Any]]:
        """NumPy arrays are the quickest for the launcher to read."""
        key = size, queries, keys, inner
        if key not in self._buffers:
            dtype = dtypes.from_torch(self._dtype)
            if dtype is None or queries % size or keys % size or not self._out.numel():
                raise _Unusual
            widths = self._out.shape[2], inner, inner, queries, keys, keys, queries
            rows = [np.empty((*self._tokens, width), dtype.numpy) for width in widths]
            batch, tokens = self._tokens
            by_head = (tokens, -1, size) if is_paged else (batch, -1, 1, size)
            self._buffers[key] = rows + [row.reshape(by_head) for row in rows[3:]]
        return self._buffers[key]


def _is_stock(value: Any, name: str) -> bool:
    """Whether it is of this class of transformers, with the `update` that came with it."""
    kind = type(value)
    return (
        kind.__name__ == name
        and kind.__module__ == kind.update.__module__ == "transformers.cache_utils"
        and "update" not in vars(value)
    )

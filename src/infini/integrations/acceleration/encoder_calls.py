"""Runs an encoder's layers as one list of operator calls, with no Python between the kernels."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from infini import ops
from infini.integrations.acceleration import attention, masks, products
from infini.integrations.acceleration.encoder_layers import Attention, Layer, Mlp, Norm, Projection
from infini.integrations.acceleration.inspection import Unusual
from infini.runtime import _launcher

Call = tuple[Any, ...]
Attend = Callable[[Tensor, Tensor, Tensor, Tensor, float], list[Call]]
"""Takes the queries, keys, values and output, each `[tokens, heads, channels]`, and the scale."""


def run(layers: list[Layer], x: Tensor, attend: Attend, is_pre_norm: bool) -> Tensor:
    """Runs the layers on `x`, which is `[tokens, channels]` and is left unchanged."""
    work = _Work(x, attend)
    for layer in layers:
        if is_pre_norm:
            x = work.attention(layer.attention, work.norm(layer.attention_norm, x), x, "first")
            x = work.mlp(layer.mlp, work.norm(layer.mlp_norm, x), x, "second")
        else:
            x = work.norm(layer.attention_norm, work.attention(layer.attention, x, x, "first"))
            x = work.norm(layer.mlp_norm, work.mlp(layer.mlp, x, x, "first"))
    _launcher.run_calls(work.calls)
    return x


class _Work:
    """Collects the layers' operator calls, and owns the buffers that all layers share."""

    def __init__(self, x: Tensor, attend: Attend) -> None:
        self.calls: list[Call] = []
        self._x, self._attend = x, attend
        self._buffers: dict[tuple[str, int], Tensor] = {}
        self._attentions: dict[tuple[float, ...], list[Call]] = {}

    def _buffer(self, name: str, width: int) -> Tensor:
        if (found := self._buffers.get((name, width))) is None:
            found = self._buffers[name, width] = self._x.new_empty((len(self._x), width))
        return found

    def _product(
        self,
        projection: Projection,
        x: Tensor,
        name: str,
        activation: str | None = None,
        gate: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        weight, bias = projection
        out = self._buffer(name, weight.shape[0])
        self.calls.append((*products.call_of(x, weight, bias, activation, gate, residual), out))
        return out

    def norm(self, norm: Norm, x: Tensor) -> Tensor:
        out = self._buffer("normed", x.shape[1])
        if norm.is_centred:
            self.calls.append((ops.layer_norm, x, norm.weight, norm.bias, norm.eps, out))
        else:
            self.calls.append((ops.rms_norm, x, norm.weight, norm.eps, out))
        return out

    def attention(self, part: Attention, x: Tensor, residual: Tensor, name: str) -> Tensor:
        q, k, v = map(self._product, part[:3], itertools.repeat(x), "qkv")
        width, size = q.shape[1], part.head_size
        if size <= 0 or width % size or not q.shape == k.shape == v.shape:
            raise Unusual
        out, key = self._buffer("attended", width), (width, size, part.scale)
        if key not in self._attentions:
            q, k, v, heads = (each.view(len(x), -1, size) for each in (q, k, v, out))
            self._attentions[key] = self._attend(q, k, v, heads, part.scale)
        self.calls += self._attentions[key]
        return self._product(part.out, out, name, residual=residual)

    def mlp(self, part: Mlp, x: Tensor, residual: Tensor, name: str) -> Tensor:
        factor = part.factor and self._product(part.factor, x, "factor")
        hidden = self._product(part.up, x, "hidden", part.activation, factor)
        return self._product(part.down, hidden, name, residual=residual)


def over_a_batch(batch: int, keys: masks.Band | Tensor | None, bias: Tensor | None) -> Attend:
    """Returns the attention for a batch of sequences of equal length. With a bias, `keys` has to be
    `None` or a band that is one run of keys for all of a sequence's queries."""

    def attend(q: Tensor, k: Tensor, v: Tensor, out: Tensor, scale: float) -> list[Call]:
        q, k, v, out = (x.view(batch, -1, *x.shape[1:]).transpose(1, 2) for x in (q, k, v, out))
        if bias is None or keys is None:
            return [attention.call_of(q, k, v, keys if bias is None else bias, scale, out)]
        # A call for each run of keys reads neither the hidden keys nor a bias for each sequence.
        return [
            attention.call_of(
                q[rows], k[rows, :, seen], v[rows, :, seen], bias[..., seen], scale, out[rows]
            )
            for rows, seen in _runs(keys)  # type: ignore[arg-type]
        ]

    return attend


def _runs(band: masks.Band) -> Iterator[tuple[slice, slice]]:
    """Gives neighbouring sequences that see the same keys, and those keys."""
    first = 0
    for keys, same in itertools.groupby(map(slice, band.begin.tolist(), band.end.tolist())):
        yield slice(first, first := first + len(list(same))), keys


def end_to_end(lengths: list[int], bias: Tensor | None) -> Attend:
    """Returns the attention for sequences that are concatenated without their padding. With a bias,
    no sequence may have had padding between its tokens."""
    starts, longest = np.cumsum([0, *lengths], dtype=np.int32), max(lengths)

    def attend(q: Tensor, k: Tensor, v: Tensor, out: Tensor, scale: float) -> list[Call]:
        if bias is None:
            bounds = starts, starts, None, None, longest, longest
            options = 0.0, scale, False, (-1, -1), 0.0, False, False
            return [(ops.flash_attn_varlen_func, q, k, v, *bounds, *options, out)]
        pieces = (torch.split(x.transpose(0, 1)[None], lengths, 2) for x in (q, k, v, out))
        return [
            attention.call_of(q, k, v, bias[..., :length, :length], scale, out)
            for length, q, k, v, out in zip(lengths, *pieces, strict=True)
        ]

    return attend

"""Recognises causal, sliding-window and padding masks, so that kernels can skip the masked keys."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class Band(NamedTuple):
    """A mask in which each query sees one run of keys, in `flash_attn_with_kvcache`'s terms."""

    begin: NDArray[np.int64]
    """For each sequence, the index of its first visible key."""
    end: NDArray[np.int64]
    """For each sequence, the index after its last visible key."""
    is_causal: bool
    window: int
    """How many keys before its own position a query sees, or -1 for no limit."""


def is_boolean(mask: object, shape: tuple[int, ...]) -> bool:
    """Whether the mask is an ordinary CPU tensor of bool that has this shape."""
    return type(mask) is Tensor and mask.is_cpu and mask.dtype is torch.bool and mask.shape == shape


def as_bias(bias: Tensor, mask: Tensor | None = None) -> Tensor | None:
    """Joins a position bias and a mask into one tensor that is added to the scores.

    Returns `None` if a query sees no key, since transformers then lets it see them all.
    """
    if mask is None:
        return bias.contiguous()
    if mask.dtype is not torch.bool or not mask.numpy().any(-1).all():
        return None
    return torch.where(mask, bias.contiguous(), -np.inf)


def recognise(mask: Tensor) -> Band | None:
    """Returns the band that exactly equals a `[batch, 1, queries, keys]` mask, or `None`."""
    visible = _visible(mask[:, 0])
    if visible is None or not visible.size:
        return None
    _, queries, keys = visible.shape
    counts = visible.sum(-1, dtype=np.int32)
    sees = counts > 0
    low = np.where(sees, visible.argmax(-1), keys)
    high = np.where(sees, keys - visible[..., ::-1].argmax(-1), 0)
    if not (counts == np.maximum(high - low, 0)).all():
        return None

    end = high.max(-1, keepdims=True)
    begin = np.minimum(low.min(-1, keepdims=True), end)
    after_own = end + np.arange(1 - queries, 1)
    for is_causal, window in ((True, -1), (True, int(counts.max()) - 1), (False, -1)):
        band_low = begin if window < 0 else np.maximum(begin, after_own - 1 - window)
        band_high = after_own if is_causal else end
        if np.where(sees, (low == band_low) & (high == band_high), band_high <= band_low).all():
            return Band(begin[:, 0], end[:, 0], is_causal, window)
    return None


def _visible(mask: Tensor) -> NDArray[np.bool_] | None:
    if mask.dtype is torch.bool:
        return mask.numpy()
    if not mask.is_floating_point():
        return None
    visible = mask == 0
    # An additive mask hides a key only if the query has another key that is visible, because
    # softmax is unchanged when all scores are lowered alike.
    hides = mask <= torch.finfo(mask.dtype).min
    return visible.numpy() if (visible | hides).all() and visible.any(-1).all() else None

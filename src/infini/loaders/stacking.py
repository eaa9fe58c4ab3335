"""Puts tensors that are still in their files one under the other."""

from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np

from infini.core import dtypes
from infini.formats.packed import PANEL, PackedWeight
from infini.loaders.checkpoint import Floats, Quantized
from infini.loaders.files import ModelError
from infini.models.weights import Array


def obstacle(upper: Floats | Quantized, lower: Floats | Quantized) -> str | None:
    """Returns why `lower` cannot be stacked under `upper`, or `None` if it can."""
    above, own = (
        each.format if isinstance(each, Quantized) else "floats" for each in (upper, lower)
    )
    if above != own:
        return f"is in {own}, after a matrix in {above}"
    if isinstance(upper, Floats) or isinstance(lower, Floats):
        return None
    if not np.array_equal(np.asarray(upper.order), np.asarray(lower.order)):
        return "has its own order of columns (act-order)"
    if upper.shape[0] % PANEL:
        return f"is quantised, and follows {upper.shape[0]} rows, which is no multiple of {PANEL}"
    return None


def stack(tensors: Sequence[Floats | Quantized]) -> Floats | Quantized:
    """Concatenates the tensors along their rows. No two neighbours may have an `obstacle`."""
    first = tensors[0]
    if len(tensors) == 1:
        return first
    shape = (sum(tensor.shape[0] for tensor in tensors), *first.shape[1:])
    floats = [tensor for tensor in tensors if isinstance(tensor, Floats)]

    def error(problem: str) -> ModelError:
        return first.error(f"or a matrix that is stacked with it {problem}")

    def write(out: PackedWeight) -> None:
        start = 0
        for tensor in tensors:
            cast("Quantized", tensor).write(out.narrow(start, tensor.shape[0]))
            start += tensor.shape[0]

    if isinstance(first, Quantized):
        return Quantized(shape, first.format, first.order, write, error)
    dtype = first.dtype if all(each.dtype is first.dtype for each in floats) else dtypes.float64

    def pieces() -> Iterator[tuple[slice, Array]]:
        start, rest = 0, None
        for run in (piece for tensor in floats for _, piece in tensor.pieces()):
            if rest is not None:
                run = np.concatenate([each.astype(dtype.numpy) for each in (rest, run)])
            count = len(run) if start + len(run) == shape[0] else len(run) - len(run) % PANEL
            if count:
                yield slice(start, start + count), run[:count]
            start, rest = start + count, run[count:].copy() if count < len(run) else None

    return Floats(shape, dtype, pieces, error)

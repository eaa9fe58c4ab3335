"""Seeded random inputs for sample calls."""

from __future__ import annotations

import math
import zlib
from random import Random
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from infini.core import dtypes
from infini.core.dtypes import DType

Array = NDArray[Any]
Choice = TypeVar("Choice")


class InputGenerator:
    """Generates seeded random arrays, of the dtype under test unless another is given."""

    def __init__(self, dtype: DType, seed: str, more_rows: tuple[int, ...] = ()) -> None:
        self.dtype = dtype
        # Workloads also time these row counts, which are too large to suit a CPU.
        self.more_rows = more_rows
        self.random = np.random.default_rng(zlib.crc32(seed.encode()))

    def array(self, values: ArrayLike, dtype: DType | None = None) -> Array:
        return np.asarray(values).astype((dtype or self.dtype).numpy)

    def normal(self, *shape: int, scale: float = 1.0, dtype: DType | None = None) -> Array:
        """Returns normally distributed floats, or integers from the dtype's whole range."""
        dtype = dtype or self.dtype
        if not dtype.is_float:
            raw = self.random.integers(0, 2 if dtype is dtypes.bool_ else 256, (*shape, dtype.size))
            return raw.astype(np.uint8).view(dtype.numpy).reshape(shape)
        precision = np.float64 if dtype is dtypes.float64 else np.float32
        return self.array(self.random.standard_normal(shape, precision) * scale, dtype)

    def uniform(self, *shape: int, dtype: DType | None = None) -> Array:
        return self.array(self.random.random(shape), dtype)

    def indices(self, limit: int, *shape: int, dtype: DType = dtypes.int64) -> Array:
        return self.array(self.random.integers(0, limit, shape), dtype)

    def distinct(self, limit: int, *shape: int, dtype: DType = dtypes.int64) -> Array:
        chosen = self.random.permutation(limit)[: int(np.prod(shape))]
        return self.array(chosen.reshape(shape), dtype)

    def output(self, *shape: int, dtype: DType | None = None) -> Array:
        """Returns an output filled with NaN, or 91 for integers, so that a missing write shows."""
        dtype = dtype or self.dtype
        return np.full(shape, np.nan if dtype.is_float else 91).astype(dtype.numpy)


class FuzzGenerator(InputGenerator):
    """A generator that also draws the sizes and settings of a random call, for property tests.

    Calls of one `style` get the same answers from `option`, and so share their compiled kernels.
    """

    # These are typical sizes of vectors, tiles and blocks.
    _UNITS = (4, 6, 8, 12, 16, 32, 64, 128, 256, 512, 1024)

    def __init__(self, dtype: DType, style: str, seed: str, volume: int) -> None:
        super().__init__(dtype, seed)
        self.volume = volume
        self._style, self._chance = Random(style), Random(seed)

    def option(self, *choices: Choice) -> Choice:
        """Picks a setting that a kernel may compile in. Whether this is called must not depend on a
        size, or calls of one style would get different answers."""
        return self._style.choice(choices)

    def pick(self, *choices: Choice) -> Choice:
        return self._chance.choice(choices)

    def between(self, low: int, high: int) -> int:
        """Returns a random integer from `low` to `high` inclusive, favouring the two ends."""
        anywhere = self._chance.randint(low, high)
        return self.pick(low, high, anywhere, anywhere, anywhere)

    def sizes(self, count: int, least: int = 0, room: float = 1) -> list[int]:
        """Returns `count` random sizes whose product is at most about `volume * room`. Many are at
        or next to a multiple of a tile size."""
        shares = [self._chance.expovariate(1) for _ in range(count)]
        total = max(self.volume * room * self._chance.uniform(0.2, 1), 2)
        return [max(self._near(total ** (share / sum(shares))), least) for share in shares]

    def _near(self, size: float) -> int:
        kind = self._chance.random()
        if kind < 0.06:
            return int(kind > 0.02)
        if kind < 0.5 or size < self._UNITS[0]:
            return math.ceil(size)
        unit = self.pick(*[unit for unit in self._UNITS if unit <= size][-4:])
        return round(size / unit) * unit + self.pick(-1, 0, 0, 1)

"""The variants of a sample call, and the seeded tensors that they are made of."""

import math
import zlib
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from infini.core.tensor import Shape

Value = TypeVar("Value")


class Variant(NamedTuple):
    label: str
    shape: Shape
    """The default shape of a tensor."""
    growth: int = 0
    """What images and square matrices add to their sizes."""
    is_flipped: bool = False
    """Whether flags are false, `dim` is 0, and what admits `None` is `None`."""


SMALL = Variant("small", (3, 4))
LARGE = Variant("large", (7, 131), growth=5)
FLIPPED = Variant("other settings", (5, 9), growth=1, is_flipped=True)
LONG = Variant("long rows", (3, 1031))
THREE_AXES = Variant("three axes", (3, 17, 5))


class Draw:
    """Makes float64 tensors on the CPU, and leaves torch's global generator alone."""

    def __init__(self, name: str, variant: Variant) -> None:
        self.name = name
        _, self.shape, self.growth, self.is_flipped = variant
        self.rows, self.columns = self.shape[0], self.shape[-1]
        self.dim = 0 if self.is_flipped else 1
        self.order = 4 + self.growth
        """The number of rows and columns of a square matrix."""
        self._generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))

    @property
    def axes(self) -> int:
        """How many spatial axes the operator's name gives it."""
        return next((count for count in (1, 3) if f"{count}d" in self.name), 2)

    def maybe(self, value: Value) -> Value | None:
        return None if self.is_flipped else value

    def between(self, low: float, high: float, *shape: int) -> Tensor:
        values = torch.empty(shape, dtype=torch.float64, device="cpu")
        return values.uniform_(low, high, generator=self._generator)

    def fractions(self, *shape: int) -> Tensor:
        return self.between(0.1, 0.9, *shape)

    def signs(self, *shape: int) -> Tensor:
        return self.ints(2, *shape).double() * 2 - 1

    def floats(self, *shape: int) -> Tensor:
        return self.between(0.1, 2, *shape) * self.signs(*shape)

    def eighths(self, *shape: int) -> Tensor:
        """Returns multiples of 1/8, for discontinuous operators. No value is 0, some are equal, and
        no quotient is close to a whole number without being one."""
        return (self.ints(24, *shape) + 1) * self.signs(*shape) / 8

    def halves(self, *shape: int) -> Tensor:
        """Returns multiples of 1/2, whose short sums are exact even if a kernel adds in 16 bits."""
        return (self.ints(4, *shape) + 1) * self.signs(*shape) / 2

    def distinct(self, *shape: int) -> Tensor:
        """Returns values of which any 3584 in a row are distinct, even in a 16-bit dtype."""
        codes = self.order_of(3584).repeat(math.prod(shape) // 3584 + 1)[: math.prod(shape)]
        sizes = (1 + (codes % 128).double() / 128) * 2.0 ** (codes // 256 - 9)
        return (sizes * (codes // 128 % 2 * 2 - 1)).view(shape)

    def complexes(self, *shape: int) -> Tensor:
        return torch.complex(self.floats(*shape), self.floats(*shape))

    def ints(self, limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, generator=self._generator, device="cpu")

    def order_of(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self._generator, device="cpu")

    def sprinkled(self, values: Tensor, *specials: float) -> Tensor:
        """Replaces every third element of `values` by one of `specials`, and returns `values`."""
        chosen = values.view(-1)[1::3]
        chosen.copy_(values.new_tensor(specials).repeat(len(chosen))[: len(chosen)])
        return values

    def image(self, channels: int = 3) -> Shape:
        return (2, channels, *[size + self.growth for size in (6, 7, 8)[: self.axes]])

    def matrices(self, is_definite: bool) -> Tensor:
        """Returns two square matrices whose singular values are spread evenly from 1 to 3."""
        left, right = torch.linalg.qr(self.floats(2, 2, self.order, self.order)).Q
        values = torch.linspace(1, 3, self.order, dtype=torch.float64, device="cpu")
        product: Tensor = left * values @ (left if is_definite else right).mT
        return (product + product.mT) / 2 if is_definite else product

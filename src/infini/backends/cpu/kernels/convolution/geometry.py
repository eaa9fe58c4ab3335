"""What the two convolution kernels share."""

from collections.abc import Sequence
from typing import Generic, NamedTuple

from infini.backends.cpu.drivers.generics import IntT
from infini.backends.cpu.gemm.epilogue import Epilogue
from infini.core.tensor import Number, Tensor
from infini.jit import Index, Struct, Value


class Axis(Struct, Generic[IntT]):
    """One spatial axis: output `i` reads the input at `i * stride + tap * dilation - padding`."""

    inputs: IntT
    outputs: IntT
    taps: IntT
    stride: IntT
    padding: IntT
    dilation: IntT


class Problem(NamedTuple):
    input: Tensor
    """`[N, groups, channels, D, H, W]`."""
    weight: Tensor
    """`[groups, filters, channels * taps]`, with a dense last axis."""
    bias: Tensor | None
    """`[groups, filters, 1]`."""
    out: Tensor
    """`[N, groups, filters, D, H, W]`."""
    axes: tuple[Axis[int], ...]

    def epilogue(self, out: Tensor) -> Epilogue[Tensor, Number]:
        """For a view of `out`. The bias gets a last axis long enough for its stride of 0 to be
        compiled in."""
        bias = self.bias and self.bias.broadcast_to((*self.bias.shape[:2], 2))
        return Epilogue(out, bias)


def unravel(number: Value, inner_sizes: Sequence[Index]) -> list[Value]:
    """The indices of a row-major number, the outermost first."""
    indices = []
    for size in reversed(inner_sizes):
        indices.append(number % size)
        number //= size
    return [number, *reversed(indices)]

"""What the convolution kernels share."""

from collections.abc import Sequence
from typing import Generic, NamedTuple

from infini import jit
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

    def inputs_under(self, outputs: IntT) -> IntT:
        """How many inputs, padding included, so many neighbouring outputs reach over."""
        return (outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    def taps_inside(self: "Axis[Value]", output: Value) -> tuple[Value, Value]:
        """The start and the stop of the taps of an output that meet no padding."""
        origin = output * self.stride - self.padding
        low = jit.ceil_div(jit.maximum(-origin, 0), self.dilation)
        high = jit.ceil_div(jit.maximum(self.inputs - origin, 0), self.dilation)
        return low, jit.minimum(high, self.taps)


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


def even_share(total: int, most: int) -> int:
    """The size of as few equal parts as keep within `most`."""
    return jit.ceil_div(total, jit.ceil_div(total, most))


def unravel(number: Value, inner_sizes: Sequence[Index]) -> list[Value]:
    """The indices of a row-major number, the outermost first."""
    indices = []
    for size in reversed(inner_sizes):
        indices.append(number % size)
        number //= size
    return [number, *reversed(indices)]

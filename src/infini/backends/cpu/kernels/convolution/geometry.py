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
        """Returns how many inputs, including padding, lie under `outputs` adjacent outputs."""
        return (outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    def taps_inside(self: "Axis[Value]", output: Value) -> tuple[Value, Value]:
        """Returns the start and the stop of an output's taps that do not fall on padding."""
        origin = output * self.stride - self.padding
        low = jit.ceil_div(jit.maximum(-origin, 0), self.dilation)
        high = jit.ceil_div(jit.maximum(self.inputs - origin, 0), self.dilation)
        return low, jit.minimum(high, self.taps)


class Problem(NamedTuple):
    input: Tensor
    """The shape is `[N, groups, channels, D, H, W]`."""
    weight: Tensor
    """The shape is `[groups, filters, channels * taps]`, and the last axis is contiguous."""
    bias: Tensor | None
    """The shape is `[groups, filters, 1]`."""
    out: Tensor
    """The shape is `[N, groups, filters, D, H, W]`."""
    axes: tuple[Axis[int], ...]

    def epilogue(self, out: Tensor) -> Epilogue[Tensor, Number]:
        """Returns the epilogue that adds the bias and stores to `out`, a view of the output. The
        bias is broadcast to a last axis of 2, so that its stride of 0 is compiled in."""
        bias = self.bias and self.bias.broadcast_to((*self.bias.shape[:2], 2))
        return Epilogue(out, bias)


def even_share(total: int, most: int) -> int:
    """Returns the part size that splits `total` evenly into the fewest parts of at most `most`."""
    return jit.ceil_div(total, jit.ceil_div(total, most))


def unravel(number: Value, inner_sizes: Sequence[Index]) -> list[Value]:
    """Converts a flat row-major index into one index per axis, the outermost first."""
    indices = []
    for size in reversed(inner_sizes):
        indices.append(number % size)
        number //= size
    return [number, *reversed(indices)]

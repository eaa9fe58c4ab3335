"""Checks that ATen's kernels omit, and without which they crash or access memory out of bounds.

A guard is passed the arguments that it names, as ATen will get them, and is written like a
contract's check. Guards do not repeat the checks that ATen makes itself.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np

from infini.backends.aten.derived.exceptions import words_of
from infini.contracts import checks
from infini.contracts.checks import IndicesWithin
from infini.core import dtypes
from infini.core.contract import Arguments, Contents, Rule, call_by_name
from infini.core.tensor import Number, Shape, Tensor

Guard = Callable[..., Iterable[Rule] | None]

_MAX_POOL_GRADIENTS = "*_max_pool?d_backward max_pool?d_with_indices_backward"
_CONVOLUTIONS = "slow_conv* internal_slow_conv* thnn_conv2d"


class Guards:
    """A table of checks. Calling it with shell-style patterns gives a decorator that registers a
    check for the operators that match."""

    def __init__(self) -> None:
        self._guards: list[tuple[frozenset[str], Guard]] = []

    def __call__(self, patterns: str) -> Callable[[Guard], None]:
        return lambda function: self._guards.append((words_of(patterns), function))

    @functools.cache  # noqa: B019 - A table lives as long as the process.
    def of(self, name: str) -> list[Guard]:
        return [g for patterns, g in self._guards if any(fnmatchcase(name, p) for p in patterns)]

    def check(self, name: str, arguments: Arguments) -> list[Rule]:
        """Refuses what is wrong in the shapes, dtypes and numbers, and returns the rules that the
        tensors' contents must meet."""
        arguments = {**arguments, "operator": name}
        return [rule for guard in self.of(name) for rule in call_by_name(guard, arguments) or ()]


guard = Guards()


def check(name: str, arguments: Arguments) -> list[Rule]:
    if isinstance(reduction := arguments.get("reduction"), int):
        checks.one_of("reduction", reduction, (0, 1, 2))
    return guard.check(name, arguments)


def _spatial_axes(operator: str) -> int:
    return next(count for count in (1, 2, 3) if f"{count}d" in operator)


def _positive(name: str, sizes: Shape) -> None:
    checks.require(min(sizes, default=1) > 0, name, "positive ints", sizes)


def _indices(tensor: Tensor, low: int, limit: int) -> IndicesWithin:
    checks.dtype_in(tensor, (dtypes.int32, dtypes.int64))
    return IndicesWithin(tensor, low, limit)


def _count(name: str, sizes: Shape, count: int) -> None:
    checks.require(len(sizes) == count, name, f"{count} ints", sizes)


class _QuotientFits(NamedTuple):
    """Refuses to divide the lowest int32 or int64 by -1, because the processor would trap."""

    input: Tensor
    other: Tensor | Number
    dtype: dtypes.DType
    """The dtype in which ATen divides. ATen wraps a wider 0-d operand or number to this dtype."""

    def verify(self, contents: Contents) -> None:
        other, lowest = self.other, -(2 ** (self.dtype.bits - 1))
        if isinstance(other, Tensor):
            is_minus_one = contents.array(other).astype(self.dtype.numpy, copy=False) == -1
        else:
            divisor = contents.number(other)
            is_minus_one = divisor % 1 == 0 and (int(divisor) + 1) % 2**self.dtype.bits == 0
        if self.input.size and np.any(is_minus_one):
            dividends = contents.array(self.input).astype(self.dtype.numpy, copy=False)
            if np.any(is_minus_one & (dividends == lowest)):
                checks.refuse("other", f"not to be -1 where `input` is {lowest}", -1)


@guard("div divide floor_divide fmod remainder")
def _integer_division(**arguments: Any) -> Iterator[Rule]:
    input, other = arguments["input"], arguments["other"]
    tensors = [value for value in (input, other) if isinstance(value, Tensor)]
    is_true_division = "rounding_mode" in arguments and not arguments["rounding_mode"]
    if is_true_division or any(t.dtype not in (*dtypes.INTEGERS, dtypes.bool_) for t in tensors):
        return
    if checks.broadcast(input.shape, tensors[-1].shape) is not None:
        yield _QuotientFits(input, other, _dividing_dtype(tensors))


def _dividing_dtype(tensors: list[Tensor]) -> dtypes.DType:
    deciding = [t for t in tensors if t.rank and t.dtype is not dtypes.bool_] or tensors
    bits = max(64 if t.dtype is dtypes.bool_ else t.dtype.bits for t in deciding)
    return dtypes.SIGNED_OF_BITS[max(bits, 32)]


class _HasMagnitude(NamedTuple):
    """Refuses the lowest int as an input of `lcm`.

    ATen's greatest common divisor may come out as -1 for that value, and ATen then divides by it.
    """

    input: Tensor
    dtype: dtypes.DType

    def verify(self, contents: Contents) -> None:
        lowest = -(2 ** (self.dtype.bits - 1))
        if np.any(contents.array(self.input).astype(self.dtype.numpy, copy=False) == lowest):
            checks.refuse("input", f"values above {lowest}", lowest)


@guard("lcm")
def _lcm(input: Tensor, other: Tensor) -> Iterator[Rule]:
    if input.dtype in dtypes.INTEGERS:
        yield _HasMagnitude(input, _dividing_dtype([input, other]))


@guard(f"*pool?d* *_pad?d* *upsample* im2col col2im {_CONVOLUTIONS}")
def _window_sizes(**arguments: Any) -> None:
    """Refuses window sizes on which the kernels' arithmetic would overflow."""
    for name in ("kernel_size", "stride", "padding", "output_padding", "dilation", "output_size"):
        sizes = arguments.get(name) or ()
        checks.require(all(abs(n) < 2**30 for n in sizes), name, "ints smaller than 2^30", sizes)


@guard("adaptive_*_pool?d max_unpool?d *upsample*[123]d *upsample*_aa col2im")
def _output_size(output_size: Shape, out: Tensor) -> None:
    """Checks the output size before the call, since a mistaken one could fill the memory before the
    result's shape is compared."""
    checks.shape(out, (*out.shape[: -len(output_size) or None], *output_size))


@guard("*upsample*_backward")
def _input_size(input_size: Shape, grad_input: Tensor) -> None:
    checks.shape(grad_input, input_size)


@guard("*_pad?d*")
def _padding(operator: str, padding: Shape) -> None:
    _count("padding", padding, 2 * _spatial_axes(operator))


@guard("fractional_max_pool{2,3}d_backward")
def _pooled_size(operator: str, output_size: Shape) -> None:
    _count("output_size", output_size, _spatial_axes(operator))


@guard(_CONVOLUTIONS)
def _convolution(
    operator: str, weight: Tensor, kernel_size: Shape, stride: Shape, padding: Shape
) -> None:
    for name, sizes in (("kernel_size", kernel_size), ("stride", stride), ("padding", padding)):
        _count(name, sizes, _spatial_axes(operator))
    _positive("kernel_size", kernel_size)
    _positive("stride", stride)
    checks.shape(weight, (None, None, *kernel_size))
    checks.require(weight.size, "weight", "at least one element", weight)


@guard("internal_slow_conv2d_backward")
def _convolution_backward(grad_output: Tensor, input: Tensor, weight: Tensor) -> None:
    checks.shape(input, (None, weight.shape[1], None, None), like=weight)
    checks.shape(grad_output, (input.shape[0], weight.shape[0], None, None))


@guard(f"{_MAX_POOL_GRADIENTS} *_pad?d_backward *avg_pool?d_backward")
def _same_planes(operator: str, grad_output: Tensor, input: Tensor) -> None:
    axes = _spatial_axes(operator)
    checks.rank(input, axes + 1, axes + 2)
    checks.shape(grad_output, (*input.shape[:-axes], *[None] * axes), like=input)
    checks.require(0 not in input.shape[-axes:], "input", "no empty spatial axis", input.shape)


@guard(_MAX_POOL_GRADIENTS)
def _pooled_positions(
    operator: str, grad_output: Tensor, input: Tensor, indices: Tensor
) -> Iterator[Rule]:
    checks.shape(indices, grad_output.shape, like=grad_output)
    yield _indices(indices, 0, math.prod(input.shape[-_spatial_axes(operator) :]))


class _Fractions(NamedTuple):
    tensor: Tensor

    def verify(self, contents: Contents) -> None:
        values = contents.array(self.tensor)
        outside = values[~((values >= 0) & (values <= 1))]
        if outside.size:
            checks.refuse(self.tensor.name, "values from 0 to 1", outside[0])


@guard("fractional_max_pool{2,3}d")
def _fractional_pool(
    random_samples: Tensor, kernel_size: Shape, output_size: Shape
) -> Iterator[Rule]:
    _positive("kernel_size", kernel_size)
    _positive("output_size", output_size)
    checks.floats(random_samples)
    yield _Fractions(random_samples)


def _per_channel(input: Tensor, *tensors: Tensor | None) -> None:
    checks.rank(input, 2, math.inf)
    for tensor in filter(None, tensors):
        count = input.shape[1]
        checks.require(tensor.size == count, tensor.name, f"{count} elements", tensor.size)


@guard("native_batch_norm internal_{native_batch_norm_legit,batch_norm_with_update}")
def _batch_norm(**arguments: Tensor | None) -> None:
    input, mean, variance = (arguments[n] for n in ("input", "running_mean", "running_var"))
    assert input is not None
    for name, tensor in (("running_mean", mean), ("running_var", variance)):
        is_needed = mean or variance or not arguments.get("training", True)
        rule = "a tensor outside training, and beside the other running statistic"
        checks.require(tensor or not is_needed, name, rule, None)
    _per_channel(input, arguments["weight"], arguments["bias"], mean, variance)


@guard("batch_norm_elemt")
def _batch_norm_elemt(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor
) -> None:
    _per_channel(input, weight, bias, mean, invstd)


@guard("rrelu_with_noise")
def _noise(input: Tensor, noise: Tensor) -> None:
    checks.shape(noise, input.shape, like=input)


@guard("internal_{,log_}softmax_backward_data")
def _softmax_backward(grad_output: Tensor, output: Tensor) -> None:
    checks.shape(grad_output, output.shape, like=output)


@guard("internal_compute_linear_combination")
def _linear_combination(input: Tensor, coefficients: Tensor, out: Tensor) -> None:
    checks.rank(input, 1, math.inf)
    checks.shape(coefficients, (None, input.shape[0]), like=input)
    checks.shape(out, (coefficients.shape[0], *input.shape[1:]))
    checks.same_dtype(input, out)
    real = {dtypes.complex64: dtypes.float32, dtypes.complex128: dtypes.float64}
    checks.dtype_in(coefficients, [real.get(input.dtype, input.dtype)])


@guard("internal_fft_{c2c,c2r,r2c}")
def _fft_axes(input: Tensor, dim: Shape) -> None:
    is_valid = len(set(dim)) == len(dim) > 0 and all(0 <= axis < input.rank for axis in dim)
    checks.require(is_valid, "dim", f"distinct axes from 0 to {input.rank - 1}", dim)


@guard("internal_fft_c2r")
def _fft_length(input: Tensor, dim: Shape, last_dim_size: int) -> None:
    limit = 2 * input.shape[dim[-1]] - 1
    checks.require(1 <= last_dim_size <= limit, "last_dim_size", f"1 to {limit}", last_dim_size)


class _Ascending(NamedTuple):
    tensor: Tensor

    def verify(self, contents: Contents) -> None:
        values = contents.array(self.tensor)
        if values.ndim and (fallen := values[..., 1:][np.diff(values) < 0]).size:
            checks.refuse(self.tensor.name, "ascending values", f"a fall to {fallen[0]}")


@guard("internal_convert_indices_from_coo_to_csr")
def _coo_rows(input: Tensor, size: int) -> Iterator[Rule]:
    checks.require(size >= 0, "size", "to be at least 0", size)
    yield _indices(input, 0, size)
    yield _Ascending(input)


@guard("internal_convert_indices_from_csr_to_coo")
def _csr_rows(crow_indices: Tensor, col_indices: Tensor) -> Iterator[Rule]:
    checks.rank(col_indices, 1, math.inf)
    checks.shape(crow_indices, (*col_indices.shape[:-1], None), like=col_indices)
    yield _indices(crow_indices, 0, col_indices.shape[-1] + 1)
    yield _Ascending(crow_indices)


@guard("set")
def _set(input: Tensor, source: Tensor, out: Tensor) -> None:
    checks.same_dtype(input, source, out)


@guard("internal_logcumsumexp")
def _logcumsumexp(input: Tensor, out: Tensor) -> None:
    checks.same_dtype(input, out)


@guard("internal_stack")
def _stack(tensors: tuple[Tensor, ...]) -> None:
    checks.require(tensors, "tensors", "a tensor", "none")


@guard("smooth_l1_loss_backward")
def _smooth_l1_backward(input: Tensor) -> None:
    checks.floats(input)


@guard("multi{,label}_margin_loss_backward")
def _margin_backward(grad_output: Tensor, input: Tensor, reduction: int) -> None:
    count = input.shape[0] if input.rank == 2 and grad_output.rank and not reduction else 1
    is_enough = grad_output.size >= count or not input.size
    checks.require(is_enough, "grad_output", f"a size of {count}", grad_output.size)


@guard("{,linalg_}matrix_power")
def _matrix_power(n: int) -> None:
    checks.require(n > -(2**63), "n", "to be above -2^63", n)


class _Finite(NamedTuple):
    tensor: Tensor

    def verify(self, contents: Contents) -> None:
        values = contents.array(self.tensor)
        if (others := values[~np.isfinite(values)]).size:
            checks.refuse(self.tensor.name, "finite values", others[0])


@guard("linalg_eigvals")
def _eigenvalues(input: Tensor) -> Iterator[Rule]:
    yield _Finite(input)


@guard("lu_unpack")
def _lu_unpack(LU_data: Tensor, LU_pivots: Tensor, unpack_pivots: bool) -> None:
    checks.rank(LU_data, 2, math.inf)
    if unpack_pivots:
        checks.shape(LU_pivots, (*LU_data.shape[:-2], min(LU_data.shape[-2:])), like=LU_data)


class _PairedPivots(NamedTuple):
    """Requires negative pivots to come in adjacent pairs.

    Such a pair marks a block of two rows, and LAPACK reads both rows without checking.
    """

    pivots: Tensor

    def verify(self, contents: Contents) -> None:
        is_negative = contents.array(self.pivots) < 0
        is_unpaired = is_negative.cumsum(-1) % 2 == 1
        if is_unpaired[..., -1:].any() or (is_unpaired & ~is_negative).any():
            checks.refuse("pivots", "negative values in pairs", "one alone")


@guard("linalg_ldl_solve")
def _ldl_solve(LD: Tensor, pivots: Tensor, B: Tensor) -> Iterator[Rule]:
    checks.rank(LD, 2, math.inf)
    checks.rank(B, 2, math.inf)
    checks.broadcasts_to(B, (*LD.shape[:-2], *B.shape[-2:]))
    checks.shape(pivots, LD.shape[:-1], like=LD)
    checks.dtype_in(pivots, dtypes.INTEGERS)
    yield _PairedPivots(pivots)

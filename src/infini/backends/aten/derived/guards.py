"""Checks that ATen's kernels leave out, for want of which they crash or reach outside a tensor.

A guard takes the arguments that it names, as ATen will get them, and is written like a contract's
check. Whatever ATen refuses by itself is left to it.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from infini.backends.aten.derived.exceptions import words_of
from infini.contracts import checks
from infini.contracts.checks import IndicesWithin
from infini.core import dtypes
from infini.core.contract import Arguments, Contents, Rule, call_by_name
from infini.core.tensor import Number, Shape, Tensor

Guard = Callable[..., Iterable[Rule] | None]
_GUARDS: dict[str, list[Guard]] = {}


def check(name: str, arguments: Arguments) -> list[Rule]:
    """Refuses what descriptions show to be wrong, and returns the rules on contents."""
    if isinstance(reduction := arguments.get("reduction"), int):
        checks.one_of("reduction", reduction, (0, 1, 2))
    arguments = {**arguments, "operator": name}
    return [
        rule for guard in _GUARDS.get(name, ()) for rule in call_by_name(guard, arguments) or ()
    ]


def guard(names: str) -> Callable[[Guard], None]:
    def register(function: Guard) -> None:
        for name in words_of(names):
            _GUARDS.setdefault(name, []).append(function)

    return register


def _spatial_axes(operator: str) -> int:
    return next(count for count in (1, 2, 3) if f"{count}d" in operator)


def _positive(name: str, sizes: Shape) -> None:
    checks.require(min(sizes, default=1) > 0, name, "positive ints", sizes)


def _indices(tensor: Tensor, low: int, limit: int) -> IndicesWithin:
    checks.dtype_in(tensor, (dtypes.int32, dtypes.int64))
    return IndicesWithin(tensor, low, limit)


class _QuotientFits(NamedTuple):
    """The processor traps when it divides the lowest int by -1."""

    input: Tensor
    other: Tensor | Number

    def verify(self, contents: Contents) -> None:
        other = self.other
        divisors = contents.array(other) if isinstance(other, Tensor) else contents.number(other)
        if self.input.size and np.any(is_minus_one := divisors == -1):
            lowest = -(2 ** (self.input.dtype.bits - 1))
            if np.any(is_minus_one & (contents.array(self.input) == lowest)):
                checks.refuse("other", f"not to be -1 where `input` is {lowest}", -1)


@guard("div divide floor_divide fmod remainder")
def _integer_division(input: Tensor, other: Tensor | Number) -> Iterator[Rule]:
    if input.dtype.is_float:
        return
    if isinstance(other, Number) or checks.broadcast(input.shape, other.shape) is not None:
        yield _QuotientFits(input, other)


@guard("""
    adaptive_avg_pool3d_backward {adaptive,fractional}_max_pool{2,3}d_backward
    {reflection,replication}_pad{1,2,3}d_backward avg_pool{2,3}d_backward
""")
def _same_planes(operator: str, grad_output: Tensor, input: Tensor) -> None:
    axes = _spatial_axes(operator)
    checks.rank(input, axes + 1, axes + 2)
    checks.shape(grad_output, (*input.shape[:-axes], *[None] * axes), like=input)


@guard("{adaptive,fractional}_max_pool{2,3}d_backward max_pool{2,3}d_with_indices_backward")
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
    if "complex" not in input.dtype.name:
        checks.same_dtype(input, coefficients, out)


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

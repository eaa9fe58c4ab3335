"""Matrix products on the system's OpenBLAS, through its C interface."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infini.backends.linked.declaration import link
from infini.backends.linked.library import Library

Array = NDArray[Any]

# This soname has 32-bit sizes. Builds with 64-bit ones have others.
OPENBLAS = Library("openblas", path="libopenblas.so.0")
LARGEST_SIZE = 2**31 - 1
_ROW_MAJOR, _AS_IS, _TRANSPOSED = 101, 111, 112
_GEMM = """cblas_{letter}gemm(
    int layout, int trans_a, int trans_b, int m, int n, int k, {real} alpha,
    const {real}* a, int lda, const {real}* b, int ldb, {real} beta, {real}* c, int ldc)"""

_link = functools.partial(
    link,
    platform="cpu",
    slot=16,
    library=OPENBLAS,
    symbol=[_GEMM.format(letter="s", real="float"), _GEMM.format(letter="d", real="double")],
    returns="void",
    tensors="numpy",
)


def _declines(**tensors: Array | None) -> str | None:
    present = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    first = next(iter(present))
    dtype = present[first].dtype
    if dtype not in (np.float32, np.float64):
        return f"`{first}` needs the dtype float32 or float64, got {dtype}"
    for name, tensor in present.items():
        if tensor.dtype != dtype:
            return f"`{name}` needs the dtype {dtype} like `{first}`, got {tensor.dtype}"
        if max(tensor.shape[-2:], default=0) > LARGEST_SIZE:
            return f"`{name}` needs sizes that fit 32 bits, got shape {tensor.shape}"
    return None


@_link(
    "gemm",
    any_strides=["a", "b", "c", "y"],
    declines=lambda a, b, c, y: _declines(a=a, b=b, c=c, y=y),
)
def gemm(
    blas: Any,
    a: Array,
    b: Array,
    c: Array | None,
    alpha: float,
    beta: float,
    trans_a: int,
    trans_b: int,
    y: Array,
) -> None:
    if c is None:
        beta = 0
    elif beta:
        y[...] = c
    _product(blas, _swapped(a) if trans_a else a, _swapped(b) if trans_b else b, y, alpha, beta)


@_link(
    "matmul",
    any_strides=["input", "other", "out"],
    declines=lambda input, other, out: _declines(input=input, other=other, out=out),
)
def matmul(blas: Any, input: Array, other: Array, out: Array) -> None:
    if other.ndim == 1:
        other, out = other[:, None], out[..., None]
    if input.ndim == 1:
        input, out = input[None], out[..., None, :]
    _product(blas, input, other, out, 1.0, 0.0)


@_link(
    "linear",
    any_strides=["input", "weight", "bias", "out"],
    declines=lambda input, weight, bias, out: _declines(
        input=input, weight=weight, bias=bias, out=out
    ),
)
def linear(blas: Any, input: Array, weight: Array, bias: Array | None, out: Array) -> None:
    if bias is not None:
        out[...] = bias
    if input.ndim == 1:
        input, out = input[None], out[None]
    _product(blas, input, weight.T, out, 1.0, float(bias is not None))


def _swapped(array: Array) -> Array:
    return array.swapaxes(-1, -2)


def _product(blas: Any, a: Array, b: Array, y: Array, alpha: float, beta: float) -> None:
    """`y = alpha * a @ b + beta * y`, where leading axes broadcast to those of `y`."""
    function = blas.cblas_sgemm if y.itemsize == 4 else blas.cblas_dgemm
    if y.ndim == 2:
        return _multiply(function, a, b, y, alpha, beta)
    batch, rows = y.shape[:-2], math.prod(y.shape[:-1])
    is_one_product = b.ndim == 2 and a.shape[:-2] == batch and rows <= LARGEST_SIZE
    if is_one_product and a.flags.c_contiguous and y.flags.c_contiguous:
        a, y = a.reshape(rows, a.shape[-1]), y.reshape(rows, y.shape[-1])
        return _multiply(function, a, b, y, alpha, beta)
    a, b = (np.broadcast_to(_readable(x), (*batch, *x.shape[-2:])) for x in (a, b))
    for index in np.ndindex(batch):
        _multiply(function, a[index], b[index], y[index], alpha, beta)
    return None


def _multiply(
    function: Callable[..., None], a: Array, b: Array, y: Array, alpha: float, beta: float
) -> None:
    transposes_y, ldc = _layout(y)
    if not ldc:
        dense = y.copy()
        _multiply(function, a, b, dense, alpha, beta)
        y[...] = dense
        return None
    if transposes_y == _TRANSPOSED:
        a, b, y = b.T, a.T, y.T
    (trans_a, lda), (trans_b, ldb) = _layout(a), _layout(b)
    if not lda or not ldb:
        return _multiply(function, _readable(a), _readable(b), y, alpha, beta)
    (m, n), k = y.shape, a.shape[1]
    function(_ROW_MAJOR, trans_a, trans_b, m, n, k, alpha, a, lda, b, ldb, beta, y, ldc)
    return None


def _readable(matrices: Array) -> Array:
    return matrices if _layout(matrices)[1] else matrices.copy()


def _layout(matrices: Array) -> tuple[int, int]:
    """Whether BLAS has to transpose each matrix, and the leading dimension, or 0 if it has none.

    A leading dimension is at least 1, is no less than a row's length, and fits 32 bits.
    """
    (rows, columns), (row_step, column_step) = matrices.shape[-2:], matrices.strides[-2:]
    size = matrices.itemsize
    if not rows or not columns:
        return _AS_IS, columns or 1
    if column_step == size or columns == 1:
        leading = row_step // size if rows > 1 else columns
        if columns <= leading <= LARGEST_SIZE:
            return _AS_IS, leading
    if row_step == size or rows == 1:
        leading = column_step // size if columns > 1 else rows
        if rows <= leading <= LARGEST_SIZE:
            return _TRANSPOSED, leading
    return _AS_IS, 0

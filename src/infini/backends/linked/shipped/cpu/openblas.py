"""Matrix products on the system's OpenBLAS, through its C interface."""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infini.backends.linked.declaration import link
from infini.backends.linked.library import Library

Array = NDArray[Any]

# This soname has 32-bit sizes. Builds with 64-bit ones have others.
OPENBLAS = Library("openblas", path="libopenblas.so.0")
LARGEST_SIZE = 2**31 - 1
_ROW_MAJOR, _COLUMN_MAJOR, _AS_IS, _TRANSPOSED = 101, 102, 111, 112
_GEMM = """cblas_{0}gemm(
    int order, int trans_a, int trans_b, int m, int n, int k, {1} alpha,
    const {1}* a, int lda, const {1}* b, int ldb, {1} beta, {1}* c, int ldc)"""
_GEMV = """cblas_{0}gemv(
    int order, int trans, int m, int n, {1} alpha,
    const {1}* a, int lda, const {1}* x, int incx, {1} beta, {1}* y, int incy)"""
_REALS = {"s": "float", "d": "double"}

_link = functools.partial(
    link,
    platform="cpu",
    slot=16,
    library=OPENBLAS,
    symbol=[text.format(*real) for text in (_GEMM, _GEMV) for real in _REALS.items()],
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
        beta = 0.0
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
    if y.ndim > 2:
        return _batched(blas, a, b, y, alpha, beta)
    (m, n), k, size = y.shape, a.shape[1], y.itemsize
    order_a, lda, order_b, ldb, order, ldc = _layouts(
        m, n, k, size, a.strides, b.strides, y.strides
    )
    if not (lda and ldb and ldc):
        dense = y if ldc else y.copy()
        _product(blas, a if lda else a.copy(), b if ldb else b.copy(), dense, alpha, beta)
        if not ldc:
            y[...] = dense
    elif m == 1 and k:  # Here gemm is several times slower. With a `k` of 0, gemv ignores `beta`.
        gemv = blas.cblas_sgemv if size == 4 else blas.cblas_dgemv
        step_a, step_y = 1 if order_a == _ROW_MAJOR else lda, 1 if order == _ROW_MAJOR else ldc
        gemv(order_b, _TRANSPOSED, k, n, alpha, b, ldb, a, step_a, beta, y, step_y)
    else:
        gemm = blas.cblas_sgemm if size == 4 else blas.cblas_dgemm
        trans_a = _AS_IS if order_a == order else _TRANSPOSED
        trans_b = _AS_IS if order_b == order else _TRANSPOSED
        gemm(order, trans_a, trans_b, m, n, k, alpha, a, lda, b, ldb, beta, y, ldc)
    return None


def _batched(blas: Any, a: Array, b: Array, y: Array, alpha: float, beta: float) -> None:
    batch, rows = y.shape[:-2], math.prod(y.shape[:-1])
    is_one_product = b.ndim == 2 and a.shape[:-2] == batch and rows <= LARGEST_SIZE
    if is_one_product and a.flags.c_contiguous and y.flags.c_contiguous:
        _product(blas, a.reshape(rows, a.shape[-1]), b, y.reshape(rows, y.shape[-1]), alpha, beta)
        return
    a, b = (np.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (a, b))
    for index in np.ndindex(batch):
        _product(blas, a[index], b[index], y[index], alpha, beta)


@functools.lru_cache(maxsize=1024)
def _layouts(m: int, n: int, k: int, size: int, *strides: tuple[int, ...]) -> tuple[int, ...]:
    """The order and the leading dimension of `a`, `b` and `y`."""
    pairs = zip(((m, k), (k, n), (m, n)), strides, strict=True)
    return sum((_layout(*shape, *(step // size for step in steps)) for shape, steps in pairs), ())


def _layout(rows: int, columns: int, row_step: int, column_step: int) -> tuple[int, int]:
    """A matrix's order, and its leading dimension, or 0 if BLAS cannot describe it.

    A leading dimension is at least 1, is no less than a line's length, and fits 32 bits.
    """
    if not rows or not columns:
        return _ROW_MAJOR, columns or 1
    if column_step == 1 or columns == 1:
        leading = row_step if rows > 1 else columns
        if columns <= leading <= LARGEST_SIZE:
            return _ROW_MAJOR, leading
    if row_step == 1 or rows == 1:
        leading = column_step if columns > 1 else rows
        if rows <= leading <= LARGEST_SIZE:
            return _COLUMN_MAJOR, leading
    return _ROW_MAJOR, 0

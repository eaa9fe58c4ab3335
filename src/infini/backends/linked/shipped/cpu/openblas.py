"""Matrix products on the system's OpenBLAS, through its C interface."""

import ctypes
import functools
import math
import os
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from infini.backends.linked import location
from infini.backends.linked.declaration import link
from infini.backends.linked.library import Library
from infini.core import memory
from infini.core.tensor import Shape
from infini.runtime.forking import delays_fork

Array = NDArray[Any]

OPENBLAS = Library("openblas", path="libopenblas.so.0")
LARGEST_SIZE = 2**31 - 1
_BYTES_PER_THREAD = 144 * memory.MIB
"""The memory that each of OpenBLAS's threads needs for its buffer and its stack."""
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
    # OpenBLAS asks for its buffers again and again until it gets them.
    wanted = _BYTES_PER_THREAD * (len(os.sched_getaffinity(0)) + 1)
    if memory.limit() is not None and not memory.has_room(wanted):
        return f"OpenBLAS needs up to {wanted // memory.MIB} MiB, and the memory limit leaves less"
    return "this OpenBLAS was built with 64-bit integers" if _has_wide_integers() else None


@functools.cache
def _has_wide_integers() -> bool:
    """Whether OpenBLAS was built with 64-bit integers. Distributions give such a build another
    soname, but a build from source may keep the usual one."""
    try:
        describe = ctypes.CDLL(str(location.locate(OPENBLAS).file)).openblas_get_config
    except (OSError, AttributeError):  # The slot reports a library that does not load.
        return False
    describe.restype = ctypes.c_char_p
    return b"USE64BITINT" in describe()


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
    _product(blas, a, b, y, alpha, beta, trans_a, trans_b)


@_link(
    "matmul",
    any_strides=["input", "other", "out"],
    declines=lambda input, other, out: _declines(input=input, other=other, out=out),
)
def matmul(blas: Any, input: Array, other: Array, out: Array) -> None:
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
    _product(blas, input, weight, out, 1.0, 0.0 if bias is None else 1.0, 0, 1)


@delays_fork  # A fork stops OpenBLAS's threads, for which a call under way would wait for ever.
def _product(
    blas: Any,
    a: Array,
    b: Array,
    y: Array,
    alpha: float,
    beta: float,
    swap_a: int = 0,
    swap_b: int = 0,
) -> None:
    """`y = alpha * a @ b + beta * y`, where `a` and `b` may first be transposed."""
    found = _call(a.shape, a.strides, swap_a, b.shape, b.strides, swap_b, y.strides, y.itemsize)
    if found is None:
        a, b = (x.swapaxes(-1, -2) if swap else x for x, swap in ((a, swap_a), (b, swap_b)))
        return _in_parts(blas, a, b, y, alpha, beta)
    name, order, trans_a, trans_b, m, n, k, lda, ldb, ldc = found
    if trans_a:
        getattr(blas, name)(order, trans_a, trans_b, m, n, k, alpha, a, lda, b, ldb, beta, y, ldc)
    else:
        getattr(blas, name)(order, trans_b, k, n, alpha, b, ldb, a, lda, beta, y, ldc)
    return None


def _in_parts(blas: Any, a: Array, b: Array, y: Array, alpha: float, beta: float) -> None:
    """Computes the product in several calls, for a batch or for strides that BLAS cannot
    describe."""
    if b.ndim == 1:
        b, y = b[:, None], y[..., None]
    if a.ndim == 1:
        a, y = a[None], y[..., None, :]
    batch, rows = y.shape[:-2], math.prod(y.shape[:-1])
    is_one_product = b.ndim == 2 and a.shape[:-2] == batch and rows <= LARGEST_SIZE
    if not batch:
        a, b, dense = (
            x if _layout(x.shape, x.strides, x.itemsize)[1] else x.copy() for x in (a, b, y)
        )
        _product(blas, a, b, dense, alpha, beta)
        if dense is not y:
            y[...] = dense
    elif is_one_product and a.flags.c_contiguous and y.flags.c_contiguous:
        _product(blas, a.reshape(rows, a.shape[-1]), b, y.reshape(rows, y.shape[-1]), alpha, beta)
    else:
        a, b = (np.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (a, b))
        for index in np.ndindex(batch):
            _product(blas, a[index], b[index], y[index], alpha, beta)


class _Call(NamedTuple):
    function: str
    order: int
    trans_a: int
    """This is 0 for gemv, where `a` and `y` are vectors with the strides `lda` and `ldc`."""
    trans_b: int
    m: int
    n: int
    k: int
    lda: int
    ldb: int
    ldc: int


@functools.lru_cache(maxsize=1024)
def _call(
    shape_a: Shape,
    strides_a: Shape,
    swap_a: int,
    shape_b: Shape,
    strides_b: Shape,
    swap_b: int,
    strides_y: Shape,
    size: int,
) -> _Call | None:
    """The one call that makes the product, if there is one. Strides are in bytes."""
    if max(len(shape_a), len(shape_b), len(strides_y)) > 2:
        return None
    if len(shape_b) == 1:
        shape_b, strides_b, strides_y = (*shape_b, 1), (*strides_b, 0), (*strides_y, 0)
    if len(shape_a) == 1:
        shape_a, strides_a, strides_y = (1, *shape_a), (0, *strides_a), (0, *strides_y)
    if swap_a:
        shape_a, strides_a = shape_a[::-1], strides_a[::-1]
    if swap_b:
        shape_b, strides_b = shape_b[::-1], strides_b[::-1]
    (m, k), n, prefix = shape_a, shape_b[1], "cblas_s" if size == 4 else "cblas_d"
    order_a, lda = _layout(shape_a, strides_a, size)
    order_b, ldb = _layout(shape_b, strides_b, size)
    order, ldc = _layout((m, n), strides_y, size)
    if not (lda and ldb and ldc):
        return None
    if m == 1 and k:  # Here gemm is several times slower. With a `k` of 0, gemv ignores `beta`.
        lda, ldc = 1 if order_a == _ROW_MAJOR else lda, 1 if order == _ROW_MAJOR else ldc
        return _Call(f"{prefix}gemv", order_b, 0, _TRANSPOSED, m, n, k, lda, ldb, ldc)
    trans_a, trans_b = (_AS_IS if each == order else _TRANSPOSED for each in (order_a, order_b))
    return _Call(f"{prefix}gemm", order, trans_a, trans_b, m, n, k, lda, ldb, ldc)


def _layout(shape: Shape, strides: Shape, size: int) -> tuple[int, int]:
    """A matrix's order, and its leading dimension, or 0 if BLAS cannot describe it.

    A leading dimension is at least 1, is no less than a line's length, and fits 32 bits.
    """
    (rows, columns), (row_step, column_step) = shape, (step // size for step in strides)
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

"""Hands an adapter NumPy arrays over the caller's memory. Inputs are read-only."""

import functools
import itertools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from infini.backends.linked import staging
from infini.backends.linked.staging import Layout, Passed, Run
from infini.core import dtypes
from infini.core.dtypes import DType
from infini.core.errors import Declined, InvalidArgument
from infini.core.tensor import Library, Number, Overlap, Tensor
from infini.dispatch.call import Call
from infini.runtime import _launcher, readers
from infini.runtime.plan import Operands, Work


def device(call: Call) -> object:
    return str(call.device)


def without_data(view: Tensor) -> object:
    return np.broadcast_to(np.zeros((), _dtype(view.dtype)), view.shape)


def constant(value: Any) -> Any:
    if isinstance(value, Number):
        return value.read(())
    return _dtype(value) if isinstance(value, DType) else value


def _dtype(dtype: DType) -> np.dtype[Any]:
    if dtype is dtypes.complex32:
        raise Declined("it takes NumPy arrays, and NumPy has no complex32")
    return dtype.numpy


def work(
    call: Call, adapter: Callable[..., object], passed: Sequence[Passed], is_raw: bool
) -> Work:
    """Plans a call of the adapter. `is_raw` is ignored, since arrays are always aligned here."""
    for tensor in call.tensors:
        _dtype(tensor.dtype)
    staged = functools.partial(_run_staged, call.name, call.verifier(), adapter, passed)
    if all(each.is_ready(call, Library.NUMPY, Library.TORCH) for each in passed):
        return Work(function=_direct(call, adapter, passed, staged))
    return Work(function=staged)


def _run_staged(
    name: str,
    verify: Run,
    adapter: Callable[..., object],
    passed: Sequence[Passed],
    operands: Operands,
) -> None:
    copies = []

    def stage(value: Any, layout: Layout) -> Any:
        if not isinstance(value, Tensor):
            return value.read(operands) if isinstance(value, Number) else constant(value)
        argument, source = value.argument, operands[value.argument.operand]
        array = readers.contents(value, source, argument.is_written)
        is_conjugated = staging.may_be_conjugated(value) and source.is_conj()
        is_in_place = layout.fits(value) and argument.overlap == Overlap.NONE
        if is_in_place and array.flags.aligned and not is_conjugated:
            return array
        # An output is copied in as well, since an operator may leave parts of it as they are.
        dense = np.array(array.conj() if is_conjugated else array, order="C")
        dense.flags.writeable = argument.is_written
        if argument.is_written:
            copies.append((array, dense, is_conjugated))
        return dense

    verify(operands)
    try:
        arguments = staging.map_values(stage, passed)
    except InvalidArgument as refusal:
        raise refusal.for_operator(name) from None
    except MemoryError as error:
        raise MemoryError(f"{name}: cannot allocate a contiguous copy: {error}") from None
    adapter(*arguments)
    for array, dense, is_conjugated in copies:
        array[...] = dense.conj() if is_conjugated else dense


def _direct(
    call: Call, adapter: Callable[..., object], passed: Sequence[Passed], staged: Run
) -> Run:
    """Returns a fast path that copies nothing. A call that needs more falls back to `staged`."""
    sources = tuple(map(_source, passed))
    verify, adapter_arguments = call.verifier(), _launcher.adapter_arguments
    has_rules = bool(verify.rules)

    def run(operands: Operands) -> None:
        arguments = adapter_arguments(operands, sources)
        if arguments is None:
            return staged(operands)
        if has_rules:
            verify(operands)
        adapter(*arguments)
        return None

    return run


def _source(passed: Passed) -> tuple[int | None, object, bytes | None]:
    """Describes an argument for providers.c: the index of its operand if it has one, its constant
    value or its dtype, and a tensor's `Form`."""
    view = passed.value
    if not isinstance(view, Tensor):
        return passed.operand, constant(view) if passed.operand is None else None, None
    axes = itertools.chain.from_iterable(zip(view.shape, view.strides, strict=True))
    words = (view.dtype.code, view.argument.is_written, *axes)
    return passed.operand, view.dtype.numpy, struct.pack(f"{len(words)}q", *words)

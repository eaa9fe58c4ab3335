"""Hands an adapter torch tensors, on the caller's device and stream."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from infini.backends.linked import staging
from infini.backends.linked.staging import Layout, Passed, Run
from infini.core import platforms
from infini.core.dtypes import DType
from infini.core.tensor import Library, Number, Tensor
from infini.dispatch import torch_bridge
from infini.dispatch.call import Call
from infini.runtime.plan import Operands, Work


def device(call: Call) -> object:
    return torch.device(str(call.device))


def without_data(view: Tensor) -> object:
    return torch.empty(view.shape, dtype=torch_bridge.torch_dtype(view.dtype), device="meta")


def constant(value: Any) -> Any:
    if isinstance(value, Number):
        return value.read(())
    return torch_bridge.torch_dtype(value) if isinstance(value, DType) else value


def work(
    call: Call, adapter: Callable[..., object], passed: Sequence[Passed], is_raw: bool
) -> Work:
    """Plans a call of the adapter. `is_raw` means that the adapter may access the tensors' memory
    without torch."""
    realigns = is_raw and call.device == platforms.HOST
    staged = torch_bridge.work(call, functools.partial(_run_staged, adapter, passed, realigns))
    if staged.function and all(each.is_ready(call, Library.TORCH) for each in passed):
        return Work(function=_direct(call, adapter, passed, realigns, staged.function))
    return staged


def _run_staged(
    adapter: Callable[..., object],
    passed: Sequence[Passed],
    realigns: bool,
    running: torch_bridge.Running,
) -> None:
    copies = []

    def stage(value: Any, layout: Layout) -> Any:
        wrapped = running.value(value)
        if not isinstance(value, Tensor):
            return wrapped
        is_misaligned = realigns and wrapped.data_ptr() % value.dtype.size
        if layout.fits(value) and not is_misaligned and not wrapped.is_conj():
            return wrapped
        # An output is copied in as well, since an operator may leave parts of it as they are.
        dense = wrapped.clone(memory_format=torch.contiguous_format)
        if value.argument.is_written:
            copies.append((wrapped, dense))
        return dense

    adapter(*staging.map_values(stage, passed))
    for tensor, dense in copies:
        tensor.copy_(dense)


def _direct(
    call: Call,
    adapter: Callable[..., object],
    passed: Sequence[Passed],
    realigns: bool,
    staged: Run,
) -> Run:
    """Returns a fast path that wraps and copies nothing. A call under autocast, or with a
    misaligned tensor, falls back to `staged`."""
    constants: list[Any] = []
    places = []
    for each in passed:
        if each.operand is None:
            constants.insert(0, constant(each.value))
        places.append(-len(constants) if each.operand is None else each.operand)
    tail = tuple(constants)
    pick = operator.itemgetter(*places) if len(places) > 1 else lambda row: [row[n] for n in places]
    tensors = [value for value, _ in passed if isinstance(value, Tensor)]
    alignments = [(each.argument.operand, each.dtype.size) for each in tensors if realigns]
    verify = call.verifier()
    has_rules = bool(verify.rules)
    is_autocast, inference_mode = torch._C._is_any_autocast_enabled, torch._C._InferenceMode

    def run(operands: Operands) -> None:
        if is_autocast():
            return staged(operands)
        for operand, size in alignments:
            if operands[operand].data_ptr() % size:
                return staged(operands)
        if has_rules:
            verify(operands)
        with inference_mode(True):
            adapter(*pick(operands + tail))
        return None

    guard = torch_bridge.stream_guard(call)

    def run_on_stream(operands: Operands) -> None:
        with guard(operands):
            run(operands)

    return run if call.device == platforms.HOST else run_on_stream

"""Runs a contract's cases on one slot, and compares the results with the reference.

The test suite uses this module too.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from infini import backends, samples
from infini.core import dtypes
from infini.core.contract import Contract, call_by_name
from infini.core.dtypes import DType
from infini.core.errors import BrokenKernel, RefusedNotImplementedError
from infini.dispatch.planner import Planner
from infini.dispatch.selection import ATEN_SLOT
from infini.formats.packed import PackedWeight
from infini.runtime import _launcher
from infini.samples.arguments import bound as bound
from infini.samples.arguments import to_numpy, widened
from infini.samples.arguments import to_torch as to_torch
from infini.samples.generators import Array, InputGenerator
from infini.samples.guarded import Guarded
from infini.samples.registry import Case

Arguments = dict[str, Any]


def cases(contract: Contract, dtype: DType) -> Iterator[Case]:
    """Yields the contract's cases with all outputs allocated and filled with sentinel values."""
    draw = InputGenerator(dtype, contract.name)
    for case in samples.cases(contract, dtype):
        yield case._replace(arguments=with_outputs(contract, case.arguments, draw))


def with_outputs(contract: Contract, arguments: Arguments, draw: InputGenerator) -> Arguments:
    pending = bound(contract, arguments).pending
    return {**arguments, **{out.name: draw.output(*out.shape, dtype=out.dtype) for out in pending}}


def map_tensors(function: Callable[[Any], Any], arguments: Arguments) -> Arguments:
    def apply(value: Any) -> Any:
        if isinstance(value, list):
            return [apply(item) for item in value]
        if isinstance(value, PackedWeight):
            return PackedWeight(*map(apply, value))
        return function(value) if hasattr(value, "shape") else value

    return {name: apply(value) for name, value in arguments.items()}


def reference(contract: Contract, case: Case) -> Arguments:
    """Runs the PyTorch slot on float64 copies of the arguments, and returns the copies.

    A case with `exact_dtypes` keeps its dtypes.
    """
    arguments = map_tensors(np.ndarray.copy if case.exact_dtypes else widened, case.arguments)
    if contract.round_inputs:
        arguments |= call_by_name(contract.round_inputs, arguments)
    for name, value in case.arguments.items():
        if isinstance(value, DType) and value.is_float and not case.exact_dtypes:
            arguments[name] = dtypes.float64
    _launcher.Operator(Planner(backends.EVERYTHING, contract))(
        **arguments, implementation_index=ATEN_SLOT
    )
    return arguments


def on_device(contract: Contract, arguments: Arguments, device: str) -> Arguments:
    """Returns the arguments with each array copied to a torch tensor on `device`.

    The tensors in the contract's `on_host` stay on the CPU.
    """
    copies = map_tensors(lambda array: to_torch(array.copy()), arguments)
    movable = {name: value for name, value in copies.items() if name not in contract.on_host}
    return {**copies, **map_tensors(lambda tensor: tensor.to(device), movable)}


def run_on_device(contract: Contract, case: Case, slot: int, device: str) -> Arguments:
    """Runs the slot on torch copies of the arguments, and returns the copies as arrays."""
    from infini import ops

    arguments = on_device(contract, case.arguments, device)
    for name in case.fixed_layouts:
        arguments[name] = to_torch(case.arguments[name].copy("K")).to(device)
    getattr(ops, contract.name)(**arguments, implementation_index=slot)
    return map_tensors(to_numpy, arguments)


def run_guarded(
    contract: Contract,
    case: Case,
    slot: int,
    device: str | None,
    layout: str,
    function: Callable[..., object] | None = None,
) -> Arguments:
    """Like `run_on_device`, but raises `AssertionError` if a byte beside a tensor is written.

    With no `device`, the slot gets NumPy arrays. An operator that is not in `ops` needs its
    `function`.
    """
    from infini import ops

    written = {tensor.name for tensor in bound(contract, case.arguments).written}
    copies: dict[int, tuple[str, Guarded]] = {}

    def place(name: str, array: Array) -> Any:
        where = "cpu" if device and name in contract.on_host else device
        copy = Guarded(
            array, "dense" if name in case.fixed_layouts else layout, where, name in written
        )
        copies[id(copy.tensor)] = name, copy
        return copy.tensor

    def collect(tensor: Any) -> Array:
        name, copy = copies[id(tensor)]
        values, strays = copy.collect()
        if strays:
            raise AssertionError(f"{case.label}: {strays} bytes outside `{name}` were written")
        return values

    arguments: Arguments = {}
    for name, value in case.arguments.items():
        arguments |= map_tensors(functools.partial(place, name), {name: value})
    (function or getattr(ops, contract.name))(**arguments, implementation_index=slot)
    return map_tensors(collect, arguments)


def is_declined(error: BaseException) -> bool:
    """Whether `error` means that the slot declined the call before running, which is no failure."""
    is_refusal = isinstance(error, RefusedNotImplementedError)
    return is_refusal and "no slot accepts this call" in str(error)


def summary(error: BaseException) -> str:
    """Returns the error's first line, or for a kernel that did not compile, the whole message.

    A compiler's message gives the reason after the source, so its first line is not enough.
    """
    if isinstance(error, BrokenKernel):
        return str(error).partition("): ")[2].strip()
    return f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0]


def compare(
    contract: Contract, case: Case, dtype: DType, actual: Arguments, expected: Arguments
) -> None:
    """Raises `AssertionError` unless outputs are within tolerance and inputs are unchanged."""
    written = {tensor.name for tensor in bound(contract, case.arguments).written}
    for name, before in case.arguments.items():
        if name in case.unspecified:
            continue
        if name in written and case.judge is None:
            stored = dtypes.BY_NAME[before.real.dtype.name]
            # The tolerance is the looser of those for the inputs' dtype and the output's.
            bounds = map(contract.tolerance.of, (dtype, stored) if stored.is_float else (stored,))
            rtol, atol = map(max, zip((0.0, 0.0), *bounds, strict=True))
            atol *= _scale_of(expected[name]) if atol else 1
            assert_close(f"{case.label}: `{name}`", actual[name], expected[name], rtol, atol)
        elif name not in written and isinstance(before, np.ndarray):
            assert_close(f"{case.label}: the input `{name}`", actual[name], before, 0, 0)
        elif name not in written and isinstance(before, list):
            for item, after in zip(before, actual[name], strict=True):
                if isinstance(item, np.ndarray):
                    assert_close(f"{case.label}: an input in `{name}`", after, item, 0, 0)
    if case.judge is not None:
        case.judge(actual)


def _scale_of(result: Array) -> float:
    """Returns the result's largest finite magnitude, up to 1, by which `atol` is multiplied.

    A fixed `atol` would pass any result that is smaller than itself, such as a long softmax. A
    single value does not show a scale, since it may be small by cancellation.
    """
    if result.size == 1:
        return 1
    sizes = abs(widened(result)).astype(np.float64)
    return min(float(np.max(sizes, initial=0, where=np.isfinite(sizes))), 1)


def assert_close(what: str, actual: Array, expected: Array, rtol: float, atol: float) -> None:
    """Asserts that the arrays agree within tolerance. NaN and infinities must match exactly."""
    if rtol or atol or actual.dtype != expected.dtype:
        wide = np.complex128 if expected.dtype.kind == "c" else np.float64
        actual, expected = actual.astype(wide), expected.astype(wide)
    with np.errstate(invalid="ignore", over="ignore"):
        is_right = (actual == expected) | ((actual != actual) & (expected != expected))
        if rtol or atol:
            is_right |= np.isfinite(expected) & (
                abs(actual - expected) <= atol + rtol * abs(expected)
            )
    if wrong := [tuple(place) for place in np.argwhere(~is_right)[:3].tolist()]:
        examples = "; ".join(f"{place}: {actual[place]}, not {expected[place]}" for place in wrong)
        count = np.count_nonzero(~is_right)
        raise AssertionError(f"{what} is wrong in {count} of {actual.size} places. At {examples}")

"""Measures the overhead of a linked call on contiguous tensors, beyond the library's own time."""

import contextlib
import ctypes
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from infini import conformance, ops, samples
from infini.backends import REGISTRY
from infini.backends.linked import c_functions, calls, glue, providers, resolution
from infini.backends.linked.providers import Inactive, Provider
from infini.backends.linked.resolution import Kind
from infini.bench import timing
from infini.core import platforms
from infini.core.contract import Contract
from infini.core.errors import Declined
from infini.dispatch.call import Call
from infini.dispatch.planner import Planner
from infini.runtime import _launcher
from infini.runtime.plan import Work

_BATCH = 200


class Overhead(NamedTuple):
    platform: str
    operator: str
    slot: int
    call_seconds: float
    library_seconds: float
    tensors: str
    """The kind that the caller passed: `torch` or `numpy`."""


def measure(rounds: int, say: Callable[[str], None]) -> Iterator[Overhead]:
    """Measures each provider that can run here, and says why an installed one cannot."""
    for provider in providers.declared():
        is_wanted = REGISTRY.selects(provider.operator, provider.slot)
        if not is_wanted or not platforms.find(provider.platform):
            continue
        found = resolution.resolve(provider)
        takes_arrays = provider.platform == "cpu" and found.kind in (Kind.C, Kind.PYTHON)
        for tensors in ["torch", "numpy"][: 1 + takes_arrays] if found.file or found.kind else ():
            try:
                yield _measure(provider, tensors, rounds)
            except (Exception, SystemExit) as error:  # An adapter can raise anything.
                say(f"  {provider.function_name} is not timed: {error}")


def _measure(provider: Provider, tensors: str, rounds: int) -> Overhead:
    """Times the smallest sample call that the provider serves, and its library's part of that."""
    function = resolution.function(provider)
    contract = cast(Contract, REGISTRY.contract(provider.operator))
    device = platforms.known()[provider.platform].device_type
    values = _smallest_sample(provider, contract, device, tensors)
    operator, slot = getattr(ops, provider.operator), provider.slot

    def whole() -> None:
        for _ in range(_BATCH):
            operator(*values, implementation_index=slot)

    rivals, kind = {"call": whole}, resolution.resolve(provider).kind
    if kind in (Kind.CPP, Kind.SCHEMA):
        rivals["library"] = _replayed(provider, contract, function, values)
    totals = timing.race({name: [_awaited(each, device)] for name, each in rivals.items()}, rounds)
    if "library" not in totals:
        totals["library"], rest = _in_place(provider, contract, values, rounds)
        if kind is Kind.PYTHON:  # Its own time may vary between rounds by more than the rest takes.
            totals["call"] = totals["library"] + rest
    call, own = totals["call"] / _BATCH, totals["library"] / _BATCH
    return Overhead(provider.platform, provider.operator, slot, call, own, tensors)


def _smallest_sample(
    provider: Provider, contract: Contract, device: str, tensors: str
) -> list[Any]:
    """Returns the positional arguments of the smallest sample call that has no empty tensor and
    that the provider accepts."""
    tested = contract.tested_dtypes if samples.has_cases(contract) else ()
    for dtype in sorted(tested, key=lambda dtype: dtype.name != "float32"):
        for arrays in sorted((c.arguments for c in conformance.cases(contract, dtype)), key=_size):
            call = conformance.bound(contract, arrays)
            if not all(tensor.size for tensor in call.tensors):
                continue
            if tensors == "torch":
                arguments = conformance.on_device(contract, arrays, device)
            else:
                arguments = conformance.map_tensors(np.copy, arrays)
            values = [arguments.get(each.name, each.default) for each in call.signature]
            with contextlib.suppress(Declined):
                _with_adapter(provider, contract, None)(*values)
                return values
    raise Inactive("it accepts none of the operator's sample calls")


def _size(arguments: conformance.Arguments) -> int:
    return sum(getattr(value, "size", 0) for value in arguments.values())


def _with_adapter(
    provider: Provider, contract: Contract, adapter: calls.Adapter | None
) -> _launcher.Operator:
    class Substituting(Planner):
        def choose(self, call: Call) -> tuple[int, Work]:
            return provider.slot, calls.plan(provider, call, adapter)

    return _launcher.Operator(Substituting(REGISTRY, contract))


def _replayed(
    provider: Provider, contract: Contract, function: Callable[..., Any], values: list[Any]
) -> Callable[[], None]:
    """Returns a function that makes a batch of the adapter's calls to a C++ function or a
    dispatcher operator, without the adapter."""
    made: list[timing.Call] = []

    def record(*arguments: Any, **keywords: Any) -> Any:
        # A C++ function is called through glue, which can repeat the call in a C++ loop.
        if isinstance(function, functools.partial):
            made.append(functools.partial(glue.repeated(function, _BATCH), *arguments, **keywords))
        else:
            made.extend([functools.partial(function, *arguments, **keywords)] * _BATCH)
        return function(*arguments, **keywords)

    form = resolution.resolve(provider).form or provider
    adapter = functools.partial(provider.adapter, form.converted(record))
    _with_adapter(provider, contract, adapter)(*values)

    @torch.inference_mode()
    def batch() -> None:
        for call in made:
            call()

    return batch


def _in_place(
    provider: Provider, contract: Contract, values: list[Any], rounds: int
) -> tuple[float, float]:
    """Returns the seconds that a batch of calls spends inside C functions or a Python provider, and
    the seconds that it spends outside them.

    C functions cannot be replayed, since some free what others have made. So each is timed where it
    is called, less the time of passing its arguments to a function that does nothing.
    """
    total = [0.0]

    def timed(function: Callable[..., Any], nothing: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            start = time.perf_counter()
            nothing(*arguments)
            middle = time.perf_counter()
            result = function(*arguments)
            total[0] += time.perf_counter() - middle - (middle - start)
            return result

        return run

    file = resolution.resolve(provider).file
    if file and provider.interface:
        observer = functools.partial(timed, nothing=ctypes.CDLL(None)["pthread_self"])
        functions = c_functions.bind(file, provider.interface, provider.operator, observer)
        adapter: calls.Adapter = functools.partial(provider.adapter, functions)
    else:
        adapter = timed(provider.adapter, lambda *arguments: None)
    operator, inside, outside = _with_adapter(provider, contract, adapter), [], []
    for _ in range(rounds):
        total[0], start = 0, time.perf_counter()
        for _ in range(_BATCH):
            operator(*values)
        outside.append(time.perf_counter() - start - total[0])
        inside.append(total[0])
    return max(statistics.median(inside), 0), statistics.median(outside)


def _awaited(batch: timing.Call, device: str) -> timing.Call:
    synchronize = getattr(getattr(torch, device), "synchronize", lambda: None)
    return lambda: (batch(), synchronize())

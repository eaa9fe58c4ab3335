"""What a linked call on dense tensors costs beside the library's own time."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import torch

from infini import conformance, ops
from infini.backends import REGISTRY
from infini.backends.linked import calls, glue, providers, resolution
from infini.backends.linked.providers import Inactive, Provider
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


def measure(rounds: int, say: Callable[[str], None]) -> Iterator[Overhead]:
    """For each provider that can run here. It says why one that is installed cannot."""
    for provider in providers.declared():
        is_wanted = REGISTRY.selects(provider.operator, provider.slot)
        if is_wanted and platforms.find(provider.platform) and resolution.resolve(provider).file:
            try:
                yield _measure(provider, rounds)
            except Inactive as error:
                say(f"  {provider.function_name} is not timed: {error}")


def _measure(provider: Provider, rounds: int) -> Overhead:
    """Times the smallest sample call that the provider serves, and its function alone."""
    function = resolution.function(provider)
    contract = cast(Contract, REGISTRY.contract(provider.operator))
    device = platforms.PLATFORMS[provider.platform].device_type
    operator = functools.partial(
        getattr(ops, provider.operator), implementation_index=provider.slot
    )
    for arguments in _samples(contract, device):
        if library := _library_alone(function, provider, contract, arguments):
            rivals = {"call": _batch(functools.partial(operator, **arguments)), "library": library}
            finished = {name: [_awaited(batch, device)] for name, batch in rivals.items()}
            call, alone = (total / _BATCH for total in timing.race(finished, rounds).values())
            return Overhead(provider.platform, provider.operator, provider.slot, call, alone)
    raise Inactive("it accepts none of the operator's sample calls")


def _samples(contract: Contract, device: str) -> Iterator[conformance.Arguments]:
    """Smallest first."""
    for dtype in sorted(contract.tested_dtypes, key=lambda dtype: dtype.name != "float32"):
        for arrays in sorted((c.arguments for c in conformance.cases(contract, dtype)), key=_size):
            arguments = conformance.map_tensors(lambda a: conformance.to_torch(a.copy()), arrays)
            movable = {name: v for name, v in arguments.items() if name not in contract.on_host}
            yield arguments | conformance.map_tensors(lambda tensor: tensor.to(device), movable)


def _size(arguments: conformance.Arguments) -> int:
    return sum(getattr(value, "size", 0) for value in arguments.values())


def _library_alone(
    function: Callable[..., Any],
    provider: Provider,
    contract: Contract,
    arguments: conformance.Arguments,
) -> timing.Call | None:
    """A batch of the calls that the adapter makes, unless it makes none."""
    made: list[timing.Call] = []

    def record(*values: Any, **keywords: Any) -> Any:
        if isinstance(function, functools.partial):  # Glue can loop in C++.
            made.append(functools.partial(glue.repeated(function, _BATCH), *values, **keywords))
        else:
            made.append(_batch(functools.partial(function, *values, **keywords)))
        return function(*values, **keywords)

    class Recording(Planner):
        def choose(self, call: Call) -> tuple[int, Work]:
            return provider.slot, calls.plan(provider, call, record)

    with contextlib.suppress(Declined):
        _launcher.Operator(Recording(REGISTRY, contract))(**arguments)
    return torch.inference_mode()(lambda: [batch() for batch in made]) if made else None


def _batch(call: timing.Call) -> Callable[[], None]:
    def batch() -> None:
        for _ in range(_BATCH):
            call()

    return batch


def _awaited(batch: timing.Call, device: str) -> timing.Call:
    synchronize = getattr(torch, device).synchronize
    return lambda: (batch(), synchronize())

"""An operator's slots as rivals: which to time, on what, and what became of each."""

import functools
import statistics
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from infini import conformance, samples
from infini.backends import REGISTRY, triton
from infini.backends.linked import providers
from infini.bench.timing import Call, Rounds
from infini.core import platforms
from infini.core.contract import CONTRACTS, Contract
from infini.core.dtypes import DType
from infini.core.platforms import Platform
from infini.dispatch.registry import Implementation
from infini.dispatch.selection import FIRST_LINKED_SLOT
from infini.samples.registry import Workload

_LARGEST_CASES = 3


class SlotTime(NamedTuple):
    slot: int
    name: str
    status: str
    """`timed`, `declined` or `failed`."""
    seconds: float | None = None
    quartiles: tuple[float, float] | None = None
    """The lower and upper quartiles of the rounds' times."""
    message: str = ""


def is_interpreted(found: Implementation, platform: Platform) -> bool:
    """Triton's interpreter would take hours over a workload, and is nobody's choice for speed."""
    return platform is platforms.CPU and found.slot == triton.INTERPRETER_SLOT


def worth_timing(contract: Contract, platform: Platform) -> list[Implementation]:
    """Returns the implementations to time, by ascending slot. One that is registered under several
    numbers appears as slot 0, or else under its highest number, as PyTorch does under 8."""
    every = list(REGISTRY.implementations(contract, platform))

    def usual_number(found: Implementation) -> int:
        numbers = [other.slot for other in every if other.plan == found.plan]
        return 0 if 0 in numbers else max(numbers)

    usual = sorted(
        (each for each in every if each.slot == usual_number(each)), key=lambda i: i.slot
    )
    return [found for found in usual if not is_interpreted(found, platform)]


def timeable(platform: Platform) -> dict[str, Contract]:
    """Returns the operators that can be timed: those with workloads, and those with only sample
    calls if they have a linked slot."""
    contracts = [each for each in CONTRACTS.values() if samples.has_workloads(each)]
    for name in {each.operator for each in providers.declared(platform.name)}:
        contract = REGISTRY.contract(name)
        if contract and contract not in contracts and _has_linked_slot(contract, platform):
            contracts += [contract] if samples.has_cases(contract) else []
    return {each.name: each for each in contracts if _has_slot_to_time(each, platform)}


def _has_linked_slot(contract: Contract, platform: Platform) -> bool:
    return any(slot >= FIRST_LINKED_SLOT for slot in REGISTRY.slots(contract, platform))


def _has_slot_to_time(contract: Contract, platform: Platform) -> bool:
    every = REGISTRY.implementations(contract, platform)
    return not all(is_interpreted(found, platform) for found in every)


def workloads(contract: Contract, dtype: DType, more_rows: tuple[int, ...]) -> Iterator[Workload]:
    """Yields the operator's workloads, or its largest sample calls if it has none."""
    if samples.has_workloads(contract):
        yield from samples.workloads(contract, dtype, more_rows)
        return

    def size(arguments: conformance.Arguments) -> int:
        return sum(tensor.size for tensor in conformance.bound(contract, arguments).tensors)

    cases = sorted(conformance.cases(contract, dtype), key=lambda case: -size(case.arguments))
    for case in cases[:_LARGEST_CASES]:
        yield Workload(f"sample: {case.label}", functools.partial(dict, case.arguments))


class Entrants:
    """The slots in the race for one workload. Each is tried first, which also compiles it.

    Raises `NotImplementedError` if none is left, before the race or after it.
    """

    def __init__(self, slots: Sequence[Implementation], try_out: Callable[[int], object]) -> None:
        self._slots = {f"slot {found.slot}": found for found in slots}
        # An exception would keep the workload's tensors alive, through its traceback.
        self._untimed: dict[str, SlotTime] = {}
        for key, found in self._slots.items():
            try:
                try_out(found.slot)
            except (Exception, SystemExit) as error:  # A vendor's code can raise anything.
                if found.slot == 0 and not isinstance(error, NotImplementedError):
                    raise
                self._untimed[key] = _untimed(found, error)
        self._require_one()

    def rivals(self, calls_of: Callable[[int], list[Call]]) -> dict[str, list[Call]]:
        return {k: calls_of(each.slot) for k, each in self._slots.items() if k not in self._untimed}

    @property
    def guests(self) -> Collection[str]:
        return [key for key, found in self._slots.items() if found.slot >= FIRST_LINKED_SLOT]

    def times(self, rounds: Rounds) -> list[SlotTime]:
        self._untimed |= {key: _untimed(self._slots[key], e) for key, e in rounds.errors.items()}
        self._require_one()
        return [
            self._untimed.get(key) or _timed(found, rounds.seconds[key])
            for key, found in self._slots.items()
        ]

    def _require_one(self) -> None:
        if len(self._untimed) == len(self._slots):
            raise NotImplementedError("; ".join(map(why_untimed, self._untimed.values())))


def _timed(found: Implementation, seconds: list[float]) -> SlotTime:
    ranked = sorted(seconds)
    quartiles = ranked[len(ranked) // 4], ranked[-1 - len(ranked) // 4]
    return SlotTime(found.slot, found.name, "timed", statistics.median(ranked), quartiles)


def _untimed(found: Implementation, error: BaseException) -> SlotTime:
    slot, name, line = found.slot, found.name, str(error).strip().partition("\n")[0]
    if conformance.is_declined(error):
        return SlotTime(slot, name, "declined", message=line.split(f" ({name}): ", 1)[-1])
    return SlotTime(slot, name, "failed", message=conformance.summary(error))


def why_untimed(time: SlotTime) -> str:
    return f"slot {time.slot} ({time.name}) {time.status}: {time.message}"

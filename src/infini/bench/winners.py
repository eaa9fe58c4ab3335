"""Finds the order of slots that runs the timed workloads soonest.

An order gives each workload to its first slot that accepts it. So two orders are compared only on
the workloads where they differ, by the geometric mean, in which small and large ones count alike.
"""

import itertools
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from infini.bench.slots import SlotTime
from infini.core.contract import Contract
from infini.dispatch.preference import Order, Slots

LEAST_GAIN = 1.05

Race = Sequence[SlotTime]
"""What became of each slot on one workload."""


class Gain(NamedTuple):
    ratios: list[float]
    """The speed-up of each workload that moves to another slot."""
    is_clear: bool
    """Whether it is large enough, and holds for the new slots' slow rounds and the old's fast."""

    @property
    def mean(self) -> float:
        return statistics.geometric_mean(self.ratios)


def gain(races: Sequence[Race], old: Slots, new: Slots) -> Gain:
    ratios, least = [], []
    for race in races:
        before, after = _server(race, old), _server(race, new)
        if before is after:
            continue
        if not (after.seconds and after.quartiles):
            return Gain([], False)  # A slot that raises does not fall back.
        if before.seconds and before.quartiles:
            ratios.append(before.seconds / after.seconds)
            least.append(before.quartiles[0] / after.quartiles[1])
    mean = statistics.geometric_mean
    return Gain(ratios, bool(ratios) and mean(ratios) >= LEAST_GAIN and mean(least) > 1)


def _server(race: Race, first: Slots) -> SlotTime:
    willing = {time.slot: time for time in race if time.status != "declined"}
    return next(willing[slot] for slot in (*first, *sorted(willing)) if slot in willing)


def best_order(races: Mapping[Contract, Sequence[Race]]) -> Order:
    """Gives an order only to the operators that need one."""
    chosen: dict[str, Slots] = {}
    for contract in sorted(races, key=lambda each: each.target is not None):
        inherited = Order((), chosen).of(contract)
        if own := _best_slots(races[contract], inherited):
            chosen[contract.name] = own
    return Order((), chosen)


def _best_slots(races: Sequence[Race], inherited: Slots) -> Slots:
    """Starts from the order that the operator would have, and takes the clear gains one by one."""
    slots = sorted({time.slot for race in races for time in race})
    failed = {time.slot for race in races for time in race if time.status == "failed"}

    def completed(first: Slots) -> Slots:
        asked = dict.fromkeys((*first, *inherited, *slots))
        return tuple(slot for slot in asked if slot in slots)

    # The slots that raise go last, where they get only what no other accepts.
    order = tuple(sorted(completed(()), key=failed.__contains__))
    while True:
        gains = {moved: gain(races, order, moved) for moved in _moves(order, failed)}
        totals = {m: sum(map(math.log, each.ratios)) for m, each in gains.items() if each.is_clear}
        if not totals:
            break
        order = max(totals, key=totals.__getitem__)
    return next(
        order[:count]
        for count in range(len(order) + 1)
        if all(_server(race, completed(order[:count])) is _server(race, order) for race in races)
    )


def _moves(order: Slots, failed: set[int]) -> Iterator[Slots]:
    """Yields the orders that result from moving one slot further ahead."""
    for place, old_place in itertools.combinations(range(len(order)), 2):
        if order[old_place] not in failed:
            yield *order[:place], order[old_place], *order[place:old_place], *order[old_place + 1 :]

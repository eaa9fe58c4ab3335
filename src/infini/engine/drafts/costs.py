"""How long a step takes with so many rows, learnt from the steps themselves.

The curve depends on the model, the processor, the threads and the length of the context. It is flat
while memory is the limit, and then rises in stairs.
"""

import bisect
from dataclasses import dataclass

_MEMORY, _MEMORY_OF_ONE = 128, 16
"""How many steps a measurement is kept for, so that an unlucky one does not count forever."""
_GUESSED_EXPONENT = 0.3
"""Beyond what has been measured, time is taken to grow with this power of the rows. That flatters
both more rows and fewer, so either gets tried."""
_COMMON_SHARE = 0.5


@dataclass
class _Measured:
    cost: float
    last_step: int
    is_confirmed: bool = False

    def update(self, cost: float, step: int) -> float:
        """Returns the factor by which all costs seem to have changed.

        A surprise from a size that has just been measured is put down to the machine. The longer
        ago that was, the more of it is put down to the size.
        """
        gap, self.last_step = step - self.last_step - 1, step
        if not self.is_confirmed:  # Noise only ever adds time.
            self.cost, self.is_confirmed = min(self.cost, cost), True
            return 1.0
        surprise, own = min(cost / self.cost, 1.3), 0.6 * gap / (gap + 4)
        self.cost *= surprise**own
        return float(surprise ** (_COMMON_SHARE * (1 - own)))

    def is_stale(self, step: int) -> bool:
        return step - self.last_step >= (_MEMORY if self.is_confirmed else _MEMORY_OF_ONE)


class StepCosts:
    """Costs are in seconds. All follow the machine's speed, so old ones stay comparable."""

    def __init__(self) -> None:
        self.steps = 0
        self._by_rows: dict[int, _Measured] = {}
        self._rows: list[int] = []
        self._drafting, self._last_drafting = 0.0, -_MEMORY

    def of_step(self, rows: int) -> float:
        """Estimates the cost of a step with so many rows. At least one must have been added."""
        known, place = self._rows, bisect.bisect_left(self._rows, rows)
        nearest = known[min(place, len(known) - 1)]
        cost = self._by_rows[nearest].cost
        if rows == nearest:
            return cost
        if place in (0, len(known)):
            return cost * float((rows / nearest) ** _GUESSED_EXPONENT)
        below = known[place - 1]
        return cost + (self._by_rows[below].cost - cost) * (nearest - rows) / (nearest - below)

    @property
    def most_rows(self) -> int:
        return self._rows[-1]

    def of_drafting(self) -> float | None:
        """Returns the cost of one draft for each sequence, if it was measured lately."""
        return self._drafting if self.steps - self._last_drafting < _MEMORY else None

    def add_step(self, rows: int, seconds: float) -> None:
        self.steps += 1
        cost, measured = max(seconds, 1e-9), self._by_rows
        if rows in measured:
            change = measured[rows].update(cost, self.steps)
            self._drafting *= change
            for each in measured.values():
                each.cost *= change
        else:
            measured[rows] = _Measured(cost, self.steps)
        cost = measured[rows].cost
        for other, each in list(measured.items()):
            if each.is_stale(self.steps):
                del measured[other]
            elif each.cost > cost:  # Fewer rows cost no more, and more no more than their share.
                each.cost = min(each.cost, cost * max(other / rows, 1))
        self._rows = sorted(measured)

    def add_drafting(self, seconds: float, expected: float) -> None:
        """A first round may read a prompt and plan its calls, so a rise is followed slowly."""
        surprise = max(seconds, 1e-9) / expected
        self._drafting, self._last_drafting = expected * min(surprise, 1.6) ** 0.3, self.steps

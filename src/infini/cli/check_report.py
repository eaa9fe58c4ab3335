"""Prints the results of `infini check`. Lines are flushed at once, as a run may be cut short."""

import contextlib
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

_STATUSES = ("passed", "declined", "failed")
_REASONS_SHOWN = 3


class Outcome(NamedTuple):
    operator: str
    slot: int
    dtype: str
    case: str
    """Empty, like `dtype`, for a slot that fails as a whole."""
    status: str
    """One of `passed`, `declined` and `failed`."""
    message: str = ""


class Unchecked(NamedTuple):
    operator: str
    slot: int
    reason: str


class Unusable(NamedTuple):
    """An inactive provider."""

    operator: str
    slot: int
    file: str | None
    reason: str
    is_failure: bool


def reasons(outcomes: Iterable[Outcome]) -> str:
    """The commonest reasons for declining, each with its number of cases."""
    messages = (outcome.message for outcome in outcomes if outcome.status == "declined")
    counts = Counter(message.partition("): ")[2] or message for message in messages)
    shown = [f"{reason} ({count})" for reason, count in counts.most_common(_REASONS_SHOWN)]
    others = len(counts) - len(shown)
    return "; ".join(shown) + (f"; and {others} more" if others else "")


class Report:
    def __init__(self, inactive: list[Unusable], broken_entry_points: dict[str, str]) -> None:
        self.cases: list[Outcome] = []
        self.not_checked: list[Unchecked] = []
        self.inactive, self._broken = inactive, broken_entry_points
        self._said: set[str] = set()

    def as_json(self) -> dict[str, Any]:
        lists: dict[str, list[Any]]
        lists = {"cases": self.cases, "not_checked": self.not_checked, "inactive": self.inactive}
        rows = {key: [row._asdict() for row in each] for key, each in lists.items()}
        return {**rows, "broken_entry_points": self._broken}

    @contextlib.contextmanager
    def printing(self, operators: list[str]) -> Iterator[None]:
        """Surrounds the checks of these operators, and ends with the totals."""
        from rich.console import Console
        from rich.progress import Progress

        self._operators, self._console = operators, Console(stderr=True)
        # Left to itself, rich would send the lines that are meant for a file to the terminal.
        self._shares_terminal = self._console.is_terminal and sys.stdout.isatty()
        self._progress = Progress(
            console=self._console,
            transient=True,
            redirect_stdout=self._shares_terminal,
            disable=not self._console.is_terminal,
        )
        self._task = self._progress.add_task("", total=len(operators))
        for operator, slot, _, reason, _ in self.inactive:
            self._say(f"{operator}, slot {slot} is inactive: {reason}")
        for point, error in self._broken.items():
            self._say(f"the entry point `{point}` fails: {error}")
        if operators:
            self._say_row("operator", "slot", _STATUSES, "bold")
        with self._progress:
            yield
        self._say_totals()

    @contextlib.contextmanager
    def operator(self, name: str) -> Iterator[None]:
        """Surrounds the checks of one operator, and ends with a row for each of its slots."""
        done = self._operators.index(name)
        self._progress.update(self._task, description=name, completed=done)
        if not self._console.is_terminal:
            print(f"[{done + 1}/{len(self._operators)}] {name}", file=sys.stderr, flush=True)
        first = len(self.cases)
        yield
        unchecked = {row.slot: row.reason for row in self.not_checked if row.operator == name}
        for slot in sorted({outcome.slot for outcome in self.cases[first:]}):
            outcomes = [outcome for outcome in self.cases[first:] if outcome.slot == slot]
            count = Counter(outcome.status for outcome in outcomes)
            cells = [str(count[status] or "") for status in _STATUSES]
            self._say_row(name, str(slot), cells, "red" if count["failed"] else None)
            is_explained = slot in unchecked or not outcomes[-1].dtype
            if count["declined"] and not is_explained:
                self._say(f"{name}, slot {slot} declines: {reasons(outcomes)}")
        for slot, reason in unchecked.items():
            self._say(f"{name}, slot {slot} is not checked: {reason}")

    def add(self, outcome: Outcome) -> None:
        self.cases.append(outcome)
        operator, slot, dtype, case, status, message = outcome
        if status != "failed":
            return
        # A kernel that does not compile fails many cases with one long message.
        if "\n" in message and message in self._said:
            message = message.partition("\n")[0] + " (as above)"
        self._said.add(outcome.message)
        if dtype:
            self._say(f"{operator}, slot {slot}, {dtype}, {case}: {message}")
        elif any(each[:2] == (operator, slot) for each in self.cases[:-1]):
            self._say(f"{operator}, slot {slot} has no working kernel: {message}")
        else:
            self._say(f"{operator}, slot {slot} cannot be loaded: {message}")

    def _say_totals(self) -> None:
        if failed := dict.fromkeys(each.operator for each in self.cases if each.status == "failed"):
            self._say(f"Operators that fail: {' '.join(failed)}")
        totals = Counter(outcome.status for outcome in self.cases)
        others = {"not checked": len(self.not_checked), "inactive": len(self.inactive)}
        notes = [f"; slots {what}: {count}" for what, count in others.items() if count]
        self._say(", ".join(f"{totals[status]} {status}" for status in _STATUSES) + "".join(notes))

    def _say_row(self, operator: str, slot: str, cells: Iterable[str], style: str | None) -> None:
        width = max(map(len, ["operator", *self._operators]))
        numbers = "".join(f"{cell:>10}" for cell in cells)
        self._say(f"{operator:<{width}}{slot:>6}{numbers}".rstrip(), style)

    def _say(self, line: str, style: str | None = None) -> None:
        """Prints a line without parsing rich markup, since it may hold third-party messages."""
        if self._shares_terminal:
            self._console.out(line, style=style, highlight=False)
        else:
            print(line, flush=True)

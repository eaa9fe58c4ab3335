"""Shows a profile as a table, or as a trace."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

_SHAPES_SHOWN = 5


class Event(NamedTuple):
    """One span of a trace. Its times are nanoseconds on the monotonic clock."""

    kind: str
    name: str
    thread: int
    start: int
    end: int
    slot: int = 0
    shapes: str = ""
    bytes: int = 0
    flops: int = 0


class Row(NamedTuple):
    """The totals of a group of calls. The bytes and the FLOPs are 0 where they are not known."""

    operator: str
    slot: int
    shapes: str
    calls: int
    seconds: float
    bytes: int
    flops: int


def merged(rows: Iterable[Row], shapes: Callable[[Row], str]) -> list[Row]:
    """Adds up the rows of one operator and slot that get the same `shapes`, longest first."""
    groups: dict[tuple[str, int, str], list[Row]] = {}
    for row in rows:
        groups.setdefault((row.operator, row.slot, shapes(row)), []).append(row)
    totals = [
        Row._make((*key, *map(sum, zip(*(row[3:] for row in group), strict=True))))
        for key, group in groups.items()
    ]
    return sorted(totals, key=lambda row: -row.seconds)


def table(rows: list[Row], planning: Mapping[str, float], compiling: Mapping[str, float]) -> str:
    """Formats a table with a line for each operator and slot, followed by its costliest shapes."""
    total = sum(row.seconds for row in rows)
    lines = [("operator", "slot", "calls", "ms", "share", "us/call", "GB/s", "GFLOP/s", "shapes")]
    for operator in merged(rows, lambda row: ""):
        parts = [row for row in rows if row[:2] == operator[:2]]
        if len(parts) > _SHAPES_SHOWN:
            rest = parts[_SHAPES_SHOWN - 1 :]
            label = f"{len(rest)} other sets"
            parts[_SHAPES_SHOWN - 1 :] = merged(rest, lambda row: label)  # noqa: B023
        first = parts[0] if len(parts) == 1 else operator
        lines.append((operator.operator, str(operator.slot), *_cells(first, total)))
        lines += [("", "", *_cells(part, total)) for part in parts if len(parts) > 1]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    text = [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:]), shapes]).rstrip()
        for name, *numbers, shapes in lines
    ]
    text.append(
        f"running {total * 1e3:.3f} ms, planning {sum(planning.values()) * 1e3:.3f} ms, "
        f"compiling {sum(compiling.values()) * 1e3:.3f} ms"
    )
    return "\n".join(text)


def _cells(row: Row, total: float) -> tuple[str, str, str, str, str, str, str]:
    def rate(amount: int) -> str:
        return f"{amount / row.seconds / 1e9:.1f}" if amount and row.seconds else ""

    return (
        str(row.calls),
        f"{row.seconds * 1e3:.3f}",
        f"{row.seconds / total if total else 0:.1%}",
        f"{row.seconds / row.calls * 1e6:.2f}",
        rate(row.bytes),
        rate(row.flops),
        row.shapes,
    )


def write_chrome_trace(events: Iterable[Event], path: str | os.PathLike[str]) -> None:
    import json

    def described(event: Event) -> dict[str, object]:
        is_call = event.kind == "call"
        return {
            "name": event.name if is_call else f"{event.kind} {event.name}",
            "cat": event.kind,
            "ph": "X",
            "pid": os.getpid(),
            "tid": event.thread,
            "ts": event.start / 1e3,
            "dur": (event.end - event.start) / 1e3,
            "args": dict(zip(Event._fields[5:], event[5:], strict=True)) if is_call else {},
        }

    with open(os.fspath(path), "w", encoding="utf-8") as file:
        json.dump({"traceEvents": list(map(described, events)), "displayTimeUnit": "ns"}, file)

"""Run every slot of the hand-written operators on a device, against the float64 reference."""

import argparse
import json
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from infini import conformance, samples
from infini.backends import REGISTRY
from infini.cli import options as shared
from infini.core.contract import CONTRACTS, Contract
from infini.core.platforms import Platform


class Outcome(NamedTuple):
    operator: str
    slot: int
    dtype: str
    case: str
    status: str
    """`passed`, `declined` or `failed`."""
    message: str = ""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("operators", nargs="*", metavar="OPERATOR", help="default: all")
    parser.add_argument(
        "--device", default="cpu", help="such as cpu, nvidia, mlu or cuda:1 (default: cpu)"
    )
    parser.add_argument("--json", action="store_true", help="print each case's outcome as JSON")


def run(options: argparse.Namespace) -> int:
    from rich.console import Console
    from rich.progress import Progress

    shared.require_extra("infini check", "torch")
    platform, device = shared.find_device(options.device)
    available = [
        n for n, c in CONTRACTS.items() if samples.has_cases(c) and REGISTRY.slots(c, platform)
    ]
    names = shared.chosen_operators(options.operators, available, f"check on {platform.name}")
    outcomes: list[Outcome] = []
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("", total=len(names))
        for done, name in enumerate(names):
            progress.update(task, description=name, completed=done)
            if not console.is_terminal:
                print(f"[{done + 1}/{len(names)}] {name}", file=sys.stderr)
            outcomes += _check(CONTRACTS[name], platform, device)
    if options.json:
        cases = [outcome._asdict() for outcome in outcomes]
        print(json.dumps({"platform": platform.name, "device": device, "cases": cases}, indent=1))
    else:
        _print_table(outcomes)
    return int(any(outcome.status == "failed" for outcome in outcomes))


def _check(contract: Contract, platform: Platform, device: str) -> Iterator[Outcome]:
    for dtype in contract.tested_dtypes:
        for case in conformance.cases(contract, dtype):
            expected: Any = None if case.judge else conformance.reference(contract, case)
            for slot in REGISTRY.slots(contract, platform):
                status, message = "passed", ""
                try:
                    actual = conformance.run_on_device(contract, case, slot, device)
                    conformance.compare(contract, case, dtype, actual, expected)
                except Exception as error:  # A vendor's torch can raise anything.
                    status = "declined" if conformance.is_declined(error) else "failed"
                    message = f"{type(error).__name__}: {error}".partition("\n")[0]
                yield Outcome(contract.name, slot, dtype.name, case.label, status, message)


def _print_table(outcomes: list[Outcome]) -> None:
    from collections import Counter, defaultdict

    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    counts: dict[tuple[str, int], Counter[str]] = defaultdict(Counter)
    for outcome in outcomes:
        counts[outcome.operator, outcome.slot][outcome.status] += 1
    statuses = ("passed", "declined", "failed")
    numbers = [Column(name, justify="right") for name in ("slot", *statuses)]
    table = Table(Column("operator", no_wrap=True), *numbers, box=box.SIMPLE_HEAD)
    for (operator, slot), count in counts.items():
        cells = [str(count[status] or "") for status in statuses]
        table.add_row(operator, str(slot), *cells, style="red" if count["failed"] else None)
    Console().print(table)
    for operator, slot, dtype, case, status, message in outcomes:
        if status == "failed":
            print(f"{operator}, slot {slot}, {dtype}, {case}: {message}")
    totals = sum(counts.values(), Counter[str]())
    print(", ".join(f"{totals[status]} {status}" for status in statuses))

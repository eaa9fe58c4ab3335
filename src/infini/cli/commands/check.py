"""Run the operators' slots on a device, linked ones included, against the float64 reference."""

import argparse
import faulthandler
import json
import sys
import types
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from infini import conformance, samples
from infini.backends import REGISTRY
from infini.backends.linked import providers, resolution
from infini.backends.linked.providers import Inactive, Provider
from infini.cli import options as shared
from infini.core import platforms
from infini.core.contract import CONTRACTS, Contract
from infini.core.dtypes import DType
from infini.core.platforms import Platform
from infini.dispatch.selection import ATEN_SLOT, LINKED_SLOTS
from infini.samples.guarded import LAYOUTS
from infini.samples.registry import Case

_STATUSES = ("passed", "declined", "failed")
_REASONS_SHOWN = 3
_KIND_HINT = ' (if the adapter suits one kind of tensor, link it with tensors="torch" or "numpy")'


class Outcome(NamedTuple):
    operator: str
    slot: int
    dtype: str
    case: str
    """Empty, like `dtype`, for a linked slot that cannot be loaded."""
    status: str
    """`passed`, `declined` or `failed`."""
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


@dataclass
class Report:
    cases: list[Outcome] = field(default_factory=list)
    not_checked: list[Unchecked] = field(default_factory=list)
    inactive: list[Unusable] = field(default_factory=list)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "operators",
        nargs="*",
        metavar="OPERATOR",
        help="default: the hand-written ones, and any other that has a linked slot",
    )
    parser.add_argument(
        "--device", default="cpu", help="such as cpu, nvidia, mlu or cuda:1 (default: cpu)"
    )
    parser.add_argument(
        "--slot",
        action="append",
        dest="slots",
        type=shared.number(int, 0, LINKED_SLOTS[-1]),
        metavar="N",
        help="only this slot, by default of every operator that has it; may be repeated",
    )
    parser.add_argument("--json", action="store_true", help="print each case's outcome as JSON")


def run(options: argparse.Namespace) -> int:
    shared.require_extra("infini check", "torch")
    platform, device = shared.find_device(options.device)
    if not faulthandler.is_enabled():
        faulthandler.enable(2)
    broken = providers.load_modules()
    linked = [p for p in providers.declared(platform.name) if REGISTRY.selects(p.operator, p.slot)]
    report = Report(inactive=list(_inactive(linked, options)))
    is_explained = bool(broken or report.inactive)
    chosen = _chosen(options, platform, {provider.operator for provider in linked}, is_explained)
    for contract, slots in _with_progress(chosen):
        _check(contract, slots, platform, device, linked, report)
    if options.json:
        lists = {key: [row._asdict() for row in rows] for key, rows in vars(report).items()}
        where = {"platform": platform.name, "device": device}
        print(json.dumps({**where, **lists, "broken_entry_points": broken}, indent=1))
    else:
        _print(report, broken)
    has_failed = any(outcome.status == "failed" for outcome in report.cases)
    is_unusable = bool(broken) or any(row.is_failure for row in report.inactive)
    unchecked = {(row.operator, row.slot) for row in report.not_checked}
    shown = {o.slot for o in report.cases if (o.operator, o.slot) not in unchecked}
    return int(has_failed or is_unusable or not shown.issuperset(options.slots or ()))


def _inactive(linked: list[Provider], options: argparse.Namespace) -> Iterator[Unusable]:
    named = {name for given in options.operators for name in _with_targets(given)}
    for provider in sorted(linked, key=lambda provider: (provider.operator, provider.slot)):
        if provider.slot in (options.slots or LINKED_SLOTS) and (
            provider.operator in named or not named
        ):
            found = resolution.resolve(provider)
            if found.reason and (found.file or not provider.is_shipped):
                is_failure = bool(found.file) and not provider.is_shipped
                file = str(found.file) if found.file else None
                yield Unusable(provider.operator, provider.slot, file, found.reason, is_failure)


def _with_targets(name: str) -> list[str]:
    """The operator, and those whose slots it has because it is a legacy name for them."""
    target = CONTRACTS[name].target if name in CONTRACTS else None
    return [name, *(_with_targets(target.name) if target else ())]


def _chosen(
    options: argparse.Namespace, platform: Platform, linked: set[str], is_explained: bool
) -> dict[Contract, list[int]]:
    """The slots to check. To have none is a mistake, unless the report will give a reason."""
    known = REGISTRY.known_names()
    usual = known if ATEN_SLOT in (options.slots or ()) else {*CONTRACTS, *linked}
    wanted = f" in slot {' or '.join(map(str, options.slots))}" if options.slots else ""
    where = f"check{wanted} on {platform.name}"
    chosen = {}
    for name in shared.chosen_operators(
        options.operators, known if options.operators else usual, where
    ):
        contract = REGISTRY.contract(name)
        active = REGISTRY.slots(contract, platform) if contract else []
        if contract and (slots := [slot for slot in active if slot in (options.slots or active)]):
            chosen[contract] = slots
        elif options.operators and not (is_explained and linked.intersection(_with_targets(name))):
            note = REGISTRY.inactive_note(contract, platform, None) if contract else ""
            raise shared.CommandError(f"there is no operator {name!r} to {where}{note}")
    if options.slots and not chosen and not is_explained:
        raise shared.CommandError(f"there is no operator to {where}")
    return chosen


def _with_progress(chosen: dict[Contract, list[int]]) -> Iterator[tuple[Contract, list[int]]]:
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("", total=len(chosen))
        for done, (contract, slots) in enumerate(chosen.items()):
            progress.update(task, description=contract.name, completed=done)
            if not console.is_terminal:
                print(f"[{done + 1}/{len(chosen)}] {contract.name}", file=sys.stderr)
            yield contract, slots


def _check(
    contract: Contract,
    slots: list[int],
    platform: Platform,
    device: str,
    linked: list[Provider],
    report: Report,
) -> None:
    name, ready = contract.name, []
    for slot in slots:
        if reason := _why_not_loaded(name, slot, linked):
            report.cases.append(Outcome(name, slot, "", "", "failed", reason))
        elif not samples.has_cases(contract):
            report.not_checked.append(Unchecked(name, slot, "the operator has no sample calls"))
        elif slot == ATEN_SLOT and platform is platforms.CPU and name in samples.aten.NEED_A_GPU:
            report.not_checked.append(Unchecked(name, slot, "ATen has no CPU kernel"))
        else:
            ready.append(slot)
    outcomes, exercised = [], set()
    for dtype in contract.tested_dtypes if ready else ():
        for case in conformance.cases(contract, dtype):
            expected: Any = None if case.judge else conformance.reference(contract, case)
            # A call with nothing to write never reaches a provider.
            writes = any(out.size for out in conformance.bound(contract, case.arguments).written)
            for slot in ready:
                verdict = _named(_verdict, f"{name}, slot {slot}, {dtype}, {case.label}")
                status, message = verdict(contract, case, dtype, expected, slot, device)
                outcomes.append(Outcome(name, slot, dtype.name, case.label, status, message))
                if writes and status != "declined":
                    exercised.add(slot)
    report.cases += outcomes
    for slot in ready:
        if slot in LINKED_SLOTS and slot not in exercised:
            declined = [o for o in outcomes if (o.slot, o.status) == (slot, "declined")]
            reason = f"it declines every case that has work: {_reasons(declined)}"
            report.not_checked.append(Unchecked(name, slot, reason))


def _named(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """If a kernel crashes the process, the traceback then says which case was running."""
    return types.FunctionType(function.__code__.replace(co_name=name), function.__globals__)


def _why_not_loaded(name: str, slot: int, linked: list[Provider]) -> str | None:
    """Such a slot would only decline each case."""
    for operator in _with_targets(name):
        for provider in linked:
            if (provider.operator, provider.slot) == (operator, slot):
                try:
                    resolution.function(provider)
                except Inactive as error:
                    return str(error)
                return None
    return None


def _verdict(
    contract: Contract, case: Case, dtype: DType, expected: Any, slot: int, device: str
) -> tuple[str, str]:
    """The status and the message. A linked slot runs the case in several ways, until one fails.

    Dense tensors come first. Others may be copied for the provider, to memory that has no guards.
    """
    devices = [device, None] if device.partition(":")[0] == "cpu" else [device]
    ways = [(layout, place) for layout in LAYOUTS for place in devices]
    for number, (layout, place) in enumerate(ways if slot in LINKED_SLOTS else ways[:1]):
        try:
            if slot in LINKED_SLOTS:
                actual = conformance.run_guarded(contract, case, slot, place, layout)
            else:
                actual = conformance.run_on_device(contract, case, slot, device)
            conformance.compare(contract, case, dtype, actual, expected)
        except (Exception, SystemExit) as error:  # A vendor's torch can raise anything.
            message = f"{type(error).__name__}: {error}".partition("\n")[0]
            if not conformance.is_declined(error):
                way = f"with {layout} {'torch tensors' if place else 'NumPy arrays'}: "
                provider = providers.PROVIDERS.get((contract.name, device.partition(":")[0], slot))
                gets_both = provider and len(devices) > 1 and not provider.tensors
                is_other_kind = gets_both and isinstance(error, AttributeError | TypeError)
                hint = _KIND_HINT if is_other_kind else ""
                return "failed", (way if number else "") + message + hint
            if not number:
                return "declined", message
    return "passed", ""


def _reasons(declined: list[Outcome]) -> str:
    """The commonest reasons, each with its number of cases."""
    counts = Counter(outcome.message.partition("): ")[2] or outcome.message for outcome in declined)
    shown = [f"{reason} ({count})" for reason, count in counts.most_common(_REASONS_SHOWN)]
    others = len(counts) - len(shown)
    return "; ".join(shown) + (f"; and {others} more" if others else "")


def _print(report: Report, broken: dict[str, str]) -> None:
    """Reasons and messages are other people's text, so they do not go through rich."""
    groups: dict[tuple[str, int], list[Outcome]] = defaultdict(list)
    for outcome in report.cases:
        groups[outcome.operator, outcome.slot].append(outcome)
    if groups:
        _print_table(groups)
    unchecked = {(row.operator, row.slot) for row in report.not_checked}
    for (operator, slot), outcomes in groups.items():
        declined = [outcome for outcome in outcomes if outcome.status == "declined"]
        if declined and (operator, slot) not in unchecked:
            print(f"{operator}, slot {slot} declines: {_reasons(declined)}")
    for operator, slot, reason in report.not_checked:
        print(f"{operator}, slot {slot} is not checked: {reason}")
    for operator, slot, _, reason, _ in report.inactive:
        print(f"{operator}, slot {slot} is inactive: {reason}")
    for point, error in broken.items():
        print(f"the entry point `{point}` fails: {error}")
    for operator, slot, dtype, case, status, message in report.cases:
        if status == "failed":
            what = f", {dtype}, {case}" if dtype else " cannot be loaded"
            print(f"{operator}, slot {slot}{what}: {message}")
    totals = Counter(outcome.status for outcome in report.cases)
    others = {"not checked": len(report.not_checked), "inactive": len(report.inactive)}
    notes = [f"; slots {what}: {count}" for what, count in others.items() if count]
    print(", ".join(f"{totals[status]} {status}" for status in _STATUSES) + "".join(notes))


def _print_table(groups: dict[tuple[str, int], list[Outcome]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    numbers = [Column(name, justify="right") for name in ("slot", *_STATUSES)]
    table = Table(Column("operator", no_wrap=True), *numbers, box=box.SIMPLE_HEAD)
    for (operator, slot), outcomes in groups.items():
        count = Counter(outcome.status for outcome in outcomes)
        cells = [str(count[status] or "") for status in _STATUSES]
        table.add_row(operator, str(slot), *cells, style="red" if count["failed"] else None)
    Console().print(table)

"""Run the operators' slots on a device, linked ones included, against the float64 reference."""

import argparse
import contextlib
import faulthandler
import json
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from infini import conformance, samples
from infini.backends import REGISTRY, triton
from infini.backends.linked import providers, resolution
from infini.backends.linked.providers import Inactive, Provider
from infini.cli import options as shared
from infini.cli.check_report import Outcome, Report, Unchecked, Unusable, reasons
from infini.core import platforms
from infini.core.contract import CONTRACTS, Contract
from infini.core.dtypes import DType
from infini.core.platforms import Platform
from infini.dispatch.selection import ATEN_SLOT, LINKED_SLOTS
from infini.samples.guarded import LAYOUTS
from infini.samples.registry import Case

_KIND_HINT = ' (if the adapter suits one kind of tensor, link it with tensors="torch" or "numpy")'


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
    report = Report(list(_inactive(linked, options)), broken)
    is_explained = bool(broken or report.inactive)
    chosen = _chosen(options, platform, {provider.operator for provider in linked}, is_explained)
    # Neither our lines nor the errors that Triton prints may land in the JSON.
    with (
        contextlib.redirect_stdout(sys.stderr if options.json else sys.stdout),
        report.printing([contract.name for contract in chosen]),
    ):
        for contract, slots in chosen.items():
            with report.operator(contract.name):
                _check(contract, slots, platform, device, linked, report)
    if options.json:
        where = {"platform": platform.name, "device": device}
        print(json.dumps(where | report.as_json(), indent=1))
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
    """Returns the slots to check for each operator. Raises if a requested operator or slot has
    nothing to check, unless the report will give the reason."""
    known = REGISTRY.known_names()
    usual = known if ATEN_SLOT in (options.slots or ()) else {*CONTRACTS, *linked}
    wanted = f" in slot {' or '.join(map(str, options.slots))}" if options.slots else ""
    where = f"check{wanted} on {platform.name}"
    chosen, lacks_kernels = {}, triton.why_missing(platform)
    for name in shared.chosen_operators(
        options.operators, known if options.operators else usual, where
    ):
        contract = REGISTRY.contract(name)
        active = REGISTRY.slots(contract, platform) if contract else []
        if active and name in CONTRACTS and REGISTRY.selects(name, 0) and lacks_kernels:
            active = sorted({0, *active})
        if contract and (slots := [slot for slot in active if slot in (options.slots or active)]):
            chosen[contract] = slots
        elif options.operators and not (is_explained and linked.intersection(_with_targets(name))):
            note = REGISTRY.inactive_note(contract, platform, None) if contract else ""
            raise shared.CommandError(f"there is no operator {name!r} to {where}{note}")
    if options.slots and not chosen and not is_explained:
        raise shared.CommandError(f"there is no operator to {where}")
    return chosen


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
        missing = triton.why_missing(platform) if slot == 0 else None
        if reason := missing or _why_not_loaded(name, slot, linked):
            report.add(Outcome(name, slot, "", "", "failed", reason))
        elif not samples.has_cases(contract):
            report.not_checked.append(Unchecked(name, slot, "the operator has no sample calls"))
        elif slot == ATEN_SLOT and platform is platforms.CPU and name in samples.aten.NEED_A_GPU:
            report.not_checked.append(Unchecked(name, slot, "ATen has no CPU kernel"))
        else:
            ready.append(slot)
    outcomes: dict[int, list[Outcome]] = {slot: [] for slot in ready}
    exercised, is_possible = set(), False
    for dtype in contract.tested_dtypes if ready else ():
        for case in conformance.cases(contract, dtype):
            expected: Any = None if case.judge else conformance.reference(contract, case)
            call = conformance.bound(contract, case.arguments)
            # A call with nothing to write never reaches a provider or a kernel.
            writes = any(out.size for out in call.written)
            is_lacked = any(tensor.dtype.name in platform.limits.lacks for tensor in call.tensors)
            is_possible |= writes and not is_lacked
            for slot in ready:
                verdict = _named(_verdict, f"{name}, slot {slot}, {dtype}, {case.label}")
                status, message = verdict(contract, case, dtype, expected, slot, device)
                outcomes[slot].append(Outcome(name, slot, dtype.name, case.label, status, message))
                report.add(outcomes[slot][-1])
                if writes and status != "declined":
                    exercised.add(slot)
    for slot in sorted(set(ready) - exercised):
        reason = f"it declines every case that has work: {reasons(outcomes[slot])}"
        if slot == 0 and triton.is_expected(platform) and is_possible:
            report.add(Outcome(name, slot, "", "", "failed", reason))
        elif slot == 0 or slot in LINKED_SLOTS:
            report.not_checked.append(Unchecked(name, slot, reason))


def _named(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """If a kernel crashes the process, the traceback then says which case was running."""
    return types.FunctionType(function.__code__.replace(co_name=name), function.__globals__)


def _why_not_loaded(name: str, slot: int, linked: list[Provider]) -> str | None:
    """Returns why the slot's provider cannot be loaded, or `None`. A slot that cannot be loaded
    would only decline each case."""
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
            message = conformance.summary(error)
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

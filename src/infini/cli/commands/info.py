"""Show the processor, the settings, and each operator's slots and their order."""

import argparse
import itertools
import textwrap
from collections.abc import Iterable


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--all", action="store_true", help="list the ATen-backed operators too")


def run(options: argparse.Namespace) -> int:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    from infini.backends import REGISTRY
    from infini.backends.linked import providers
    from infini.cli import machine
    from infini.core import platforms, settings
    from infini.core.contract import CONTRACTS
    from infini.dispatch import preference

    present = platforms.present()
    facts = machine.describe()
    facts["cache"] = settings.cache_directory()
    facts["platforms"] = ", ".join(platform.name for platform in present)
    order = preference.in_force()
    facts["prefer"] = (
        f"{order}, then the lowest slot first" if str(order) else "the lowest slot first"
    )
    for name, value in facts.items():
        print(f"{name:<11}{value}")

    names = REGISTRY.names()
    linked = {each.operator for row in present for each in providers.declared(row.name)}
    listed = [name for name in names if options.all or name in CONTRACTS or name in linked]
    contracts = [contract for name in listed if (contract := REGISTRY.contract(name))]
    cells = {
        (contract.name, platform.name, found.slot): found.name
        for contract in contracts
        for platform in present
        for found in REGISTRY.in_order(contract, platform)
    }
    columns = sorted({key[1:] for key in cells})
    headings = [f"{platform} {slot}" for platform, slot in columns]
    table = Table(Column("operator", no_wrap=True), *headings, box=box.SIMPLE_HEAD)
    for name in listed:
        table.add_row(name, *(Text(cells.get((name, *column), "")) for column in columns))
    Console(width=10_000).print(table)  # A narrow terminal wraps the lines, and cuts no name.
    if unlisted := len(names) - len(listed):
        print(f"{unlisted} more operators run in slot 8 through ATen; --all lists them.")
    _print_changed_orders(cells)
    _print_inactive(platform.name for platform in present)
    return 0


def _print_inactive(platforms: Iterable[str]) -> None:
    """Prints each reason once, unwrapped, since people copy the paths and schemas in it."""
    from infini.backends import REGISTRY
    from infini.backends.linked import providers, resolution

    sharing: dict[tuple[str, str], list[str]] = {}
    for each in itertools.chain.from_iterable(map(providers.declared, platforms)):
        is_wanted = REGISTRY.selects(each.operator, each.slot) and resolution.is_expected(each)
        if is_wanted and (reason := resolution.resolve(each).reason):
            slot = f"{each.platform} {each.slot} ({each.name})"
            sharing.setdefault((slot, reason), []).append(each.operator)
    for (slot, reason), names in sharing.items():
        print(f"{slot} is inactive for {', '.join(sorted(names))}: {reason}")


def _print_changed_orders(places: Iterable[tuple[str, str, int]]) -> None:
    """Takes each operator's slots on each platform, in the order in which they are asked."""
    sharing: dict[str, list[str]] = {}
    for (name, platform), group in itertools.groupby(places, lambda place: place[:2]):
        slots = [slot for *_, slot in group]
        if slots != sorted(slots):
            sharing.setdefault(f"{platform} asks {', '.join(map(str, slots))}", []).append(name)
    for order, names in sharing.items():
        print(textwrap.fill(f"{order} for {', '.join(names)}", 100, subsequent_indent="  "))

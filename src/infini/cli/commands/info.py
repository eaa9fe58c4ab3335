"""Show the processor, the settings, and the slots that implement each operator."""

import argparse


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--all", action="store_true", help="list the ATen-backed operators too")


def run(options: argparse.Namespace) -> int:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    from infini.backends import REGISTRY
    from infini.cli import machine
    from infini.core import platforms, settings
    from infini.core.contract import CONTRACTS

    present = platforms.present()
    facts = machine.describe()
    facts["cache"] = settings.cache_directory()
    facts["platforms"] = ", ".join(platform.name for platform in present)
    for name, value in facts.items():
        print(f"{name:<11}{value}")

    names = REGISTRY.names()
    listed = [name for name in names if options.all or name in CONTRACTS]
    cells = {
        (name, platform.name, found.slot): found.name
        for name in listed
        if (contract := REGISTRY.contract(name))
        for platform in present
        for found in REGISTRY.implementations(contract, platform)
    }
    columns = sorted({key[1:] for key in cells})
    headings = [f"{platform} {slot}" for platform, slot in columns]
    table = Table(Column("operator", no_wrap=True), *headings, box=box.SIMPLE_HEAD)
    for name in listed:
        table.add_row(name, *(cells.get((name, *column), "") for column in columns))
    Console().print(table)
    if unlisted := len(names) - len(listed):
        print(f"{unlisted} more operators run in slot 8 through ATen; --all lists them.")
    return 0

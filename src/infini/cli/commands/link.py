"""List the providers of linked slots, each with its file or the reason that it is inactive."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from infini.backends import REGISTRY
from infini.core import platforms

if TYPE_CHECKING:
    from infini.backends.linked.providers import Provider
    from infini.backends.linked.resolution import Resolution

Row = dict[str, Any]


class _Platforms:
    """The platforms' names, looked up lazily so that other commands load no entry point."""

    def __iter__(self) -> Iterator[str]:
        return iter(platforms.known())


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--build", action="store_true", help="compile the glue ahead of time")
    parser.add_argument(
        "--platform",
        choices=_Platforms(),
        metavar="NAME",
        help="only this platform's providers, even if its device is absent, as in an image build",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(options: argparse.Namespace) -> int:
    from infini.backends.linked import providers

    rows = [
        _row(provider, _resolved(provider, options))
        for platform in ([options.platform] if options.platform else platforms.known())
        for provider in sorted(providers.declared(platform), key=lambda p: (p.operator, p.slot))
    ]
    broken = providers.load_modules()
    if options.json:
        print(json.dumps({"providers": rows, "broken_entry_points": broken}, indent=1))
    else:
        _print(rows, broken)
    return int(options.build and any(row["file"] and not row["active"] for row in rows))


def _resolved(provider: Provider, options: argparse.Namespace) -> Resolution:
    from infini.backends.linked import resolution
    from infini.backends.linked.providers import Inactive

    if not REGISTRY.selects(provider.operator, provider.slot):
        return resolution.Resolution(None, "INFINI_OPS_OPS does not select it")
    is_present = platforms.find(provider.platform) is not None
    if not is_present and not options.platform:
        return resolution.Resolution(None, "the platform is not present")
    found = resolution.resolve(provider)
    if options.build and found.reason is None and provider.library:
        print(f"building {provider.function_name}", file=sys.stderr)
        try:
            if is_present:
                resolution.function(provider)
            # Load only the glue, since the library itself may need its device's driver.
            elif found.glue:
                found.glue.load()
        except Inactive as error:
            return resolution.Resolution(found.file, str(error))
    return found


def _row(provider: Provider, found: Resolution) -> Row:
    provider = found.form or provider
    return {
        "platform": provider.platform,
        "operator": provider.operator,
        "slot": provider.slot,
        "library": provider.name,
        "kind": found.kind and found.kind.value,
        "function": provider.function_name,
        "distribution": provider.library and provider.library.distribution,
        "symbol": provider.symbol,
        "schema": provider.schema,
        "file": found.file and str(found.file),
        "active": found.reason is None,
        "reason": found.reason,
    }


def _print(rows: list[Row], broken: dict[str, str]) -> None:
    """Prints one line per provider. A table would wrap the paths and symbols that people copy."""
    names = [[str(row[key]) for key in ("platform", "operator", "slot", "library")] for row in rows]
    widths = [max(map(len, column)) for column in zip(*names, strict=True)]
    for cells, row in zip(names, rows, strict=True):
        state = (row["file"] or row["function"]) if row["active"] else f"inactive: {row['reason']}"
        print(*map(str.ljust, cells, widths), state, sep="  ")
    if not rows:
        print("there are no providers")
    for point, error in broken.items():
        print(f"the entry point `{point}` fails: {error}")

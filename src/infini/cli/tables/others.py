"""The tables of `--overhead` and `--cpp`. Each imports what is slow when it runs."""

import argparse
from typing import Any

from infini.cli.options import CommandError
from infini.cli.tables import ROUNDS, Say


def time_overhead(options: argparse.Namespace, say: Say) -> dict[str, float]:
    from infini.bench import overhead

    seconds = overhead.measure(options.rounds or ROUNDS)
    say("\nmicroseconds for a product of 8 floats")
    for name, value in seconds.items():
        say(f"  {name:<30}{value * 1e6:8.2f}")
    return seconds


def time_cpp(options: argparse.Namespace, say: Say) -> dict[str, dict[str, float]]:
    from infini.bench import cpp

    try:
        figures = cpp.measure(options.rounds or ROUNDS)
    except cpp.ProgramError as error:
        raise CommandError(f"--cpp: {error}") from None
    say(f"\n{'a product of 8 floats, called from':<34}{'C++':>10}{'Python':>10}")
    for name, seconds in figures.items():
        unit, scale = ("s", 1) if seconds["C++"] > 0.01 else ("microseconds", 1e6)
        cells = "".join(f"{value * scale:10.3f}" for value in seconds.values())
        say(f"  {name:<32}{cells:<20}  {unit}")
    return figures


def time_neighbours(options: argparse.Namespace, say: Say) -> dict[str, float]:
    from infini.bench import neighbours

    ratios = neighbours.measure(options.rounds or ROUNDS, options.threads)
    say("\nall threads over one, for 1 x 576 by 1536 x 576 beside busy processes")
    for name, ratio in ratios.items():
        say(f"  {name:<30}{ratio:8.2f}")
    return ratios


def time_linked(options: argparse.Namespace, say: Say) -> list[dict[str, Any]]:
    from infini.bench import linked

    say("\nmicroseconds for a linked call")
    report = []
    for found in linked.measure(options.rounds or ROUNDS, say):
        own, added = 1e6 * found.library_seconds, 1e6 * (found.call_seconds - found.library_seconds)
        place = f"{found.platform} {found.operator} {found.slot}, {found.tensors}"
        say(f"  {place:<30}{added:8.2f} added to its own {own:.2f}")
        report.append(found._asdict())
    return report

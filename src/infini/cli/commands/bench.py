"""Time our kernels beside PyTorch, and against what this machine can do."""

from __future__ import annotations

import argparse
import functools
import json
import re
import shutil
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from infini import samples
from infini.cli import options as shared
from infini.cli.options import CommandError
from infini.core import dtypes, platforms
from infini.core.contract import CONTRACTS
from infini.core.errors import is_installed
from infini.core.platforms import Platform

if TYPE_CHECKING:
    from infini.bench.operators import Result

    Findings = tuple[dict[str, Any], list[Result]]

Say = Callable[[str], None]
_ROUNDS, _MODEL_ROUNDS = 9, 3
_PEERS = ("eager", "compiled", "float32")
_ROW = "{:<44} {:<8} {:>9} {:>9} {:>9} {:>9} {:>8} {:>13} {:>8}"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("operators", nargs="*", metavar="OPERATOR", help="default: all that have workloads")
    add(
        "--dtype",
        action="append",
        choices=shared.FLOAT_NAMES,
        help="repeatable (default: bfloat16, and of a float model also float32)",
    )
    add("--device", default="cpu", help="such as nvidia, mlu or cuda:1 (default: cpu)")
    add("--workloads", type=_pattern, default="", metavar="REGEX", help="only those of such labels")
    add("--model", metavar="MODEL", help="time a language model instead of operators")
    add("--overhead", action="store_true", help="time tiny calls and threads instead of operators")
    add("--cpp", action="store_true", help="time calls from a C++ program instead of operators")
    add("--no-compile", action="store_true", help="leave out torch.compile, which is slow to start")
    add(
        "--rounds",
        type=shared.number(int, 1, 1000),
        metavar="N",
        help=f"default: {_ROUNDS}, or {_MODEL_ROUNDS} of a model",
    )
    add("--json", action="store_true", help="print JSON, and the table on standard error")
    add("--plot", type=Path, metavar="FILE", help="draw the operators' results as PNG, SVG or PDF")
    shared.add_threads(parser)


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"needs a regular expression: {error}") from None


def run(options: argparse.Namespace) -> int:
    def say(line: str) -> None:
        print(line, file=sys.stderr if options.json else sys.stdout, flush=True)

    platform, device = platforms.CPU, options.device
    if device != "cpu":
        shared.require_extra("--device", "torch")
        platform, device = shared.find_device(device)
    names = _operators(options, platform)
    if platform is platforms.CPU:
        report, results = _on_cpu(names, options, say)
    else:
        report, results = _on_accelerator(platform, device, names, options, say)
    report["operators"] = [result._asdict() for result in results]
    if options.json:
        print(json.dumps(report, indent=1))
    if options.plot:
        from infini.bench import chart

        facts = report["machine"]
        caption = facts.get("device") or "{processor}, {vectors}, {threads} threads".format(**facts)
        try:
            chart.draw(results, caption, options.plot)
        except OSError as error:
            raise CommandError(f"--plot: {error}") from None
    return 0


def _on_cpu(names: list[str], options: argparse.Namespace, say: Say) -> Findings:
    from infini.bench import limits, operators, timing
    from infini.cli import machine

    threads = shared.use_threads(options)
    if is_installed("torch"):
        import torch

        torch.set_num_threads(threads)
    timing.keep_freed_memory()
    report: dict[str, Any] = {"machine": machine.describe()}
    say("\n".join(f"{name:<11}{value}" for name, value in report["machine"].items()))
    measured = limits.measure(options.rounds or _ROUNDS)
    report["limits"] = measured._asdict()
    say(f"limits     {measured}")
    for doubt in measured.doubts():
        say(f"warning    {doubt}; is the machine busy?")

    if options.model:
        report["model"] = _time_model(options, say)
    if options.overhead:
        report["overhead"] = _time_overhead(options, say)
        report["neighbours"] = _time_neighbours(options, say)
        report["linked"] = _time_linked(options, say)
    if options.cpp:
        report["cpp"] = _time_cpp(options, say)
    measure = functools.partial(operators.measure, rounds=options.rounds or _ROUNDS)
    return report, _time_operators(names, options, say, measure) if names else []


def _on_accelerator(
    platform: Platform, device: str, names: list[str], options: argparse.Namespace, say: Say
) -> Findings:
    from infini.bench import accelerator

    timed = accelerator.Accelerator(platform, device, options.rounds or _ROUNDS)
    facts, rate = timed.describe(), timed.copy_bytes_per_second()
    say("\n".join(f"{name:<11}{value}" for name, value in facts.items()))
    say(f"limits     copy {rate / 1e9:.1f} GB/s")
    results = _time_operators(names, options, say, timed.measure, accelerator.MORE_ROWS)
    return {"machine": facts, "limits": {"copy_bytes_per_second": rate}}, results


def _operators(options: argparse.Namespace, platform: Platform) -> list[str]:
    """Refuses what would otherwise fail only after minutes of measuring."""
    times_other_things = options.model or options.overhead or options.cpp
    if platform is not platforms.CPU:
        if times_other_things:
            others = "--model, --overhead or --cpp"
            raise CommandError(f"--device times operators, and goes with no {others}")
        shared.require_extra("--device", "triton")
    if options.model:
        shared.require_extra("--model", "models")
    if options.overhead or options.plot:
        shared.require_extra("--overhead" if options.overhead else "--plot", "torch")
    if options.cpp and not shutil.which("c++"):
        raise CommandError("--cpp needs a C++ compiler, and there is no c++ on the PATH")
    is_skipped = times_other_things and not options.operators
    if options.plot:
        shared.require_extra("--plot", "bench")
        if is_skipped:
            raise CommandError("--plot draws operators; name some")
        if options.plot.suffix not in (".png", ".svg", ".pdf") or not options.plot.parent.is_dir():
            rule = "a .png, .svg or .pdf file in a folder that exists"
            raise CommandError(f"--plot needs {rule}, got {options.plot}")
    if is_skipped:
        return []
    native = [
        each.name for each in shared.native_contracts(platform) if samples.has_workloads(each)
    ]
    return shared.chosen_operators(options.operators, native, "time")


def _time_operators(
    names: list[str],
    options: argparse.Namespace,
    say: Say,
    measure: Callable[..., Result],
    more_rows: tuple[int, ...] = (),
) -> list[Result]:

    asked = [dtypes.BY_NAME[name] for name in dict.fromkeys(options.dtype or ["bfloat16"])]
    results = []
    say(
        "\n" + _ROW.format("microseconds", "dtype", "ours", *_PEERS, "speed-up", "rate", "of limit")
    )
    for contract in map(CONTRACTS.__getitem__, names):
        chosen = [
            (workload, dtype)
            for dtype in shared.dtypes_to_run(contract, asked)
            for workload in samples.workloads(contract, dtype, more_rows)
            if options.workloads.search(workload.label)
        ]
        if chosen:
            say(contract.name)
        for workload, dtype in chosen:
            try:
                results.append(measure(contract, workload, dtype, compile=not options.no_compile))
                say(_row(results[-1]))
            except NotImplementedError as error:  # Slot 0 declines, or the device lacks the peer.
                say(f"  {workload.label}: {str(error).splitlines()[0]}")
    if speedups := [result.speedup for result in results if result.speedup]:
        mean, lost = statistics.geometric_mean(speedups), sum(ratio < 1 for ratio in speedups)
        say(
            f"\nGeometric mean: {mean:.2f} x the fastest peer. Slower in {lost} of {len(speedups)}."
        )
    return results


def _row(result: Result) -> str:
    times = [result.seconds, *(result.peer_seconds.get(peer) for peer in _PEERS)]
    work, unit = (
        (result.flops, "GFLOPS") if result.bound == "arithmetic" else (result.moved_bytes, "GB/s")
    )
    return _ROW.format(
        f"  {result.workload}",
        result.dtype,
        *(
            "" if seconds is None else f"{seconds * 1e6:.{1 if seconds < 1e-3 else 0}f}"
            for seconds in times
        ),
        f"{result.speedup:.2f} x" if result.speedup else "",
        f"{work / result.seconds / 1e9:.1f} {unit}",
        f"{result.share_of_limit:.0%}",
    )


def _time_model(options: argparse.Namespace, say: Say) -> list[dict[str, Any]]:
    from infini.bench import model

    row, report = "{:<16} {:<9} {:>12} {:>8} {:>12} {:>8} {:>12} {:>9}", []
    phases = (f"prefill {model.PREFILL_TOKENS}", "ours", f"decode {model.DECODE_TOKENS}", "ours")
    say("\n" + row.format("tokens/s", "dtype", *phases, "logit error", "added KL"))
    asked = [dtypes.BY_NAME[name] for name in dict.fromkeys(options.dtype or ())]
    for chosen in asked or model.usual_dtypes(options.model):
        rates = model.measure(options.model, chosen, options.rounds or _MODEL_ROUNDS)
        for engine, dtype, prefill, decode, *errors in rates:
            cells = [f"{prefill:.1f}", f"{rates[0].prefill / prefill:.2f} x"]
            cells += [f"{decode:.1f}", f"{rates[0].decode / decode:.2f} x"]
            cells += ["" if error is None else f"{error:.3g}" for error in errors]
            say(row.format(engine, dtype, *cells).rstrip())
        by_engine = {each.engine: each for each in rates}
        if stock := by_engine.get(model.STOCK):
            ours = by_engine[model.ACCELERATED]
            gains = ours.prefill / stock.prefill, ours.decode / stock.decode
            say("infini.accelerate gains {:.2f} x in prefill and {:.2f} x in decode".format(*gains))
        report += [each._asdict() for each in rates]
    return report


def _time_overhead(options: argparse.Namespace, say: Say) -> dict[str, float]:
    from infini.bench import overhead

    seconds = overhead.measure(options.rounds or _ROUNDS)
    say("\nmicroseconds for a product of 8 floats")
    for name, value in seconds.items():
        say(f"  {name:<30}{value * 1e6:8.2f}")
    return seconds


def _time_cpp(options: argparse.Namespace, say: Say) -> dict[str, dict[str, float]]:
    from infini.bench import cpp

    try:
        figures = cpp.measure(options.rounds or _ROUNDS)
    except cpp.ProgramError as error:
        raise CommandError(f"--cpp: {error}") from None
    say(f"\n{'a product of 8 floats, called from':<34}{'C++':>10}{'Python':>10}")
    for name, seconds in figures.items():
        unit, scale = ("s", 1) if seconds["C++"] > 0.01 else ("microseconds", 1e6)
        cells = "".join(f"{value * scale:10.3f}" for value in seconds.values())
        say(f"  {name:<32}{cells:<20}  {unit}")
    return figures


def _time_neighbours(options: argparse.Namespace, say: Say) -> dict[str, float]:
    from infini.bench import neighbours

    ratios = neighbours.measure(options.rounds or _ROUNDS, options.threads)
    say("\nall threads over one, for 1 x 576 by 1536 x 576 beside busy processes")
    for name, ratio in ratios.items():
        say(f"  {name:<30}{ratio:8.2f}")
    return ratios


def _time_linked(options: argparse.Namespace, say: Say) -> list[dict[str, Any]]:
    from infini.bench import linked

    say("\nmicroseconds for a linked call")
    report = []
    for found in linked.measure(options.rounds or _ROUNDS, say):
        own, added = 1e6 * found.library_seconds, 1e6 * (found.call_seconds - found.library_seconds)
        place = f"{found.platform} {found.operator} {found.slot}"
        say(f"  {place:<20}{added:8.2f} added to its own {own:.2f}")
        report.append(found._asdict())
    return report

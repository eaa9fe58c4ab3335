"""Time every slot beside PyTorch and this machine's limits, and say which to prefer."""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
import re
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from infini.cli import options as shared
from infini.cli.options import CommandError
from infini.cli.tables import MEASURES, MODEL_ROUNDS, ROUNDS, Say, others
from infini.core import memory, platforms
from infini.core.contract import Contract
from infini.core.errors import is_installed
from infini.core.platforms import Platform
from infini.formats.mixtures import MIXTURES
from infini.models.kv_cache import KINDS

if TYPE_CHECKING:
    from infini.bench.operators import Result

    Findings = tuple[dict[str, Any], list[Result]]

_NEEDS = {"measure": "model", "kv-cache": "model", "draft": "model", "quantize": "draft"}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("operators", nargs="*", metavar="OPERATOR", help="default: all that have workloads")
    add(
        "--dtype",
        action="append",
        choices=shared.FLOAT_NAMES,
        help="repeatable (default: bfloat16, and also float32 for a float model, or where a slot "
        "declines bfloat16)",
    )
    add("--device", default="cpu", help="such as nvidia, mlu or cuda:1 (default: cpu)")
    add("--workloads", type=_pattern, default="", metavar="REGEX", help="only those of such labels")
    add("--model", metavar="MODEL", help="time a language model instead of operators")
    add(
        "--measure",
        action="append",
        choices=MEASURES,
        help="repeatable, for --model (default: all)",
    )
    add("--kv-cache", choices=KINDS, help="the type of our KV cache, for --model (default: auto)")
    add(
        "--draft",
        action="append",
        metavar="MODEL",
        help="repeatable: time the decoding of --model with this draft, or 'lookup', and without",
    )
    add("--quantize", choices=MIXTURES, help="quantise --model while loading it, for --draft")
    add("--overhead", action="store_true", help="time tiny calls and threads instead of operators")
    add("--cpp", action="store_true", help="time calls from a C++ program instead of operators")
    add("--no-compile", action="store_true", help="leave out torch.compile, which is slow to start")
    add(
        "--rounds",
        type=shared.number(int, 1, 1000),
        metavar="N",
        help=f"default: {ROUNDS}, or {MODEL_ROUNDS} of a model",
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
    say = functools.partial(print, flush=True)
    platform, device = platforms.CPU, options.device
    if device != "cpu":
        shared.require_extra("--device", "torch")
        platform, device = shared.find_device(device)
    _check(options, platform)
    # Triton prints some of its errors, which must not land in the JSON.
    with contextlib.redirect_stdout(sys.stderr if options.json else sys.stdout):
        if platform is platforms.CPU:
            report, results = _on_cpu(options, say)
        else:
            report, results = _on_accelerator(platform, device, options, say)
    report["operators"] = [result.as_json() for result in results]
    if options.json:
        print(json.dumps(report, indent=1))
    if options.plot:
        from infini.bench import chart
        from infini.cli.tables.operators import headline

        facts = report["machine"]
        caption = facts.get("device") or "{processor}, {vectors}, {threads} threads".format(**facts)
        try:
            chart.draw(headline(results, options), caption, options.plot)
        except OSError as error:
            raise CommandError(f"--plot: {error}") from None
    times = (time for result in results for time in result.slots)
    return int(any(time.slot == 0 and time.status == "failed" for time in times))


def _on_cpu(options: argparse.Namespace, say: Say) -> Findings:
    from infini.bench import other_threads

    threads = shared.use_threads(options)
    if is_installed("torch"):
        import torch

        torch.set_num_threads(threads)
    with other_threads.limited_to(threads):
        return _on_these_threads(options, say)


def _on_these_threads(options: argparse.Namespace, say: Say) -> Findings:
    from infini.bench import limits, operators
    from infini.cli import machine
    from infini.cli.tables.operators import OperatorTable

    contracts = _operators(options, platforms.CPU)
    memory.keep_freed_memory()
    report: dict[str, Any] = {"machine": machine.describe()}
    say("\n".join(f"{name:<11}{value}" for name, value in report["machine"].items()))
    measured = limits.measure(options.rounds or ROUNDS)
    report["limits"] = measured._asdict()
    say(f"limits     {measured}")
    for doubt in measured.doubts():
        say(f"warning    {doubt}; is the machine busy?")

    if options.draft:
        from infini.cli.tables.drafts import time_drafts

        report["drafts"] = time_drafts(options, say)
    elif options.model:
        from infini.cli.tables.model import time_model

        report["model"] = time_model(options, say)
    if options.overhead:
        report["overhead"] = others.time_overhead(options, say)
        report["neighbours"] = others.time_neighbours(options, say)
        report["linked"] = others.time_linked(options, say)
    if options.cpp:
        report["cpp"] = others.time_cpp(options, say)
    if not contracts:
        return report, []
    measure = functools.partial(operators.measure, rounds=options.rounds or ROUNDS)
    results, report["prefer"] = OperatorTable(platforms.CPU, options, say, measure).run(contracts)
    return report, results


def _on_accelerator(
    platform: Platform, device: str, options: argparse.Namespace, say: Say
) -> Findings:
    from infini.bench import accelerator
    from infini.cli.tables.operators import OperatorTable

    contracts = _operators(options, platform)
    timed = accelerator.Accelerator(platform, device, options.rounds or ROUNDS)
    facts, rate = timed.describe(), timed.copy_bytes_per_second()
    say("\n".join(f"{name:<11}{value}" for name, value in facts.items()))
    say(f"limits     copy {rate / 1e9:.1f} GB/s")
    table = OperatorTable(platform, options, say, timed.measure, accelerator.MORE_ROWS)
    results, order = table.run(contracts)
    return {"machine": facts, "limits": {"copy_bytes_per_second": rate}, "prefer": order}, results


def _times_other_things(options: argparse.Namespace) -> bool:
    return bool(options.model or options.overhead or options.cpp)


def _operators(options: argparse.Namespace, platform: Platform) -> list[Contract]:
    from infini.bench import slots

    if _times_other_things(options) and not options.operators:
        return []
    timeable = slots.timeable(platform)
    return [timeable[name] for name in shared.chosen_operators(options.operators, timeable, "time")]


def _check(options: argparse.Namespace, platform: Platform) -> None:
    """Rejects bad options up front, which would otherwise fail only after minutes of measuring."""
    if platform is not platforms.CPU and _times_other_things(options):
        raise CommandError(
            "--device times operators, and goes with no --model, --overhead or --cpp"
        )
    if options.model:
        shared.require_extra("--model", "models")
    for flag, needed in _NEEDS.items():
        if getattr(options, flag.replace("-", "_")) and not getattr(options, needed):
            raise CommandError(f"--{flag} needs --{needed}")
    if options.draft and options.measure:
        raise CommandError("--draft has works of its own, and goes with no --measure")
    if options.overhead or options.plot:
        shared.require_extra("--overhead" if options.overhead else "--plot", "torch")
    if options.cpp and not shutil.which("c++"):
        raise CommandError("--cpp needs a C++ compiler, and there is no c++ on the PATH")
    if options.plot:
        shared.require_extra("--plot", "bench")
        if _times_other_things(options) and not options.operators:
            raise CommandError("--plot draws operators; name some")
        if options.plot.suffix not in (".png", ".svg", ".pdf") or not options.plot.parent.is_dir():
            rule = "a .png, .svg or .pdf file in a folder that exists"
            raise CommandError(f"--plot needs {rule}, got {options.plot}")

"""Draws the results: for each operator, a dot for every workload's speed-up."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from infini.cli.benchmark.operators import Result

_STYLES = {"bfloat16": ("#0072b2", "o"), "float16": ("#e69f00", "s"), "float32": ("#009e73", "^")}


def draw(results: Sequence[Result], caption: str, path: Path) -> None:
    raced = [result for result in results if result.speedup]
    operators = list(dict.fromkeys(result.operator for result in raced))
    figure = Figure(figsize=(8, 1.7 + 0.24 * len(operators)), layout="constrained")
    axes = figure.subplots()
    others = {result.dtype: ("grey", "D") for result in raced if result.dtype not in _STYLES}
    styles = _STYLES | others
    for place, (dtype, (colour, marker)) in enumerate(styles.items()):
        if chosen := [result for result in raced if result.dtype == dtype]:
            heights = [operators.index(result.operator) + (place % 3 - 1) / 5 for result in chosen]
            speedups = [result.speedup or 0 for result in chosen]
            axes.plot(speedups, heights, marker, color=colour, label=dtype, ms=4, alpha=0.75)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}\N{MULTIPLICATION SIGN}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_yticks(range(len(operators)), operators, fontsize=8)
    axes.set_ylim(len(operators) - 0.4, -0.6)
    axes.grid(alpha=0.25)
    axes.set_xlabel("speed over the fastest PyTorch peer; each dot is one shape")
    axes.set_title(caption, fontsize=9)
    figure.legend(loc="outside lower center", ncols=len(styles), frameon=False)
    figure.savefig(path, dpi=120)

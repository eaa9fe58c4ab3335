"""Draws the results: for each operator, a dot for every workload's speed-up."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from infini.bench.operators import Result

_STYLES = {"bfloat16": ("#0072b2", "o"), "float16": ("#e69f00", "s"), "float32": ("#009e73", "^")}


def draw(results: Sequence[Result], caption: str, path: Path) -> None:
    raced = [result for result in results if result.speedup and result.slot == 0]
    operators = list(dict.fromkeys(result.operator for result in raced))
    figure = Figure(figsize=(max(1 + 0.22 * len(operators), 6), 4.4), layout="constrained")
    axes = figure.subplots()
    others = {result.dtype: ("grey", "D") for result in raced if result.dtype not in _STYLES}
    styles = _STYLES | others
    for place, (dtype, (colour, marker)) in enumerate(styles.items()):
        if chosen := [result for result in raced if result.dtype == dtype]:
            places = [operators.index(result.operator) + (place % 3 - 1) / 5 for result in chosen]
            speedups = [result.speedup or 0 for result in chosen]
            axes.plot(places, speedups, marker, color=colour, label=dtype, ms=3, alpha=0.75)
    axes.axhline(1, color="black", linewidth=1)
    axes.set_yscale("log", base=2)
    axes.yaxis.set_major_formatter("{x:g}\N{MULTIPLICATION SIGN}")
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.set_xticks(range(len(operators)), operators, fontsize=8, rotation=45, ha="right")
    axes.set_xlim(-0.6, len(operators) - 0.4)
    axes.grid(alpha=0.25)
    axes.set_ylabel("speed over the fastest PyTorch peer", fontsize=9)
    axes.set_title(f"{caption}; each dot is one shape", fontsize=9)
    axes.legend(loc="upper left", ncols=len(styles), fontsize=8)
    figure.savefig(path, dpi=120)

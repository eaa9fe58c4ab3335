"""Draws the README's chart, from the reports that `infini bench --model FILE --json` prints."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

from infini.bench.model import LLAMA_CPP, OURS

WORKS = {"prefill": "Reading a prompt of 512 tokens", "decode": "Generating"}
ENGINES = {OURS: ("InfiniOps", "#0072b2"), LLAMA_CPP: ("llama.cpp", "#b0b0b0")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chart", type=Path)
    parser.add_argument("reports", type=Path, nargs="+", help="each file's name labels its bars")
    options = parser.parse_args()
    reports = {path.stem: json.loads(path.read_text("utf-8")) for path in options.reports}
    rows = [{row["engine"]: row for row in report["model"]} for report in reports.values()]

    figure = Figure(figsize=(8.5, 1 + 0.55 * len(rows)), layout="constrained")
    panels = figure.subplots(1, len(WORKS), sharey=True)
    for axes, (work, title) in zip(panels, WORKS.items(), strict=True):
        for number, (engine, (label, colour)) in enumerate(ENGINES.items()):
            places = [place + 0.38 * number - 0.19 for place in range(len(rows))]
            rates = [row[engine][work] for row in rows]
            texts = [f"{rate:.0f}" if rate >= 100 else f"{rate:.1f}" for rate in rates]
            if engine == OURS:
                ratios = (row[OURS][work] / row[LLAMA_CPP][work] for row in rows)
                texts = [
                    f"{a} ({b:.1f}\N{MULTIPLICATION SIGN})"
                    for a, b in zip(texts, ratios, strict=True)
                ]
            bars = axes.barh(places, rates, 0.36, color=colour, label=label)
            axes.bar_label(bars, texts, padding=3, fontsize=8)
        axes.set_title(f"{title}, tokens/s", fontsize=10)
        axes.set(xticks=[], xmargin=0.25)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].set_yticks(range(len(rows)), reports, fontsize=9)
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.savefig(options.chart, dpi=120)


if __name__ == "__main__":
    main()

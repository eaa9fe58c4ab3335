"""The table of `--draft`."""

import argparse
from typing import Any

from infini.bench import drafts
from infini.cli.tables import MODEL_ROUNDS, Say
from infini.core import dtypes

_LINE = "{:<16}{:>10}{:>12}{:>7}  {}"


def time_drafts(options: argparse.Namespace, say: Say) -> list[dict[str, Any]]:
    report = []
    kind, rounds = options.kv_cache or "auto", options.rounds or MODEL_ROUNDS
    works = list(filter(options.workloads.search, drafts.WORKS))
    for name in dict.fromkeys(options.dtype or ["auto"]):
        say(
            "\n" + _LINE.format(options.quantize or name, "tokens/s", "over plain", "kept", "draft")
        )
        settings = dtypes.BY_NAME.get(name), options.quantize, kind, rounds, works
        for row in drafts.measure(options.model, options.draft, *settings):
            rate, speedup = f"{row.tokens_per_second:.1f}", f"{row.speedup:.2f} x"
            kept = "" if row.kept is None else f"{row.kept:.0%}"
            say(
                _LINE.format(
                    "" if row.draft else row.work, rate, speedup, kept, row.draft or "none"
                )
            )
            report.append(row._asdict() | {"dtype": name, "quantize": options.quantize})
    return report

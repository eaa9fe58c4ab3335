"""The table of `--model`."""

import argparse
from typing import Any

from infini.bench import model, python_share
from infini.bench.model import ACCELERATED, LIMIT, OURS, STOCK, Comparison, Errors
from infini.bench.model_work import STEP_TOKENS, WORKS
from infini.cli.options import CommandError
from infini.cli.tables import MEASURES, MODEL_ROUNDS, Say
from infini.core import dtypes
from infini.loaders.config import read_config
from infini.loaders.files import ModelError
from infini.loaders.sources import open_model

_Rows = dict[str, dict[str, Any]]
_LINE = "{:<36}{:>12}{:>10}{:>10}  {}"


def time_model(options: argparse.Namespace, say: Say) -> list[dict[str, Any]]:
    measures = _measures_that_fit(options, say)
    report: list[dict[str, Any]] = []
    kind, rounds = options.kv_cache or "auto", options.rounds or MODEL_ROUNDS
    asked = [dtypes.BY_NAME[name] for name in dict.fromkeys(options.dtype or ())]
    for dtype in asked or model.usual_dtypes(options.model):
        rows = _compare(Comparison(options.model, dtype, kind), measures, rounds, say)
        if "python_share" in measures:
            try:
                share = python_share.measure(options.model, str(dtype or "auto"), kind, rounds)
            except ModelError as error:  # Only this needs a tokenizer.
                say(f"\npython_share is left out: {error}")
            else:
                rows[OURS]["python_share"] = share
                say(f"\n{share:.1%} of a decode step of LLM.generate is outside the operators")
        report += rows.values()
    return report


def _measures_that_fit(options: argparse.Namespace, say: Say) -> list[str]:
    context, measures = read_config(open_model(options.model)).context, []
    if context < STEP_TOKENS:
        raise ModelError(f"{options.model}: the benchmark needs a context of {STEP_TOKENS} tokens")
    for name in dict.fromkeys(options.measure or MEASURES):
        if name not in WORKS or WORKS[name].length <= context:
            measures.append(name)
            continue
        problem = f"needs a context of {WORKS[name].length} tokens, and the model has {context}"
        if options.measure:
            raise CommandError(f"--measure {name} {problem}")
        say(f"{name} is left out: it {problem}")
    return measures


def _compare(comparison: Comparison, measures: list[str], rounds: int, say: Say) -> _Rows:
    for note in comparison.notes:
        say(note)
    absent = dict.fromkeys((*WORKS, *Errors._fields, "python_share"))
    rows: _Rows = {
        name: {"engine": name, "dtype": comparison.dtype, **absent, "of_limit": {}, "settings": {}}
        for name in comparison.names
    }
    for key in filter(WORKS.__contains__, measures):
        title = f"{comparison.dtype}, {WORKS[key].label}"
        say("\n" + _LINE.format(title, "tokens/s", "ours", "of limit", "").rstrip())
        found = comparison.rates(WORKS[key], rounds)
        for name, (rate, settings) in found.items():
            row, share = rows[name], rate / found[LIMIT].tokens_per_second
            row[key], row["of_limit"][key], row["settings"][key] = rate, share, settings
            cells = f"{rate:.1f}", f"{rows[OURS][key] / rate:.2f} x", f"{share:.0%}", settings
            say(_LINE.format(f"  {name}", *cells).rstrip())
        if STOCK in found:
            say(f"  infini.accelerate gains {rows[ACCELERATED][key] / rows[STOCK][key]:.2f} x")
    errors = comparison.errors() if "accuracy" in measures else {}
    if errors and errors[OURS] != (None, None):
        title = f"{comparison.dtype}, accuracy"
        say("\n" + _LINE.format(title, "logit error", "added KL", "", "").rstrip())
        for name, each in errors.items():
            rows[name] |= each._asdict()
            shown = ["" if error is None else f"{error:.3g}" for error in each]
            say(_LINE.format(f"  {name}", *shown, "", "").rstrip())
    return rows

"""Compile CPU kernels into the code cache ahead of time, as for a container image."""

import argparse
import os
import warnings

from infini import conformance, ops, samples
from infini.cli import options as shared
from infini.cli.options import CommandError
from infini.core import dtypes, settings
from infini.core.contract import CONTRACTS, Contract
from infini.core.dtypes import DType
from infini.dispatch import preference
from infini.formats.mixtures import MIXTURES
from infini.models.kv_cache import KINDS


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("operators", nargs="*", metavar="OPERATOR", help="default: all, or none with --model")
    add("--model", metavar="MODEL", help="compile what generating with it needs")
    add("--quantize", choices=MIXTURES, help="with --model, as for `infini generate`")
    add("--kv-cache", choices=KINDS, help="with --model, as for `infini generate`")
    add("--draft", metavar="MODEL", help="with --model, as for `infini generate`")
    add(
        "--dtype",
        action="append",
        choices=shared.FLOAT_NAMES,
        help="repeatable (default: all three, or the model's own)",
    )


def run(options: argparse.Namespace) -> int:
    from rich.progress import track

    for flag in ("quantize", "kv-cache", "draft"):
        if getattr(options, flag.replace("-", "_")) and not options.model:
            raise CommandError(f"--{flag} needs --model")
    chosen = [dtypes.BY_NAME[name] for name in options.dtype or ()]
    native = [
        contract.name for contract in shared.native_contracts() if samples.has_cases(contract)
    ]
    names = shared.chosen_operators(options.operators, native, "compile")
    # Whatever a preferred slot declines comes to slot 0, so its kernels are always wanted.
    with warnings.catch_warnings(), preference.suspended():
        warnings.filterwarnings("error", "kernels are compiled in memory")
        try:
            if options.model:
                shared.require_extra("--model", "models")
                for dtype in [*chosen] if chosen else [None]:
                    _run_model(options, dtype)
            if options.operators or not options.model:
                floats = chosen or [dtypes.BY_NAME[name] for name in shared.FLOAT_NAMES]
                for name in track(names, "Compiling", transient=True):
                    _run_cases(CONTRACTS[name], floats)
        except UserWarning as warning:
            raise CommandError(warning) from None
    folder = settings.cache_directory()
    print(f"{folder} holds {len(os.listdir(folder))} entries")
    return 0


def _run_cases(contract: Contract, floats: list[DType]) -> None:
    for dtype in shared.dtypes_to_run(contract, floats):
        for case in conformance.cases(contract, dtype):
            getattr(ops, contract.name)(**case.arguments)


def _run_model(options: argparse.Namespace, dtype: DType | None) -> None:
    import numpy as np

    from infini.engine.answer import logprobs_of
    from infini.engine.drafts.loading import read_draft
    from infini.engine.drafts.model import DraftModel
    from infini.engine.runner import Runner
    from infini.engine.sampler import Sampler
    from infini.engine.sizing import default_pages, default_states
    from infini.loaders.config import read_config
    from infini.loaders.sources import open_model
    from infini.loaders.text import Text
    from infini.loaders.weights import read_weights

    model, kind = open_model(options.model), options.kv_cache or "auto"
    config = read_config(model)
    draft = read_draft(options.draft, config, Text(model)) if options.draft else None
    weights = read_weights(model, config, dtype, options.quantize, pack=True)
    pages = default_pages(config, weights, kind)
    runner = Runner(config, weights, pages, kind, states=default_states(config, pages)[0])
    runner.compile()
    sampler = Sampler(config.vocabulary, runner.max_sequences)
    for rows in range(1, runner.max_sequences + 1):
        sampler.compile(rows)
    for count in (1, 2, config.vocabulary):
        logprobs_of(np.zeros(config.vocabulary, np.float32), 0, count)
    if isinstance(draft, tuple):
        DraftModel(Runner(*draft, pages), config.vocabulary).compile()

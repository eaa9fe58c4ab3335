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


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("operators", nargs="*", metavar="OPERATOR", help="default: all, or none with --model")
    add("--model", metavar="MODEL", help="compile what `infini generate` needs for it")
    add("--quantize", choices=MIXTURES, help="with --model, as for `infini generate`")
    add(
        "--dtype",
        action="append",
        choices=shared.FLOAT_NAMES,
        help="repeatable (default: all three, or the model's own)",
    )


def run(options: argparse.Namespace) -> int:
    from rich.progress import track

    if options.quantize and not options.model:
        raise CommandError("--quantize needs --model")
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
                    _run_model(options.model, dtype, options.quantize)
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


def _run_model(source: str, dtype: DType | None, quantize: str | None) -> None:
    from infini.engine.sampler import Sampling, generate
    from infini.loaders.config import read_config
    from infini.loaders.sources import open_model
    from infini.loaders.weights import read_weights
    from infini.models.decoder import CHUNK, Decoder

    model = open_model(source)
    config = read_config(model)
    # Short and long pieces take different kernels, and so do short and long contexts.
    lengths = [1, 2, 3, 5, 8, 16, 64, CHUNK, 1, 2]
    decoder = Decoder(config, read_weights(model, config, dtype, quantize), sum(lengths))
    for length in lengths:
        next(generate(decoder.feed, [0] * length, Sampling()))

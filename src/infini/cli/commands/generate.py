"""Generate text with a Llama, Mistral, Qwen2 or Qwen3 model, on our CPU kernels."""

import argparse
import collections
import contextlib
import itertools
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator

from infini import profile
from infini.cli import options as shared
from infini.cli.options import CommandError, number
from infini.core import dtypes, memory
from infini.formats.mixtures import MIXTURES
from infini.formats.packed import PackedWeight
from infini.models.config import Config
from infini.models.weights import Weights

_TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def configure(parser: argparse.ArgumentParser) -> None:
    def add(flag: str, help: str, **details: object) -> None:
        help += " (default: %(default)s)" if "default" in details else ""
        parser.add_argument(flag, help=help, **details)  # type: ignore[arg-type]

    add("prompt", "what to ask, or with --raw the text to continue", metavar="PROMPT")
    sources = "a folder, a GGUF file, a Hub id, or ID:TYPE for a GGUF file on the Hub"
    add("--model", sources, default=shared.DEFAULT_MODEL, metavar="MODEL")
    add("--quantize", "quantise float weights while loading them", choices=MIXTURES)
    auto = "auto is the model's own, or float32 with a float16 KV cache for quantised weights"
    add("--dtype", auto, choices=("auto", *shared.FLOAT_NAMES), default="auto")
    add(
        "--max-tokens", "the most to generate", type=number(int, 1, 2**30), default=256, metavar="N"
    )
    add("--temperature", "0 is greedy", type=number(float, 0, 1000), default=0.6, metavar="T")
    add("--top-k", "0 keeps all tokens", type=number(int, 0, 2**30), default=50, metavar="K")
    add("--top-p", "1 keeps all tokens", type=number(float, 0, 1), default=0.9, metavar="P")
    add("--seed", "makes the draws repeatable", type=number(int, 0, 2**63 - 1), metavar="N")
    add("--raw", "skip the chat template", action="store_true")
    add("--ignore-eos", "go on past the end-of-text token", action="store_true")
    add("--profile", "print where the time went, by operator", action="store_true")
    shared.add_threads(parser)


def run(options: argparse.Namespace) -> int:
    shared.require_extra("infini generate", "models")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    memory.require(128 * memory.MIB, "to load the libraries that read a model")
    from infini.engine.sampler import checked, generate
    from infini.loaders.config import read_config
    from infini.loaders.sources import open_model
    from infini.loaders.text import Text
    from infini.loaders.weights import read_weights
    from infini.models.decoder import Decoder

    threads = shared.use_threads(options)
    model = open_model(options.model)
    config, text = read_config(model), Text(model)
    if options.raw or not text.has_chat_template:
        prompt = text.encode(options.prompt)
    else:
        (prompt,) = text.encode_chats([[{"role": "user", "content": options.prompt}]])
    count = _tokens_that_fit(config, prompt, options.max_tokens)
    weights = read_weights(model, config, dtypes.BY_NAME.get(options.dtype), options.quantize)
    decoder = Decoder(config, weights, len(prompt) + count)
    sampling = checked(
        **{k: getattr(options, k) for k in ("temperature", "top_k", "top_p", "seed")}
    )

    seconds: list[float] = []
    tokens: Iterable[int] = _timed(generate(decoder.feed, prompt, sampling), count, seconds)
    if not options.ignore_eos:
        tokens = itertools.takewhile(lambda token: token not in config.end_tokens, tokens)
    with profile() if options.profile else contextlib.nullcontext() as timings:
        detokenizer = text.detokenizer(prompt)
        for token in tokens:
            print(_printable(detokenizer.push(token)), end="", flush=True)
    print(_printable(detokenizer.finish()), flush=True)

    if timings is not None:
        print(timings, file=sys.stderr)
    rates = [_rate("prefill", len(prompt), seconds[0])]
    if seconds[1:]:
        rates.append(_rate("decode", len(seconds[1:]), sum(seconds[1:])))
    print(
        f"{'; '.join(rates)}; {_types(weights)}, {threads} thread{'s' * (threads > 1)}",
        file=sys.stderr,
    )
    if len(seconds) == count < options.max_tokens:
        print(f"stopped at the model's context of {_context(config)}", file=sys.stderr)
    return 0


def _context(config: Config) -> str:
    cause = f", the {config.context_key!r} of its config.json" if config.context_key else ""
    return f"{config.context} tokens{cause}"


def _tokens_that_fit(config: Config, prompt: list[int], wanted: int) -> int:
    if not prompt:
        raise CommandError("the prompt is empty")
    if len(prompt) >= config.context:
        raise CommandError(
            f"the prompt has {len(prompt)} tokens, and the model's context holds {_context(config)}"
        )
    if max(prompt) >= config.vocabulary:
        raise CommandError(
            f"the tokenizer gives token {max(prompt)}, and the model has only {config.vocabulary}"
        )
    return min(wanted, config.context - len(prompt))


def _types(weights: Weights) -> str:
    """The formats of packed weights, the one with most bytes first, and the activations' dtype."""
    sizes = collections.Counter[str]()
    for matrix in (*weights.layer_matrices(), weights.head):
        if isinstance(matrix, PackedWeight):
            sizes[matrix.format] += matrix.nbytes
    formats = " + ".join(format for format, _ in sizes.most_common())
    return f"{formats} weights, {weights.dtype}" if formats else weights.dtype.name


def _printable(text: str) -> str:
    if sys.stdout.isatty():
        text = _TERMINAL_CONTROLS.sub("?", text)
    return text.encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding)


def _timed(tokens: Iterator[int], count: int, seconds: list[float]) -> Iterator[int]:
    for _ in range(count):
        started = time.perf_counter()
        token = next(tokens)
        seconds.append(time.perf_counter() - started)
        yield token


def _rate(phase: str, tokens: int, seconds: float) -> str:
    return f"{phase}: {tokens} tokens at {tokens / seconds:.1f} tokens/s"

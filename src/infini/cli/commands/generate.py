"""Generate text with a language model, on our CPU kernels."""

import argparse
import collections
import contextlib
import sys

from infini import profile
from infini.cli import generating
from infini.cli import options as shared
from infini.cli.options import CommandError
from infini.core import dtypes
from infini.formats.packed import PackedWeight
from infini.formats.table import FORMATS
from infini.models.kv_cache import PAGE
from infini.models.weights import Weights

_MOST_CHARACTERS = 1 << 24


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    prompt = "what to ask, or with --raw the text to continue; - reads standard input"
    add("prompt", help=prompt, metavar="PROMPT")
    generating.add_flags(parser, max_tokens=256, temperature=0.6, top_k=50, top_p=0.9)
    add("--raw", help="skip the chat template", action="store_true")
    add("--ignore-eos", help="go on past the end-of-text token", action="store_true")
    add("--profile", help="print where the time went, by operator", action="store_true")


def run(options: argparse.Namespace) -> int:
    generating.prepare("infini generate")
    from infini.engine import requests
    from infini.engine.drafts.loading import read_draft
    from infini.engine.sizing import default_pages, make_engine
    from infini.loaders.config import read_config
    from infini.loaders.sources import open_model
    from infini.loaders.text import Text
    from infini.loaders.weights import read_weights

    threads = shared.use_threads(options)
    words = _read_prompt() if options.prompt == "-" else options.prompt
    model = open_model(options.model)
    config, text = read_config(model), Text(model)
    if options.raw or not text.has_chat_template:
        prompt = text.encode(words, requests.far_too_many(config.context))
    else:
        (prompt,) = text.encode_chats([[{"role": "user", "content": words}]])
    requests.checked_prompt(prompt, config, config.context)
    settings = generating.settings_of(options) | {"ignore_eos": options.ignore_eos}
    draft = read_draft(options.draft, config, text)
    dtype = dtypes.BY_NAME.get(options.dtype)
    weights = read_weights(model, config, dtype, options.quantize, pack=True)
    room = min(options.max_tokens, default_pages(config, weights, options.kv_cache) * PAGE)
    engine = make_engine(config, weights, text, options.kv_cache, len(prompt) + room, draft)

    seconds: list[float] = []
    with profile() if options.profile else contextlib.nullcontext() as timings:
        engine.sampler.compile(1)
        started = engine.clock()
        for piece in engine.stream([requests.make_request(prompt, settings)]):
            seconds.append(engine.clock() - started)
            generating.show(piece.text)
            started = engine.clock()
    print(flush=True)

    if timings is not None:
        print(timings, file=sys.stderr)
    rates = [_rate("prefill", len(prompt), seconds[0])]
    if seconds[1:]:
        rates.append(_rate("decode", len(seconds[1:]), sum(seconds[1:])))
    if drafts := engine.speculator:
        rates.append(f"drafts: {drafts.kept} of {drafts.checked} kept")
    print(
        f"{'; '.join(rates)}; {_types(weights)}, {threads} thread{'s' * (threads > 1)}",
        file=sys.stderr,
    )
    if piece.finish_reason == "length" and len(seconds) < options.max_tokens:
        context = requests.describe_context(config, engine.runner.context)
        print(f"stopped at the model's context of {context}", file=sys.stderr)
    return 0


def _read_prompt() -> str:
    text = generating.standard_input().read(_MOST_CHARACTERS + 1)
    if len(text) > _MOST_CHARACTERS:
        raise CommandError(f"the prompt is longer than the limit of {_MOST_CHARACTERS} characters")
    return generating.without_file_marks(text)


def _types(weights: Weights) -> str:
    """The quantised formats, the one with most bytes first, and the activations' dtype."""
    sizes = collections.Counter[str]()
    for matrix in (*weights.layer_matrices(), weights.head):
        if isinstance(matrix, PackedWeight) and not FORMATS[matrix.format].layout.floats:
            sizes[matrix.format] += matrix.nbytes
    formats = " + ".join(format for format, _ in sizes.most_common())
    return f"{formats} weights, {weights.dtype}" if formats else weights.dtype.name


def _rate(phase: str, tokens: int, seconds: float) -> str:
    return f"{phase}: {tokens} tokens at {tokens / seconds:.1f} tokens/s"

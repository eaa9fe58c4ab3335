"""Times decoding with drafts beside plain decoding of the same weights."""

import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from infini.core.dtypes import DType
from infini.engine.drafts.loading import read_draft
from infini.engine.loop import Engine
from infini.engine.requests import make_request
from infini.engine.sizing import make_engine
from infini.loaders.config import read_config
from infini.loaders.sources import open_model
from infini.loaders.text import Text
from infini.loaders.weights import read_weights

TOKENS = 128
PROSE = (
    "Explain why the sky is blue and why sunsets are red.",
    "Write a short story about a lighthouse keeper who finds a letter in a bottle.",
    "What were the main causes of the fall of the Western Roman Empire?",
    "Write an email to a landlord that asks for a broken heater to be repaired.",
)
CODE = (
    "Write a Python function that merges two sorted lists, with a docstring and tests.",
    "Write a C function that reverses a singly linked list, and a main that tries it.",
    "Write a JavaScript class for a cache that evicts the least recently used entry.",
    "Write a Python script that counts the words of a file and prints the ten most common.",
)
GREEDY: dict[str, Any] = {"temperature": 0}
SAMPLED: dict[str, Any] = {"temperature": 0.6, "top_k": 50, "top_p": 0.9, "seed": 0}
"""The settings of `infini generate`."""
WORKS = {
    "prose": ([[each] for each in PROSE], GREEDY),
    "code": ([[each] for each in CODE], GREEDY),
    "prose, sampled": ([[each] for each in PROSE], SAMPLED),
    "code, sampled": ([[each] for each in CODE], SAMPLED),
    "all 8 at once": ([[*PROSE, *CODE]], GREEDY),
}
"""The prompts of each call, and their settings."""


class Row(NamedTuple):
    work: str
    draft: str | None
    tokens_per_second: float
    speedup: float
    """The median of the rounds' speed-ups."""
    kept: float | None
    """The share of the checked draft tokens that were accepted."""


def measure(
    source: str,
    drafts: Sequence[str],
    dtype: DType | None,
    quantize: str | None,
    kind: str,
    rounds: int,
    works: Sequence[str],
) -> Iterator[Row]:
    model = open_model(source)
    config, text = read_config(model), Text(model)
    loaded = {draft: read_draft(draft, config, text) for draft in (None, *drafts)}
    weights = read_weights(model, config, dtype, quantize, pack=True)
    engines = {
        name: make_engine(config, weights, text, kind, draft=draft)
        for name, draft in loaded.items()
    }
    for work in works:
        calls, settings = WORKS[work]
        prompts = [_encoded(text, each) for each in calls]
        rates: dict[str | None, list[float]] = {name: [] for name in engines}
        for drafting in filter(None, (engine.speculator for engine in engines.values())):
            drafting.checked = drafting.kept = 0
        for _ in range(rounds):
            tokens, seconds = 0, dict.fromkeys(engines, 0.0)
            for call in prompts:
                answers = {}
                for name, engine in engines.items():
                    answers[name], taken = _decode(engine, call, settings)
                    seconds[name] += taken
                    if answers[name] != answers[None]:
                        raise RuntimeError(f"the draft {name} changed the tokens of {work}")
                tokens += sum(len(answer) - 1 for answer in answers[None])
            for name, taken in seconds.items():
                rates[name].append(tokens / taken)
        for name, engine in engines.items():
            ratios = [
                ours / (plain or 1) for ours, plain in zip(rates[name], rates[None], strict=True)
            ]
            counts = engine.speculator
            kept = counts.kept / counts.checked if counts and counts.checked else None
            yield Row(work, name, statistics.median(rates[name]), statistics.median(ratios), kept)


def _encoded(text: Text, prompts: list[str]) -> list[list[int]]:
    if not text.has_chat_template:
        return [text.encode(prompt) for prompt in prompts]
    return text.encode_chats([[{"role": "user", "content": prompt}] for prompt in prompts])


def _decode(
    engine: Engine, prompts: list[list[int]], settings: dict[str, Any]
) -> tuple[list[list[int]], float]:
    """Returns the answers, and the seconds from the first token on. The draft model's reading of
    the prompt is inside those. An answer stops at its end, since what follows would only repeat."""
    requests = [make_request(prompt, settings | {"max_tokens": TOKENS}) for prompt in prompts]
    answers: list[list[int]] = [[] for _ in prompts]
    started = 0.0
    for piece in engine.stream(requests):
        started = started or engine.clock()
        answers[piece.request] += piece.token_ids
    return answers, engine.clock() - started

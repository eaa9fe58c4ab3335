"""What generation returns."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

FinishReason = Literal["stop", "length"]


class Piece(NamedTuple):
    """What one step adds to the answer of one request."""

    request: int
    """The place of the request among those of the call."""
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None
    """Is set in the request's last piece only."""


class Result(NamedTuple):
    text: str
    """It ends before the end token or the stop string."""
    token_ids: list[int]
    """All that were generated, with the end token or those that completed the stop string."""
    finish_reason: FinishReason
    prompt_token_ids: list[int]


def collect(prompts: list[list[int]], pieces: Iterable[Piece]) -> list[Result]:
    texts: list[list[str]] = [[] for _ in prompts]
    tokens: list[list[int]] = [[] for _ in prompts]
    results: dict[int, Result] = {}
    for index, text, token_ids, reason in pieces:
        texts[index].append(text)
        tokens[index] += token_ids
        if reason:
            results[index] = Result("".join(texts[index]), tokens[index], reason, prompts[index])
            texts[index].clear()
    return [results[index] for index in range(len(prompts))]

"""What generation returns."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

FinishReason = Literal["stop", "length"]


class Piece(NamedTuple):
    """What one token adds to the answer of one request."""

    request: int
    """The place of the request among those of the call."""
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None
    """Is set in the request's last piece only."""
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None


class Result(NamedTuple):
    text: str
    """The new text, up to the end token or the stop string."""
    token_ids: list[int]
    """All that were generated, with the end token or those that completed the stop string."""
    finish_reason: FinishReason
    prompt_token_ids: list[int]
    logprobs: list[float] | None = None
    """The log-probability of each of `token_ids`, if the request asked for them."""
    top_logprobs: list[dict[int, float]] | None = None
    """For each of `token_ids`, the likeliest tokens in its place, from the best down."""


def collect(prompts: list[list[int]], pieces: Iterable[Piece]) -> list[Result]:
    unfinished: list[list[Piece]] = [[] for _ in prompts]
    results: dict[int, Result] = {}
    for piece in pieces:
        own = unfinished[piece.request]
        own.append(piece)
        if piece.finish_reason:
            results[piece.request] = Result(
                "".join(each.text for each in own),
                [id for each in own for id in each.token_ids],
                piece.finish_reason,
                prompts[piece.request],
                [value for each in own for value in each.logprobs or ()] or None,
                [best for each in own for best in each.top_logprobs or ()] or None,
            )
            own.clear()
    return [results[index] for index in range(len(prompts))]

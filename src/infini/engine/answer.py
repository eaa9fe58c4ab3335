"""A request under way: turns its tokens into pieces, and knows when it ends."""

from typing import TYPE_CHECKING

import numpy as np

from infini import ops
from infini.engine.requests import Request
from infini.engine.results import FinishReason, Piece
from infini.engine.scheduler import Sequence
from infini.engine.stops import StopFilter, StopStrings
from infini.models.weights import Array

if TYPE_CHECKING:
    from infini.loaders.text import Text


class Answer(Sequence):
    def __init__(
        self,
        index: int,
        request: Request,
        text: "Text",
        stops: StopStrings,
        end_tokens: frozenset[int],
        context: int,
    ) -> None:
        super().__init__(request.prompt)
        self.index, self.request = index, request
        self.sampling, self.prompt_length = request.sampling, len(request.prompt)
        self._end_tokens = frozenset() if request.ignore_eos else end_tokens
        self._longest = min(context, self.prompt_length + request.max_tokens)
        self._detokenizer = text.detokenizer(request.prompt)
        self._filter = StopFilter(stops)

    @property
    def remaining(self) -> int:
        """The most tokens that it can still get."""
        return self._longest - len(self.tokens)

    def append(self, token: int, logits: Array, row: int) -> Piece:
        """Takes the token that was chosen from this row of the logits."""
        self.tokens.append(token)
        reason: FinishReason | None = None
        if token in self._end_tokens:
            text, reason = "", "stop"
        else:
            text = self._detokenizer.push(token)
            if len(self.tokens) == self._longest:
                reason = "length"
            elif self.request.stop and self._filter.would_stop(text + self._detokenizer.peek()):
                reason = "stop"  # No later token can now change what the detokenizer holds back.
        if reason:
            text += self._detokenizer.finish()
        if self.request.stop:
            text = self._filter.push(text)
            if self._filter.has_stopped:
                reason = "stop"
            elif reason:
                text += self._filter.held
        if self.request.logprobs is None:
            return Piece(self.index, text, [token], reason)
        own, best = logprobs_of(logits[row], token, self.request.logprobs)
        return Piece(self.index, text, [token], reason, [own], [best])


def logprobs_of(logits: Array, token: int, count: int) -> tuple[float, dict[int, float]]:
    """Returns the token's log-probability, and those of the `count` likeliest tokens."""
    logprobs, count = np.empty_like(logits), min(count, len(logits))
    ops.log_softmax(logits, -1, None, logprobs)
    values, ids = np.empty(count, np.float32), np.empty(count, np.int64)
    ops.topk(logprobs, count, -1, True, True, values, ids)
    return logprobs.item(token), dict(zip(ids.tolist(), values.tolist(), strict=True))

"""Drafts from a smaller model, which draws with each request's own settings and seed."""

import itertools
import weakref

import numpy as np

from infini import ops
from infini.engine.answer import Answer
from infini.engine.drafts.policy import Policy, Proposal
from infini.engine.runner import Chunk, Runner
from infini.engine.sampler import Draw, Sampler
from infini.engine.scheduler import pages_for
from infini.models.kv_cache import PAGE
from infini.models.weights import Array

_GRADES = 10
_TOKENS_OF_A_ROUND = 16
"""About as many tokens of a prompt take as long as one draft."""


class _Progress:
    """How far the draft model has followed a sequence, since that got its pages."""

    def __init__(self, answer: Answer) -> None:
        self.pages = answer.pages
        self.tokens: list[int] = []
        """The tokens whose keys and values are in the pages, and then the one to compute next."""
        self.computed = 0
        self.confirmed = 0
        """How many of the tokens are known to be the sequence's own."""
        self.published = 0
        """How many of the pages have their keys."""


class DraftModel:
    """Guesses tokens with a smaller model, which computes a sequence only when it needs drafts.

    Its KV cache numbers its pages as the main model's does, so one scheduler serves both.

    A draft's grade is the probability that this model gives it, in tenths.
    """

    guesses = tuple(0.3 + 0.65 * grade / (_GRADES - 1) for grade in range(_GRADES))

    def __init__(self, runner: Runner, vocabulary: int, cost_share: float = 0) -> None:
        """`vocabulary` is the main model's. Either may have more rows of padding than the other."""
        self.runner, self.cost_share = runner, cost_share
        own = runner.model.config.vocabulary
        self._vocabulary = min(vocabulary, own)
        self._sampler = Sampler(own, runner.max_sequences)
        self._probabilities = np.empty((runner.max_sequences, own), np.float32)
        self._progress = weakref.WeakKeyDictionary[Answer, _Progress]()
        self._keys: dict[int, bytes] = {}
        """The keys of the pages that are complete in this model's cache."""

    def draft(self, proposals: list[Proposal], policy: Policy) -> None:
        runner, debt, rows = self.runner, 0.0, len(proposals)
        for proposal in proposals:
            answer = proposal.answer
            longest = proposal.start + proposal.limit
            if longest > runner.context or runner.model.rotary.regime(longest):
                proposal.limit = 0
            elif proposal.limit:
                # Catching up is repaid over the steps to come, of two tokens or so. An answer is
                # expected to go on for as long as it has lasted, so a short one never pays.
                ahead = min(answer.remaining, proposal.start - answer.prompt_length + 2)
                behind = proposal.start - self._follow(answer).computed - 1
                debt += behind / _TOKENS_OF_A_ROUND / (ahead / 2)
        open = policy.worth_a_round(proposals, rows, debt)
        for proposal in open:
            self._catch_up(proposal.answer, runner.max_tokens // len(open))
        while open:
            started = runner.clock()
            self._extend(open, policy)
            policy.count_round(runner.clock() - started)
            rows += len(open)
            open = policy.worth_a_round(open, rows)

    def compile(self) -> None:
        """Compiles the kernels of steps of any size."""
        self.runner.compile()
        logits = np.zeros_like(self._probabilities)
        for rows in range(1, len(logits) + 1):
            self._sampler.compile(rows)
            self._softmax(logits[:rows])

    def _softmax(self, logits: Array) -> Array:
        out = self._probabilities[: len(logits)]
        ops.softmax(logits, -1, out=out)
        return out

    def _follow(self, answer: Answer) -> _Progress:
        """Drops the drafts that were wrong, and skips the pages that are known."""
        progress, tokens = self._progress.get(answer), answer.tokens
        if progress is None or progress.pages is not answer.pages:
            progress = self._progress[answer] = _Progress(answer)
        start, last = progress.confirmed, len(tokens) - 1
        computed, stop = min(progress.computed, start), min(progress.computed, last)
        while computed < stop and progress.tokens[computed] == tokens[computed]:
            computed += 1
        number = computed // PAGE
        while number < last // PAGE and self._keys.get(answer.pages[number]) == answer.key(number):
            number += 1
        progress.tokens[start:] = [id if id < self._vocabulary else 0 for id in tokens[start:]]
        progress.computed, progress.confirmed = max(computed, number * PAGE), len(tokens)
        return progress

    def _publish(self, answer: Answer) -> None:
        progress = self._progress[answer]
        whole = min(progress.computed, progress.confirmed) // PAGE
        for number in range(progress.published, whole):
            self._keys[answer.pages[number]] = answer.key(number)
        progress.published = whole

    def _catch_up(self, answer: Answer, spare: int) -> None:
        """Leaves at most `spare` tokens to compute."""
        progress = self._follow(answer)
        while (behind := len(answer.tokens) - progress.computed) > spare:
            self._compute([answer], [min(behind - 1, self.runner.max_tokens)])

    def _compute(self, answers: list[Answer], counts: list[int]) -> None:
        chunks = []
        for answer, count in zip(answers, counts, strict=True):
            each = self._progress[answer]
            start, stop = each.computed, each.computed + count
            pages = each.pages[: pages_for(stop)]
            for page in pages[start // PAGE :]:
                self._keys.pop(page, None)
            chunks.append(Chunk(each.tokens[start:stop], start, pages, stop))
        self.runner.forward(chunks)
        for answer, count in zip(answers, counts, strict=True):
            self._progress[answer].computed += count
            self._publish(answer)

    def _extend(self, proposals: list[Proposal], policy: Policy) -> None:
        """Gives each one more draft. Where the model has none to give, any token is its last."""
        sequences = [self._progress[proposal.answer] for proposal in proposals]
        counts = [len(each.tokens) - each.computed for each in sequences]
        self._compute([proposal.answer for proposal in proposals], counts)
        logits = self.runner.logits([end - 1 for end in itertools.accumulate(counts)])
        draws = [
            Draw(proposal.answer.sampling, each.tokens, proposal.answer.prompt_length)
            for proposal, each in zip(proposals, sequences, strict=True)
        ]
        try:
            tokens = self._sampler.choose(logits, draws)
        except ValueError:  # Logits that are not finite cost only the drafts.
            tokens = [self._vocabulary] * len(draws)
        probabilities = self._softmax(logits)
        for row, (proposal, token) in enumerate(zip(proposals, tokens, strict=True)):
            if token >= self._vocabulary:
                token, grade, proposal.limit = 0, 0, 0
            else:
                grade = min(int(probabilities.item(row, token) * _GRADES), _GRADES - 1)
            sequences[row].tokens.append(token)
            policy.add(proposal, token, grade)

"""Decides how many drafts each sequence gets. It touches no tensor.

A draft is worth its chance of being kept, in tokens. It costs the tokens that decoding yields, on
average, in the time that it takes to make the draft and to check it.
"""

import collections
import itertools
import math
import operator
from collections.abc import Sequence

from infini.engine.answer import Answer
from infini.engine.drafts.costs import StepCosts

MOST_DRAFTS = 15
_PLAIN_STEPS = 2
"""The first steps have no drafts, to measure what drafts have to beat."""
_PLAIN_COST = 0.01
"""Later ones come as often as costs this share of the speed, so more often as drafts gain less."""
_MOST_CREDIT, _ALLOWANCE = 3, 0.02
"""Both count the time of plain steps. Drafting spends credit, which is the time that it has saved
lately plus an allowance for each step. So trials that keep failing cost at most that allowance."""
_LEAST_GAIN = 1.1
"""Drafts that only break even would lose, by what is not timed: Python, and reading prompts."""
_ROUNDS_AHEAD = 3
"""One more row may not pay for a larger tile where a few would."""
_HOPED_RATE, _HOPE_STEPS = 0.7, 128
"""While nothing is drafted, the expected rate of agreement creeps back, until it is tried again."""


class Proposal:
    """The drafts of one sequence in one step."""

    def __init__(self, answer: Answer) -> None:
        self.answer, self.start = answer, len(answer.tokens)
        self.limit = 0
        """The most that it may have."""
        self.tokens: list[int] = []
        self.grades: list[int] = []
        """How sure the source is of each, on a scale of its own."""
        self.chances = [1.0]
        """`chances[n]` is that of the first `n` drafts all being kept."""
        self.checked = 0
        """How many of the drafts go into the step."""


class _Average:
    """A moving average, which starts from a guess that weighs as much as a few values."""

    def __init__(self, guess: float, memory: int) -> None:
        self.value, self._count, self._memory = guess, 2, memory

    def add(self, value: float) -> None:
        self._count = min(self._count + 1, self._memory)
        self.value += (value - self.value) / self._count


class _Batches:
    """What is known of steps with about the same number of sequences."""

    def __init__(self) -> None:
        self.costs = StepCosts()
        self.tokens, self.time = _Average(1, 24), _Average(1, 24)
        """The tokens and the time of a step, as multiples of a plain step's."""
        self.credit, self.since_plain = 1.0, 0


class Policy:
    def __init__(self, guesses: Sequence[float], cost_share: float, max_rows: int) -> None:
        """`guesses` has a rate of agreement for each grade, and `cost_share` is a guess of what a
        round of drafts costs beside a plain step."""
        self._rates = [_Average(guess, 48) for guess in guesses]
        self._rate = _Average(_HOPED_RATE, 32)
        self._cost_share, self._max_rows = cost_share, max_rows
        self._by_size = collections.defaultdict[int, _Batches](_Batches)
        self._batches, self._sequences, self._rounds = _Batches(), 0, 0
        self._room = 0
        """The most rows of this step. It does not go far beyond those whose cost is known."""
        self._price = 0.0
        """The tokens that a unit of cost yields."""

    def begin(self, sequences: int) -> bool:
        """Starts a step, and returns whether it may have drafts."""
        batches = self._batches = self._by_size[sequences.bit_length()]
        self._sequences, self._rounds = sequences, 0
        gain = max(batches.tokens.value / batches.time.value, 1)
        if batches.costs.steps < _PLAIN_STEPS or batches.credit < 0 or sequences >= self._max_rows:
            return False
        if batches.since_plain > 3 + (1 - 1 / gain) / _PLAIN_COST:
            return False
        self._room = min(self._max_rows, batches.costs.most_rows * 3 // 2 + 2)
        self._price = max(gain, _LEAST_GAIN) * sequences / batches.costs.of_step(sequences)
        return True

    def add(self, proposal: Proposal, token: int, grade: int) -> None:
        proposal.tokens.append(token)
        proposal.grades.append(grade)
        proposal.chances.append(proposal.chances[-1] * self._rates[grade].value)

    def worth_a_round(self, open: list[Proposal], rows: int, debt: float = 0) -> list[Proposal]:
        """Returns those that are to get another draft. `rows` are the step's so far, and `debt` is
        a further cost, in rounds."""
        of_step, price, rate = self._batches.costs.of_step, self._price, self._rate.value
        open = [each for each in open if len(each.tokens) < each.limit]
        if not open or rows >= self._room:
            return []
        drafting, now, expected = price * self._drafting_cost(), of_step(rows), 0.0
        for rounds in range(1, _ROUNDS_AHEAD + 1):
            expected += rate**rounds
            checking = price * (of_step(rows + rounds * len(open)) - now) / len(open)
            gains = [each.chances[-1] * expected - checking for each in open]
            if sum(gain for gain in gains if gain > 0) > (rounds + debt) * drafting:
                return [each for each, gain in zip(open, gains, strict=True) if gain > 0]
        return []

    def count_round(self, seconds: float) -> None:
        self._rounds += 1
        self._batches.costs.add_drafting(seconds, self._drafting_cost())

    def choose(self, proposals: list[Proposal]) -> None:
        """Sets how many drafts of each are checked: the likeliest, as far as they pay."""
        of_step, rows = self._batches.costs.of_step, self._sequences
        drafts = [(chance, each) for each in proposals for chance in each.chances[1:]]
        drafts.sort(key=lambda draft: -draft[0])
        best, best_count, expected = -self._price * of_step(rows), 0, 0.0
        for count, (chance, _) in enumerate(drafts[: max(self._room - rows, 0)], 1):
            expected += chance
            if (value := expected - self._price * of_step(rows + count)) > best:
                best, best_count = value, count
        for _, proposal in drafts[:best_count]:
            proposal.checked += 1

    def learn(self, proposals: list[Proposal], seconds: float) -> None:
        """Follows the step, which took so long without the drafting. A draft that was not checked
        counts too, if the step drew the token in its place."""
        rows, tokens, has_drafts = 0, 0.0, False
        for proposal in proposals:
            drawn = proposal.answer.tokens[proposal.start :]
            for token, draft, grade in zip(drawn, proposal.tokens, proposal.grades, strict=False):
                has_drafts = True
                self._rate.add(token == draft)
                self._rates[grade].add(token == draft)
            # The tokens that were to be expected, by what is known now, leave luck out of it.
            rates = [self._rates[grade].value for grade in proposal.grades[: proposal.checked]]
            tokens += sum(itertools.accumulate(rates, operator.mul, initial=1))
            rows += 1 + proposal.checked
        if not has_drafts and self._rate.value < _HOPED_RATE:
            self._rate.value += (_HOPED_RATE - self._rate.value) / _HOPE_STEPS
        batches, costs = self._batches, self._batches.costs
        # One stall, as when the process is stopped for a while, must not use up all credit.
        most = 2 * costs.of_step(rows) if costs.steps else math.inf
        costs.add_step(rows, seconds)
        cost = min(costs.of_step(rows), most) + (
            self._rounds and self._rounds * self._drafting_cost()
        )
        gained, spent = tokens / self._sequences, cost / costs.of_step(self._sequences)
        batches.tokens.add(gained)
        batches.time.add(spent)
        batches.credit = min(batches.credit + gained - spent + _ALLOWANCE, _MOST_CREDIT)
        batches.since_plain = batches.since_plain + 1 if rows > self._sequences else 0

    def _drafting_cost(self) -> float:
        costs = self._batches.costs
        return costs.of_drafting() or self._cost_share * costs.of_step(self._sequences)

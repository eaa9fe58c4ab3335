"""The number of drafts, on a simulated machine whose costs and noise are known."""

import itertools
import random
from types import SimpleNamespace

import pytest

from infini.engine.drafts.policy import MOST_DRAFTS, Policy, Proposal


def flat(rows):
    return max(1 + rows / 50, rows / 12)


def stairs(rows):
    return 1 + rows / 50 if rows <= 4 else 0.9 * -(-rows // 4)


def proportional(rows):
    return rows


class Simulation:
    def __init__(self, cost_of, drafting=0.1):
        self.cost_of, self.drafting, self.rng = cost_of, drafting, random.Random(0)
        self.policy = Policy([0.6], drafting, 64)

    def measured(self, cost, step):
        """The machine's speed drifts, and now and then a step stalls."""
        stall = 3 if self.rng.random() < 0.03 else 1
        return 0.05 * cost * (1 + step // 70 % 2 * 0.6) * self.rng.uniform(1, 1.1) * stall

    def gain(self, rate, sequences=1, steps=400):
        """Returns the speed-up over plain decoding. A right draft is 1, as is every token."""
        policy, cost, tokens = self.policy, 0, 0
        for step in range(steps):
            proposals = [Proposal(SimpleNamespace(tokens=[])) for _ in range(sequences)]
            if policy.begin(sequences):
                for each in proposals:
                    each.limit = MOST_DRAFTS
                open, rows = proposals, sequences
                while open := policy.worth_a_round(open, rows):
                    for each in open:
                        policy.add(each, int(self.rng.random() < rate), 0)
                    drafting = self.drafting * self.cost_of(len(open))
                    policy.count_round(self.measured(drafting, step))
                    cost, rows = cost + drafting, rows + len(open)
                policy.choose(proposals)
            for each in proposals:
                each.answer.tokens += [1] * ([*each.tokens[: each.checked], 0].index(0) + 1)
                tokens += len(each.answer.tokens)
            rows = sum(1 + each.checked for each in proposals)
            assert rows <= 64
            cost += self.cost_of(rows)
            policy.learn(proposals, self.measured(self.cost_of(rows), step))
        return tokens / cost / (sequences / self.cost_of(sequences))

    def best_fixed_gain(self, rate, sequences):
        plain = self.cost_of(sequences)
        return max(
            sum(rate**n for n in range(drafts + 1))
            * plain
            / (self.cost_of(sequences * (1 + drafts)) + drafts * self.drafting * plain)
            for drafts in range(min(MOST_DRAFTS, 64 // sequences - 1) + 1)
        )


@pytest.mark.parametrize("cost_of", [flat, stairs, proportional])
@pytest.mark.parametrize("sequences", [1, 4, 24])
def test_it_comes_near_the_best_fixed_number_and_never_far_below_none(cost_of, sequences):
    for rate in (0, 0.3, 0.7, 0.95):
        simulation = Simulation(cost_of)
        least = max(0.95, 0.88 * simulation.best_fixed_gain(rate, sequences))
        assert simulation.gain(rate, sequences) > least, rate


def test_it_drafts_again_once_drafts_are_right_again():
    simulation = Simulation(flat)
    assert 0.95 < simulation.gain(0) < 1
    assert simulation.gain(0.9, steps=150) > 2


def test_a_draft_model_as_slow_as_the_main_one_is_left_alone():
    assert Simulation(flat, drafting=1).gain(0.9) > 0.98


def test_costs_stay_near_the_measured_seconds():
    """An estimate that drifts by a steady factor reaches 0 in a process that runs for hours."""
    simulation = Simulation(flat)
    simulation.gain(0.7, steps=3000)
    assert 0.03 < simulation.policy._batches.costs.of_step(4) < 0.12


@pytest.mark.parametrize("call", range(12))
def test_one_long_stall_does_not_end_the_drafting(call):
    simulation, calls = Simulation(flat), itertools.count()
    usual = simulation.measured
    simulation.measured = lambda cost, step: 1000 if next(calls) == call else usual(cost, step)
    assert simulation.gain(0.7, steps=150) > 1.6

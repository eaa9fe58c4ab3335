"""The scheduler and the pool, with no model: a slot holds the whole prefix that was fed to it,
and so does a state."""

import random

import pytest

from infini.engine.block_pool import BlockPool
from infini.engine.scheduler import Job, Scheduler, Sequence, pages_for
from infini.engine.state_pool import StatePool
from infini.models.kv_cache import PAGE


class Machine:
    def __init__(
        self, pages=100, kept=100, tokens=64, sequences=8, regime=lambda length: 0, states=0
    ):
        self.pool, self.regime, self.limits = BlockPool(pages, kept), regime, (tokens, sequences)
        self.state_pool = StatePool(states, kept, self.copy_state) if states else None
        self.scheduler = Scheduler(self.pool, tokens, sequences, regime, self.state_pool)
        self.slots, self.states, self.goals = {}, {}, {}

    def copy_state(self, source, target):
        self.states[target] = self.states[source]

    def advance_states(self, step, is_interrupted):
        assert len({each.state for each, _ in step}) == len(step)
        for each, count in step:
            assert 0 <= each.state < self.state_pool.size
            start, regime = each.computed, self.regime(len(each.tokens))
            assert not start or self.states[each.state] == (regime, each.tokens[:start])
            self.states[each.state] = is_interrupted or (regime, each.tokens[: start + count])

    def job(self, prompts, new=1):
        job = Job(map(Sequence, prompts))
        self.goals |= {each: len(each.tokens) + new for each in job.unfinished}
        return job

    def contents(self, sequence, start, stop):
        content = self.regime(len(sequence.tokens))
        for position, token in enumerate(sequence.tokens[:stop]):
            content = hash((content, token))
            if position >= start:
                yield (sequence.pages[position // PAGE], position % PAGE), content

    def step(self, job, is_interrupted=False):
        step = self.scheduler.schedule(job)
        assert 0 < len(step) <= self.limits[1]
        assert all(count > 0 for _, count in step)
        written = [
            item
            for each, n in step
            for item in self.contents(each, each.computed, each.computed + n)
        ]
        assert len(dict(written)) == len(written) <= self.limits[0]
        assert all(0 <= page < self.pool.size for (page, _), _ in written)
        if self.state_pool:
            self.advance_states(step, is_interrupted)
        if is_interrupted:
            self.slots |= {slot: "half written" for slot, _ in written}
            return self.scheduler.recover()
        self.slots |= dict(written)
        self.scheduler.complete(step)
        for sequence, _ in step:
            assert dict(self.contents(sequence, 0, sequence.computed)).items() <= self.slots.items()
            if sequence.computed == len(sequence.tokens):
                sequence.tokens.append(sum(sequence.tokens) % 3)
                if len(sequence.tokens) == self.goals[sequence]:
                    self.scheduler.finish(job, sequence)
        return [count for _, count in step]

    def run(self, prompts, new=1):
        job, steps = self.job(prompts, new), []
        while job.unfinished:
            steps.append(self.step(job))
        assert self.pool.available == self.pool.size
        return steps


@pytest.mark.parametrize("seed", range(60))
def test_every_sequence_reads_its_own_prefix_and_ends(seed):
    rng = random.Random(seed)
    boundary = rng.choice([30, 1000])
    machine = Machine(
        pages=rng.randint(pages_for(150), 30),
        kept=rng.choice([0, 3, 100]),
        tokens=rng.choice([3, 16, 50, 512]),
        sequences=rng.choice([1, 3, 64]),
        regime=lambda length: int(length > boundary),
        states=seed % 2 * rng.choice([1, 2, 5, 100]),
    )
    stems = [rng.choices(range(3), k=110) for _ in range(2)]

    def prompt():
        return rng.choice(stems)[: rng.randint(1, 110)] + [7] * rng.choice([0, 0, 20])

    jobs = [
        machine.job([prompt() for _ in range(rng.randint(1, 6))], rng.randint(1, 20))
        for _ in range(4)
    ]
    for _ in range(5000):
        if not (live := [job for job in jobs if job.unfinished and not job.is_abandoned]):
            break
        job = rng.choice(live)
        before = sum(len(each.tokens) for each in machine.goals)
        while sum(len(each.tokens) for each in machine.goals) == before:
            machine.step(job, is_interrupted=rng.random() < 0.02)
        job.is_abandoned = rng.random() < 0.01
    assert not live
    machine.scheduler.drop_abandoned()
    for pool in filter(None, (machine.pool, machine.state_pool)):
        assert pool.available == pool.size


def test_a_long_prompt_goes_in_chunks_beside_the_decodes():
    assert Machine(tokens=32).run([[1] * 4, [2] * 70], new=3) == [
        [4, 28],
        [1, 31],
        [1, 11],
        [1],
        [1],
    ]


def test_a_sequence_joins_as_another_leaves():
    machine = Machine(sequences=2)
    job = machine.job([[1], [2], [3] * 5], new=3)
    machine.goals[job.waiting[0]] = 2
    assert [machine.step(job) for _ in range(3)] == [[1, 1], [1, 5], [1, 1]]


def test_requests_of_one_step_share_their_prefix_and_so_do_later_ones():
    machine, stem = Machine(tokens=512), list(range(2 * PAGE))
    assert machine.run([[*stem, 1], [*stem, 2, 3], stem]) == [[2 * PAGE + 1, 2, PAGE]]
    assert machine.run([[*stem, 4]]) == [[1]]


def test_generated_pages_are_shared_too():
    machine = Machine()
    job = machine.job([[1] * 10], new=3 * PAGE)
    (sequence,) = job.unfinished
    while job.unfinished:
        machine.step(job)
    assert machine.run([sequence.tokens]) == [[10]]


def test_an_equal_page_after_another_prefix_is_not_shared():
    machine = Machine()
    machine.run([[1] * PAGE + [2] * PAGE + [0], [3] * PAGE + [0]])
    assert machine.run([[3] * PAGE + [2] * PAGE + [0]]) == [[PAGE + 1]]


def test_a_full_pool_makes_requests_wait():
    prompts = [[token] * (2 * PAGE - 2) for token in range(3)]
    assert Machine(pages=3, tokens=512).run(prompts, new=2) == [[2 * PAGE - 2], [1]] * 3


def test_a_sequence_that_outgrows_its_regime_starts_again():
    machine = Machine(regime=lambda length: int(length > 20))
    assert machine.run([[1] * 19], new=4) == [[19], [1], [21], [1]]


def test_the_pool_reuses_its_pages_before_it_grows():
    machine = Machine(pages=10_000, kept=6, sequences=2)
    machine.run([[token] * 40 for token in range(200)])
    assert machine.pool.touched <= 6 + 2 * pages_for(40) + 1
    assert machine.run([[199] * 40]) == [[40 - 2 * PAGE]]


def test_the_start_of_a_prefix_outlasts_its_end():
    machine = Machine(pages=4)
    machine.run([[1] * (3 * PAGE + 1)])
    machine.run([[2] * (PAGE + 1)])
    assert machine.run([[1] * (3 * PAGE + 1)]) == [[PAGE + 1]]


def test_a_paused_job_gives_up_half_of_a_full_pool():
    machine = Machine(pages=16, tokens=512, sequences=64)
    paused = machine.job([[token] * 3 for token in range(20)], new=5)
    assert len(machine.step(paused)) == 8
    other = machine.job([[token] * 3 for token in range(20)], new=5)
    assert abs(len(machine.step(other)) - len(paused.running)) <= 1


def test_sequences_wait_for_a_state():
    assert Machine(states=2).run([[1], [2], [3]], new=2) == [[1, 1], [1, 1], [1], [1]]


def test_the_next_turn_of_a_chat_starts_from_a_snapshot_of_the_state():
    machine, first = Machine(tokens=512, states=4), [1] * (5 * PAGE + 9)
    assert machine.run([first]) == [[5 * PAGE], [9]]
    assert machine.run([first[:-3] + [2] * 20]) == [[26]]
    assert machine.run([first[: 5 * PAGE - 1] + [2] * 2]) == [[4 * PAGE], [PAGE + 1]]


def test_a_state_is_saved_where_two_prompts_part():
    machine, system = Machine(tokens=512, states=9), [1] * (4 * PAGE + 3)
    steps = [machine.run([system + [token] * (6 * PAGE)]) for token in (2, 3, 4)]
    assert steps[1] == [[4 * PAGE], [5 * PAGE], [PAGE + 3]]
    assert steps[2] == [[5 * PAGE], [PAGE + 3]]


@pytest.mark.parametrize(("states", "kept"), [(5, 1), (8, 3), (11, 3)])
@pytest.mark.parametrize("question", [1, 5 * PAGE])
def test_a_large_batch_keeps_the_snapshot_of_its_system_message(states, kept, question):
    """Its sequences want every state, and long questions leave snapshots of their own."""
    pool = StatePool(states, kept, lambda source, target: None)
    scheduler = Scheduler(BlockPool(9999, 9999), 512, 8, lambda length: 0, pool)
    job = Job(Sequence([0] * 1024 + [token] * question) for token in range(1, 60))
    from_the_start = 0
    while job.unfinished:
        step = scheduler.schedule(job)
        from_the_start += sum(each.computed == 0 for each, _ in step)
        scheduler.complete(step)
        for each, _ in step:
            if each.computed == len(each.tokens):
                each.tokens.append(0)
                if len(each.tokens) == 1024 + question + 30:
                    scheduler.finish(job, each)
    assert from_the_start <= 3


def test_drafts_get_only_spare_pages_and_stay_in_their_regime():
    machine = Machine(pages=5, regime=lambda length: int(length > 20))
    job = machine.job([[1] * 13, [2] * 13, [3] * 13], new=5)
    machine.step(job)
    assert [machine.scheduler.make_room(job, each, 9) for each in job.running] == [2, 2, 2]
    machine.scheduler.finish(job, job.running[-1])
    assert [machine.scheduler.make_room(job, each, 9) for each in job.running] == [6, 6]

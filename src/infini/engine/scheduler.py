"""Chooses the tokens of each step, and gives their sequences pages and states. It touches no
tensor."""

from array import array
from collections import deque
from collections.abc import Callable, Iterable

from infini.core.integers import ceil_div
from infini.engine.block_pool import BlockPool, page_key
from infini.engine.state_pool import StatePool, snapshot_places
from infini.models.kv_cache import PAGE


def pages_for(tokens: int) -> int:
    return ceil_div(tokens, PAGE)


class Sequence:
    def __init__(self, tokens: Iterable[int], reuses_prefix: bool = True) -> None:
        self.tokens, self.reuses_prefix = list(tokens), reuses_prefix
        self.pages = array("i")
        self.computed = 0
        """How many of the tokens have their keys and values in the pages."""
        self.state = 0
        """The index of the sequence's recurrent state, if the model has such states."""
        self.snapshots: list[int] = []
        """The positions, still to come, at which its state is to be saved."""
        self.regime = 0
        """Which set of rotary frequencies the sequence's tokens are computed with."""
        self._keys: list[bytes] = []

    def set_regime(self, regime: int) -> None:
        if regime != self.regime:
            self._keys, self.regime = [], regime

    def key(self, number: int) -> bytes:
        """The key of one of its full pages."""
        keys = self._keys
        for start in range(len(keys) * PAGE, (number + 1) * PAGE, PAGE):
            previous = keys[-1] if keys else self.regime.to_bytes(32, "little")
            keys.append(page_key(previous, self.tokens[start : start + PAGE]))
        return keys[number]


class Job:
    """The sequences of one call. They start in order, and only the running ones hold pages."""

    def __init__(self, sequences: Iterable[Sequence]) -> None:
        self.unfinished = dict.fromkeys(sequences)
        self.waiting = deque(self.unfinished)
        self.running: list[Sequence] = []
        self.is_abandoned = False
        """Anyone may set this at any time. The next step of any job then frees its pages."""


Step = list[tuple[Sequence, int]]
"""Sequences, each with the number of its tokens to compute next."""


class Scheduler:
    """Several jobs share the pool, and each step serves one. A sequence must fit the pool alone.

    A sequence that loses its pages waits again, and recomputes what the pool has not kept.
    """

    def __init__(
        self,
        pool: BlockPool,
        max_tokens: int,
        max_sequences: int,
        regime: Callable[[int], int],
        states: StatePool | None = None,
    ) -> None:
        """The limits are those of a step. `regime` is that of `RotaryTables`."""
        self.pool, self.states, self._regime = pool, states, regime
        self._max_tokens, self._max_sequences = max_tokens, max_sequences
        self._jobs: dict[Job, None] = {}

    def schedule(self, job: Job) -> Step:
        """The running sequences go first, and waiting ones join with the tokens that are left."""
        self.drop_abandoned()
        self._jobs[job] = None
        self._grow(job)
        step: Step = []
        budget = self._max_tokens
        # Each layer writes all its keys before it attends, so a step's pages can be shared in it.
        upcoming: dict[bytes, int] = {}
        while budget and (len(step) < len(job.running) or self._admit(job, upcoming)):
            sequence = job.running[len(step)]
            start = sequence.computed
            stop = sequence.snapshots[0] if sequence.snapshots else len(sequence.tokens)
            count = min(stop - start, budget)
            for number in range(start // PAGE, (start + count) // PAGE):
                upcoming[sequence.key(number)] = sequence.pages[number]
            step.append((sequence, count))
            budget -= count
        return step

    def make_room(self, job: Job, sequence: Sequence, drafts: int) -> int:
        """Returns how many of these drafts can follow a running sequence's tokens. They get only
        pages that the other sequences can spare."""
        length, pages = len(sequence.tokens), sequence.pages
        while len(pages) * PAGE < length + drafts and self.pool.available >= len(job.running):
            pages.append(self.pool.take())
        drafts = min(drafts, len(pages) * PAGE - length)
        while self._regime(length + drafts) != sequence.regime:
            drafts -= 1
        return drafts

    def complete(self, step: Step) -> None:
        """Notes that the step has run. Its counts include the drafts that were kept."""
        for sequence, count in step:
            start = sequence.computed
            sequence.computed += count
            for number in range(start // PAGE, sequence.computed // PAGE):
                self.pool.publish(sequence.pages[number], sequence.key(number))
            if self.states and sequence.computed in sequence.snapshots:
                last_page = sequence.snapshots.pop(0) // PAGE - 1
                self.states.save(sequence.state, sequence.key(last_page))

    def finish(self, job: Job, sequence: Sequence) -> None:
        self._stop(job, sequence)
        del job.unfinished[sequence]
        if not job.unfinished:
            del self._jobs[job]

    def drop_abandoned(self) -> None:
        for job in [job for job in self._jobs if job.is_abandoned]:
            while job.running:
                self._stop(job, job.running[-1])
            del self._jobs[job]

    def recover(self) -> None:
        """Makes all sequences wait. This repairs whatever an exception has left half done, in any
        method, this one included."""
        for job in self._jobs:
            job.waiting, job.running = deque(job.unfinished), []
        self.pool.release_all()
        if self.states:
            self.states.release_all()

    def _grow(self, job: Job) -> None:
        """Gives each running sequence room for its new token, the oldest first."""
        place = 0
        while place < len(job.running):
            sequence = job.running[place]
            length = len(sequence.tokens)
            if self._regime(length) != sequence.regime:
                self._preempt(job, sequence)
            elif len(sequence.pages) * PAGE >= length:
                place += 1
            elif self.pool.available:
                sequence.pages.append(self.pool.take())
            else:
                loser = self._rival(job, len(job.running) - 1) or job
                self._preempt(loser, loser.running[-1])

    def _admit(self, job: Job, upcoming: dict[bytes, int]) -> bool:
        """Starts the next waiting sequence, if there is a state and pages for all its tokens."""
        if not job.waiting or len(job.running) == self._max_sequences:
            return False
        pool, states, sequence = self.pool, self.states, job.waiting[0]
        sequence.set_regime(self._regime(len(sequence.tokens)))
        shared = self._known_prefix(sequence, upcoming) if sequence.reuses_prefix else []
        known = len(shared)
        while states and shared and states.find(sequence.key(len(shared) - 1)) is None:
            shared.pop()
        own = pages_for(len(sequence.tokens)) - len(shared)
        # A page is left for each running sequence, or the next step might undo this one's work.
        needed = own + len(shared) + len(job.running)
        while needed > pool.available + sum(map(pool.is_in_use, shared)) or (
            states and not states.can_start
        ):
            loser = self._rival(job, len(job.running) + 1 if job.running else 0)
            if loser is None:
                return False
            self._preempt(loser, loser.running[-1])
        for page in shared:
            pool.share(page)
        sequence.pages = array("i", shared + [pool.take() for _ in range(own)])
        sequence.computed = len(shared) * PAGE
        if states:
            sequence.state = states.start_from(sequence.key(len(shared) - 1) if shared else None)
            if sequence.reuses_prefix:
                sequence.snapshots = snapshot_places(len(sequence.tokens), len(shared), known)
            if common := known if known * PAGE in sequence.snapshots else len(shared):
                states.common = sequence.key(common - 1)
        job.running.append(job.waiting.popleft())
        return True

    def _known_prefix(self, sequence: Sequence, upcoming: dict[bytes, int]) -> list[int]:
        """The last token is left out, since its logits are wanted."""
        pages: list[int] = []
        for number in range((len(sequence.tokens) - 1) // PAGE):
            key = sequence.key(number)
            page = self.pool.find(key)
            if page is None and (page := upcoming.get(key)) is None:
                break
            pages.append(page)
        return pages

    def _rival(self, job: Job, allowed: int) -> Job | None:
        """The other job that runs most sequences, if those are more than `allowed`."""
        rivals = (each for each in self._jobs if each is not job and len(each.running) > allowed)
        return max(rivals, key=lambda each: len(each.running), default=None)

    def _preempt(self, job: Job, sequence: Sequence) -> None:
        self._stop(job, sequence)
        job.waiting.appendleft(sequence)

    def _stop(self, job: Job, sequence: Sequence) -> None:
        job.running.remove(sequence)
        self.pool.release(sequence.pages)
        if self.states:
            self.states.release([sequence.state])

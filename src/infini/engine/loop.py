"""The loop of steps: schedule, run the model, choose tokens, and turn them into text."""

import functools
import threading
from collections.abc import Callable, Generator, Iterable
from typing import TYPE_CHECKING, TypeVar, cast

import numpy as np

from infini.engine.answer import Answer
from infini.engine.block_pool import BlockPool
from infini.engine.drafts.lookup import Lookup
from infini.engine.drafts.model import DraftModel
from infini.engine.drafts.speculator import Speculator
from infini.engine.progress import Report, ignore
from infini.engine.requests import Request, blaming
from infini.engine.results import Piece
from infini.engine.runner import Chunk, Runner
from infini.engine.sampler import Sampler
from infini.engine.scheduler import Job, Scheduler, Sequence, Step
from infini.engine.state_pool import StatePool
from infini.engine.stops import StopStrings
from infini.models.weights import Array
from infini.runtime import _launcher, recording
from infini.runtime.forking import delays_fork

if TYPE_CHECKING:
    from infini.loaders.text import Text

_Result = TypeVar("_Result")


class Engine:
    """Takes requests that have been checked. Calls and threads take turns, a step at a time."""

    def __init__(
        self,
        runner: Runner,
        text: "Text",
        kept: int,
        kept_states: int = 0,
        drafter: DraftModel | Lookup | None = None,
    ) -> None:
        """`kept` and `kept_states` are those of the `BlockPool` of pages and of states."""
        self.runner, self.text, self._drafter = runner, text, drafter
        config = runner.model.config
        self._end_tokens = config.end_tokens | text.end_tokens
        pool = BlockPool(runner.pages, kept)
        states = StatePool(runner.states, kept_states, runner.copy_state) if runner.states else None
        self.scheduler = Scheduler(
            pool, runner.max_tokens, runner.max_sequences, runner.model.rotary.regime, states
        )
        self._make_choosers()
        self._lock = threading.Lock()
        self._was_cut_short = False

    def stream(
        self, requests: Iterable[Request], report: Report = ignore
    ) -> Generator[Piece, None, None]:
        automaton, context = functools.cache(StopStrings), self.runner.context
        job = Job(
            Answer(index, request, self.text, automaton(request.stop), self._end_tokens, context)
            for index, request in enumerate(requests)
        )
        try:
            while job.unfinished:
                yield from self._in_turn(self._next_pieces, job, report)
        finally:
            # The garbage collector may run this in the midst of a step, so it takes no lock.
            job.is_abandoned = True

    def logits(self, tokens: list[int], report: Report = ignore) -> Array:
        job = Job([Sequence(tokens, reuses_prefix=False)])
        try:
            return self._in_turn(self._all_logits, job, report)
        finally:
            job.is_abandoned = True

    def clock(self) -> float:
        """Returns seconds, without those that went into planning and compiling the models."""
        drafter = self._drafter
        planning = drafter.runner.recording_seconds if isinstance(drafter, DraftModel) else 0
        return self.runner.clock() - planning

    @delays_fork
    def _in_turn(self, work: Callable[[Job, Report], _Result], job: Job, report: Report) -> _Result:
        """Ctrl-C can end the work anywhere, and any clean-up too, so the next turn repairs it."""
        if _launcher.current_recording():
            with recording.paused():
                return self._in_turn(work, job, report)
        with self._lock:
            if self._was_cut_short:
                self.scheduler.recover()
                self._make_choosers()
            self._was_cut_short = True
            result = work(job, report)
            self._was_cut_short = False
            return result

    def _make_choosers(self) -> None:
        """An interrupt may leave these half changed, and they hold nothing that is needed."""
        runner, drafter = self.runner, self._drafter
        self.sampler = Sampler(runner.model.config.vocabulary, runner.max_sequences)
        self.speculator = None if drafter is None else Speculator(drafter, runner, self.scheduler)

    def _compute(self, step: Step) -> None:
        chunks = []
        for sequence, count in step:
            tokens, start = sequence.tokens, sequence.computed
            new = tokens[start : start + count]
            chunks.append(Chunk(new, start, sequence.pages, len(tokens), sequence.state))
        self.runner.forward(chunks)
        self.scheduler.complete(step)

    def _next_pieces(self, job: Job, report: Report) -> list[Piece]:
        """A turn lasts until it has a token, so jobs that take each other's pages still advance."""
        pieces: list[Piece] = []
        while not pieces:
            step, remaining = self.scheduler.schedule(job), len(job.unfinished)
            if self.speculator and all(each.computed == len(each.tokens) - 1 for each, _ in step):
                pieces = self.speculator.step(job, [cast(Answer, each) for each, _ in step])
            tokens = len(pieces) or sum([count for _, count in step])
            pieces = pieces or self._plain_step(job, step)
            report(tokens, remaining - len(job.unfinished))
        return pieces

    def _plain_step(self, job: Job, step: Step) -> list[Piece]:
        self._compute(step)
        answers, rows, tokens = [], [], 0
        for answer, count in step:
            tokens += count
            if isinstance(answer, Answer) and answer.computed == len(answer.tokens):
                answers.append(answer)
                rows.append(tokens - 1)
        if not rows:
            return []
        logits, pieces = self.runner.logits(rows), []
        try:
            chosen = self.sampler.choose(logits, answers)
        except ValueError:
            for answer, values in zip(answers, logits, strict=True):
                self._check_finite(values, f"request {answer.index}")
            raise
        for row, answer in enumerate(answers):
            pieces.append(answer.append(chosen[row], logits, row))
            if pieces[-1].finish_reason:
                self.scheduler.finish(job, answer)
        return pieces

    def _all_logits(self, job: Job, report: Report) -> Array:
        (sequence,) = job.unfinished
        runner = self.runner
        out = np.empty((len(sequence.tokens), runner.model.config.vocabulary), np.float32)
        done = 0
        while done < len(out):
            ((_, count),) = step = self.scheduler.schedule(job)
            self._compute(step)
            for start in range(0, count, runner.max_sequences):
                logits = runner.logits(range(start, min(start + runner.max_sequences, count)))
                self._check_finite(logits, "logits")
                out[done : done + len(logits)] = logits
                done += len(logits)
            report(count, count)
        self.scheduler.finish(job, sequence)
        return out

    def _check_finite(self, logits: Array, subject: str) -> None:
        with blaming(subject):
            self.runner.model.weights.check_for_overflow(logits)
            if not np.isfinite(logits).all():
                raise ValueError("the logits are not finite: a weight is damaged, or too large")

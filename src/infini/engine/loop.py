"""The loop of steps: schedule, run the model, choose tokens, and turn them into text."""

import functools
import sys
import threading
from collections.abc import Callable, Generator, Iterable
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from infini.core import memory
from infini.engine.block_pool import BlockPool
from infini.engine.progress import Report, ignore
from infini.engine.requests import Request, blaming
from infini.engine.results import FinishReason, Piece
from infini.engine.runner import Chunk, Runner
from infini.engine.sampler import Sampler, Sampling
from infini.engine.scheduler import Job, Scheduler, Sequence, Step, pages_for
from infini.engine.stops import StopFilter, StopStrings
from infini.models import kv_cache
from infini.models.config import Config
from infini.models.weights import Array, Weights
from infini.runtime import _launcher, recording
from infini.runtime.forking import delays_fork

if TYPE_CHECKING:
    from infini.loaders.text import Text

_MOST_TOKENS = 1 << 20
_KEPT_BYTES = 512 * memory.MIB

_Result = TypeVar("_Result")


def default_pages(config: Config, weights: Weights, kind: str) -> int:
    """As many as a quarter of the memory holds. `ulimit` counts even the pages that are never
    written, so under it they take a quarter of what the weights and the libraries have left."""
    size = kv_cache.page_bytes(config, weights, kind)
    pages = min(memory.total() // 4 // size, _MOST_TOKENS // kv_cache.PAGE)
    while pages and memory.limit() and not memory.has_room(4 * pages * size):
        pages = pages * 7 // 8
    return max(1, pages)


class _Draw(NamedTuple):
    sampling: Sampling
    tokens: list[int]
    prompt_length: int


def compile_sampler(sampler: Sampler, rows: int) -> None:
    logits = np.zeros((rows, sampler.vocabulary), np.float32)
    sampler.choose(logits, [_Draw(Sampling(), [0], 1)] * rows)


class _Answer(Sequence):
    """A request under way."""

    def __init__(self, index: int, request: Request, text: "Text", stops: StopStrings) -> None:
        super().__init__(request.prompt)
        self.index, self.request = index, request
        self.sampling, self.prompt_length = request.sampling, len(request.prompt)
        self._detokenizer = text.detokenizer(request.prompt)
        self._filter = StopFilter(stops)

    def append(self, token: int, end_tokens: frozenset[int], context: int) -> Piece:
        self.tokens.append(token)
        reason: FinishReason | None = None
        if token in end_tokens and not self.request.ignore_eos:
            text, reason = "", "stop"
        else:
            text = self._detokenizer.push(token)
            if len(self.tokens) in (context, self.prompt_length + self.request.max_tokens):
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
        return Piece(self.index, text, [token], reason)


class Engine:
    """Takes requests that have been checked. Calls and threads take turns, a token at a time."""

    def __init__(self, runner: Runner, text: "Text", kept: int) -> None:
        """`kept` is that of `BlockPool`."""
        self.runner, self.text = runner, text
        config = runner.model.config
        self._end_tokens = config.end_tokens | text.end_tokens
        pool = BlockPool(runner.pages, kept)
        self.scheduler = Scheduler(
            pool, runner.max_tokens, runner.max_sequences, runner.model.rotary.regime
        )
        self.sampler = Sampler(config.vocabulary, runner.max_sequences)
        self._lock = threading.Lock()
        self._was_cut_short = False

    def stream(
        self, requests: Iterable[Request], report: Report = ignore
    ) -> Generator[Piece, None, None]:
        automaton = functools.cache(StopStrings)
        job = Job(
            _Answer(index, request, self.text, automaton(request.stop))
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

    @delays_fork
    def _in_turn(self, work: Callable[[Job, Report], _Result], job: Job, report: Report) -> _Result:
        """Ctrl-C can end the work anywhere, and any clean-up too, so the next turn repairs it."""
        if _launcher.current_recording():
            with recording.paused():
                return self._in_turn(work, job, report)
        with self._lock:
            if self._was_cut_short:
                self.scheduler.recover()
                self.sampler = Sampler(self.sampler.vocabulary, self.sampler.max_rows)
            self._was_cut_short = True
            result = work(job, report)
            self._was_cut_short = False
            return result

    def _step(self, job: Job) -> Step:
        step = self.scheduler.schedule(job)
        chunks = []
        for sequence, count in step:
            tokens, start = sequence.tokens, sequence.computed
            chunks.append(Chunk(tokens[start : start + count], start, sequence.pages, len(tokens)))
        self.runner.forward(chunks)
        self.scheduler.complete(step)
        return step

    def _next_pieces(self, job: Job, report: Report) -> list[Piece]:
        """A turn lasts until it has a token, so jobs that take each other's pages still advance."""
        pieces: list[Piece] = []
        while not pieces:
            answers, rows, tokens = [], [], 0
            for answer, count in self._step(job):
                tokens += count
                if isinstance(answer, _Answer) and answer.computed == len(answer.tokens):
                    answers.append(answer)
                    rows.append(tokens - 1)
            remaining = len(job.unfinished)
            for answer, token in zip(answers, self._choose(answers, rows), strict=True):
                pieces.append(answer.append(token, self._end_tokens, self.runner.context))
                if pieces[-1].finish_reason:
                    self.scheduler.finish(job, answer)
            report(tokens, remaining - len(job.unfinished))
        return pieces

    def _choose(self, answers: list[_Answer], rows: list[int]) -> list[int]:
        if not rows:
            return []
        logits = self.runner.logits(rows)
        try:
            return self.sampler.choose(logits, answers)
        except ValueError:
            for answer, row in zip(answers, logits, strict=True):
                self._check_finite(row, f"request {answer.index}")
            raise

    def _all_logits(self, job: Job, report: Report) -> Array:
        (sequence,) = job.unfinished
        runner = self.runner
        out = np.empty((len(sequence.tokens), runner.model.config.vocabulary), np.float32)
        done = 0
        while done < len(out):
            ((_, count),) = self._step(job)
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


def make_engine(
    config: Config, weights: Weights, text: "Text", kind: str, tokens: int | None = None
) -> Engine:
    """A KV cache whose size is given may fill up with the pages of finished sequences."""
    if tokens is not None:
        pages = kept = pages_for(tokens)
    else:
        pages = default_pages(config, weights, kind)
        kept = _KEPT_BYTES // kv_cache.page_bytes(config, weights, kind)
    size = pages * kv_cache.page_bytes(config, weights, kind)
    memory.require(min(size, sys.maxsize), "for the KV cache")
    return Engine(Runner(config, weights, pages, kind), text, kept)

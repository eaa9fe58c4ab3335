"""Lowering the logits of the tokens that a sequence already has."""

from collections.abc import Iterator
from typing import Generic

from infini import jit
from infini.backends.cpu.drivers.generics import TensorT
from infini.backends.cpu.drivers.planners import Copies, check_rule
from infini.backends.cpu.drivers.program import Program
from infini.contracts.sampling import Histories
from infini.core import dtypes
from infini.jit import Array, Struct, Value


class Penalties(Struct, Generic[TensorT]):
    repetition: TensorT | None
    presence: TensorT | None
    frequency: TensorT | None
    token_ids: TensorT
    cu_seqlens: TensorT
    prompt_lens: TensorT | None
    penalized: TensorT
    """One thread's copy of its row of logits."""


def setting(values: Array | None, row: Value, neutral: float) -> Value:
    """Returns the row's entry, as an int64 if `neutral` is an int and otherwise as a float64."""
    dtype = dtypes.int64 if isinstance(neutral, int) else dtypes.float64
    return jit.constant(neutral, dtype) if values is None else values[row].to(dtype)


class RowPenalties:
    def __init__(self, penalties: Penalties[Array], row: Value) -> None:
        self._token_ids, self._penalized = penalties.token_ids, penalties.penalized
        dtype = self._penalized.dtype
        self._repetition = setting(penalties.repetition, row, 1.0).to(dtype)
        self._presence = setting(penalties.presence, row, 0.0).to(dtype)
        self._frequency = setting(penalties.frequency, row, 0.0).to(dtype)
        self._begin, self._end = penalties.cu_seqlens[row], penalties.cu_seqlens[row + 1]
        self._output_begin = self._begin + setting(penalties.prompt_lens, row, 0)
        self.has_effect = (
            self._repetition.differs(1) | self._presence.differs(0) | self._frequency.differs(0)
        )

    def apply(self, logits: Array, counts: Array) -> Array:
        """Returns the penalised row. `counts` has an entry for each token of the vocabulary and
        needs no clearing, because only the entries of the history's tokens are set and read."""
        penalized, done = self._penalized, -1
        for span in jit.spans(logits.shape[0], jit.lanes_of(penalized.dtype)):
            penalized[span] = logits[span]
        for token in self._tokens(self._begin):
            counts[token] = 0
        for token in self._tokens(self._output_begin):
            counts[token] += 1
        for token in self._tokens(self._begin):
            count, old = counts[token], penalized[token]
            new = jit.select(old > 0, old / self._repetition, old * self._repetition)
            loss = count.to(penalized.dtype) * self._frequency + self._presence
            new -= jit.select(count > 0, loss, 0)
            penalized[token], counts[token] = jit.select(count.equals(done), old, new), done
        return penalized

    def _tokens(self, begin: Value) -> Iterator[Value]:
        """Yields the ids, and checks each again, since another thread may have changed it."""
        for place in jit.loop(begin, self._end):
            token = jit.index(self._token_ids.load_once(place))
            _require_within(token, 0, self._penalized.shape[0] - 1)
            yield token


def _require_within(values: Value, low: jit.Index, high: jit.Index) -> None:
    with jit.when(jit.bits_of((values < low) | (values > high)).differs(0)):
        jit.fail()


@check_rule.register
def _check_histories(rule: Histories, program: Program) -> Copies:
    token_ids, cu_seqlens, prompt_lens, vocabulary = rule
    edges = program.buffer(dtypes.int64, cu_seqlens.shape)
    prompts = prompt_lens and program.buffer(dtypes.int64, prompt_lens.shape)
    arguments = token_ids, cu_seqlens, prompt_lens, vocabulary, edges, prompts
    program.run(_histories_within, 1, *arguments, cost=cu_seqlens.size)
    return {id(cu_seqlens): edges} | ({id(prompt_lens): prompts} if prompts else {})


@jit.kernel
def _histories_within(
    task: Value,
    token_ids: Array,
    cu_seqlens: Array,
    prompt_lens: Array | None,
    vocabulary: Value,
    edges: Array,
    prompts: Array | None,
) -> None:
    end = jit.Variable(0)
    for place in jit.loop(edges.shape[0]):
        edges[place] = edge = jit.index(cu_seqlens.load_once(place))
        _require_within(edge, end.value, token_ids.shape[0])
        end.value = edge
    if prompt_lens is not None and prompts is not None:
        for row in jit.loop(prompts.shape[0]):
            prompts[row] = length = jit.index(prompt_lens.load_once(row))
            _require_within(length, 0, edges[row + 1] - edges[row])
    used = token_ids.shifted(edges[0])
    for span in jit.spans(end.value - edges[0], jit.lanes_of(dtypes.int64)):
        _require_within(used[span].to(dtypes.int64), 0, vocabulary - 1)

"""Choosing tokens from logits."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from infini.contracts import checks
from infini.core import dtypes
from infini.core.contract import Contents, Rule, contract
from infini.core.tensor import Number, Tensor

Filter = Tensor | Number | None
"""A `top_k` or a `top_p`."""

MAX_VOCABULARY = 2**24
"""The longest row of logits, chosen so that counts of tokens are exact in float32."""
SMALLEST_P = 1e-30
"""A smaller positive `top_p` is raised to this, since one flushed to 0 would filter nothing."""
TEMPERATURES = (1e-37, 1e37)
"""A temperature outside this range acts as the nearer end. The reciprocals of both ends are normal
float32 numbers."""

SETTING_RANGES: dict[str, tuple[float, float]] = {
    "temperature": (0, TEMPERATURES[1]),
    "top_k": (-1, 2**31 - 1),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (1e-6, 1e6),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "offset": (0, 2**48),
}
"""The range of each setting that `sample_tokens` accepts, with both ends included."""


class HasNoNan(NamedTuple):
    tensor: Tensor

    def verify(self, contents: Contents) -> None:
        for place in np.argwhere(np.isnan(contents.array(self.tensor)))[:1].tolist():
            checks.refuse(
                self.tensor.name, "to hold no NaN, as `check_nan` is set", f"one at {place}"
            )


class HasTokens(NamedTuple):
    """The rule that each row to draw from has a logit above `-inf`."""

    logits: Tensor
    indices: Tensor | None

    def verify(self, contents: Contents) -> None:
        empty = np.flatnonzero(~(contents.array(self.logits) > -np.inf).any(-1))
        if self.indices is not None:
            empty = empty[np.isin(empty, contents.array(self.indices))]
        if empty.size:
            rule = "a token to draw in each row, as `check_nan` is set"
            checks.refuse(self.logits.name, rule, f"only -inf in row {empty[0]}")


class SettingWithin(NamedTuple):
    tensor: Tensor
    low: float
    high: float

    @property
    def bounds(self) -> tuple[float, float]:
        """The range, widened to include each end as the tensor's dtype rounds it. For example,
        float32 cannot hold 1e-6 exactly."""
        ends = np.array([self.low, self.high], np.float64)
        if self.tensor.dtype.is_float:
            with np.errstate(all="ignore"):
                rounded = ends.astype(self.tensor.dtype.numpy).astype(np.float64)
            ends = np.append(ends, rounded[np.isfinite(rounded)])
        return float(ends.min()), float(ends.max())

    def verify(self, contents: Contents) -> None:
        given, (low, high) = contents.array(self.tensor), self.bounds
        values = given.astype(np.float64)
        for row in np.flatnonzero(~((values >= low) & (values <= high)))[:1]:
            rule = f"values from {self.low} to {self.high}"
            checks.refuse(self.tensor.name, rule, f"{given[row]} in row {row}")


class Histories(NamedTuple):
    """The rule that each row's tokens lie within `token_ids` and are ids of the vocabulary."""

    token_ids: Tensor
    cu_seqlens: Tensor
    prompt_lens: Tensor | None
    vocabulary: int

    def verify(self, contents: Contents) -> None:
        def bound(tensor: Tensor, low: ArrayLike, high: ArrayLike, used: slice) -> None:
            values = contents.array(tensor)[used].astype(np.int64)
            lows, highs = (np.broadcast_to(edge, values.shape) for edge in (low, high))
            for place in np.flatnonzero((values < lows) | (values > highs))[:1]:
                rule = f"a value from {lows[place]} to {highs[place]} at {used.start + place}"
                checks.refuse(tensor.name, rule, values[place], IndexError)

        edges = contents.array(self.cu_seqlens).astype(np.int64)
        bound(self.cu_seqlens, np.append(0, edges[:-1]), self.token_ids.size, slice(0, None))
        if self.prompt_lens is not None:
            bound(self.prompt_lens, 0, np.diff(edges), slice(0, None))
        bound(self.token_ids, 0, self.vocabulary - 1, slice(edges[0], edges[-1]))


def check_vocabulary(rows: Tensor) -> None:
    checks.floats(rows)
    rule = f"1 to {MAX_VOCABULARY} columns"
    checks.require(1 <= rows.shape[-1] <= MAX_VOCABULARY, rows.name, rule, f"shape {rows.shape}")


def filter_tensors(k: Filter, p: Filter) -> Iterator[Tensor]:
    """Yields those of the two filters that are tensors, with their dtypes checked."""
    for given, allowed in ((k, dtypes.INDICES), (p, dtypes.FLOATS)):
        if isinstance(given, Tensor):
            checks.dtype_in(given, allowed)
            yield given


_FILTERS = (
    "top_k, top_p",
    "top_k: ~int?, top_p: float?",
    "top_k, top_p: float?",
    "top_k: ~int?, top_p",
)


@contract(
    *(
        f"logits, {filters}, indices?, filter_apply_order: str = 'top_k_first', "
        "deterministic: bool = True, check_nan: bool = False, seed: ~int?, offset: ~int?, out"
        for filters in _FILTERS
    ),
    on_host=("top_k", "top_p"),
)
def top_k_top_p_sampling_from_logits(
    logits: Tensor,
    top_k: Filter,
    top_p: Filter,
    indices: Tensor | None,
    filter_apply_order: str,
    check_nan: bool,
    offset: Number | None,
    out: Tensor,
) -> Iterator[Rule]:
    """Draws a token id for each row of `logits`, `[B, V]`, or for the rows that `indices` names.

    `top_k` and `top_p` are each a number for all outputs, a tensor with an entry for each, which
    may be on the CPU, or `None` for no filter. First the `k` largest logits are kept, all if
    `k <= 0`. Then, if `0 < p < 1`, the fewest of the largest whose probability reaches `p`: among
    those kept for `"top_k_first"`, and in the whole row for `"joint"`. Among equal logits the lower
    ids are kept. The draw follows the softmax of what remains; scale the logits first for a
    temperature.

    A logit of `-inf` or NaN is never drawn while its row has another, and the first `inf` always
    is. A row with nothing else has no token to draw. With `check_nan`, such a row among those drawn
    from, or a NaN anywhere, raises `ValueError` with its place before anything is written. Without
    `check_nan`, or on an accelerator, where checking would wait for the device, the row gives id 0.

    Equal `seed` and `offset` give equal results, with output `r` using random number `offset + r`;
    no seed means a fresh one. `out` is int32, or has the dtype of `indices`.
    """
    checks.rank(logits, 2)
    check_vocabulary(logits)
    if indices is not None:
        checks.rank(indices, 1)
        yield checks.indices(indices, logits.shape[0])
    rows = indices or logits
    for tensor in filter_tensors(top_k, top_p):
        checks.shape(tensor, rows.shape[:1], like=rows)
    checks.one_of("filter_apply_order", filter_apply_order, ("top_k_first", "joint"))
    if offset is not None:
        checks.within(offset, 0)
    checks.output(out, rows.shape[:1], indices.dtype if indices else dtypes.int32, dtypes.INDICES)
    if check_nan:
        yield HasNoNan(logits)
        yield HasTokens(logits, indices)


_NEED_HISTORIES = (
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("token_ids", "cu_seqlens", "prompt_lens"),
)


@contract(
    "logits, temperature?, top_k?, top_p?, min_p?, repetition_penalty?, presence_penalty?, "
    "frequency_penalty?, seed?, offset?, token_ids?, cu_seqlens?, prompt_lens?, "
    "check_nan: bool = False, out"
)
def sample_tokens(**given: Any) -> Iterator[Rule]:
    """Draws a token id for each row of `logits`, `[B, V]`, with that row's own settings.

    Each setting is a tensor `[B]`, or `None` to leave its step out. `top_k`, `seed` and `offset`
    hold integers. The steps have vLLM's names and order, and `logits` stays as it is:

    1. `repetition_penalty`, from 1e-6 to 1e6, divides the positive logits, and multiplies the
       others, of the tokens in the row's prompt or output.
    2. A token that is `n > 0` times in the output loses `n * frequency_penalty +
       presence_penalty`. Both are from -2 to 2.
    3. `temperature`, from 0 to 1e37, divides the logits. At 0, or below 1e-37, the largest wins.
    4. `min_p`, from 0 to 1, keeps the tokens with at least that share of the greatest probability.
    5. `top_k` keeps the `k` largest, or all if it is 0 or -1.
    6. `top_p`, from 0 to 1, keeps the fewest of the largest, and at least one, that have this share
       of the probability that is left.

    Among equal logits the lower ids win. The draw follows the softmax of what remains, with random
    number `offset[r]` of the stream `seed[r]`. So it depends on neither `r` nor the other rows:
    pass the token's position as its offset. Without `seed`, each row gets a fresh one.

    The penalties need the histories, which lie end to end in `token_ids`, `[N]`. Row `r` has those
    from `cu_seqlens[r]` up to `cu_seqlens[r + 1]`, of which the first `prompt_lens[r]`, or else
    none, are its prompt. The rest of `token_ids` is never read, so histories can grow in a buffer
    of a fixed size.

    A setting out of range raises `ValueError`, and a history that leaves `token_ids` or the
    vocabulary `IndexError`, before anything is written. Neither is checked on an accelerator, where
    such a row gets some id of the vocabulary. NaN, infinities and `check_nan` are as in
    `top_k_top_p_sampling_from_logits`. `out` is int32, unless another integer tensor is given.
    """
    logits, token_ids, cu_seqlens = given["logits"], given["token_ids"], given["cu_seqlens"]
    checks.rank(logits, 2)
    check_vocabulary(logits)
    rows, vocabulary = logits.shape
    for name in (*SETTING_RANGES, "seed", "prompt_lens"):
        if (tensor := given[name]) is not None:
            is_integer = name in ("top_k", "offset", "seed", "prompt_lens")
            checks.dtype_in(tensor, dtypes.INDICES if is_integer else dtypes.FLOATS)
            checks.shape(tensor, (rows,), like=logits)
            if name in SETTING_RANGES:
                yield SettingWithin(tensor, *SETTING_RANGES[name])

    users = [name for name in _NEED_HISTORIES if given[name] is not None]
    if users:
        for name in ("token_ids", "cu_seqlens"):
            checks.require(given[name], name, f"a tensor, as `{users[0]}` is given", None)
            checks.dtype_in(given[name], dtypes.INDICES)
        checks.rank(token_ids, 1)
        checks.shape(cu_seqlens, (rows + 1,), like=logits)
        yield Histories(token_ids, cu_seqlens, given["prompt_lens"], vocabulary)

    checks.output(given["out"], (rows,), dtypes.int32, dtypes.INDICES)
    if given["check_nan"]:
        yield HasNoNan(logits)
        yield HasTokens(logits, None)

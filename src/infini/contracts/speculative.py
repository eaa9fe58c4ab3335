"""Speculative sampling: filters draft and target probabilities, and accepts or rejects drafts."""

from collections.abc import Iterator

from infini.contracts import checks
from infini.contracts.sampling import Filter, check_vocabulary, filter_tensors
from infini.core import dtypes
from infini.core.contract import Rule, Tolerance, contract
from infini.core.tensor import Number, Tensor

WEIGHTS = (2.0**-120, 2.0**100)
"""A probability below this range counts as 0, and one above it as the upper end. The sum of a row
and its reciprocal are then normal float32 numbers."""
ACCEPTING, DRAWING = 2**61, 2**62
"""The offsets in a random stream of the numbers that accept drafts and those that draw tokens. If a
chain shared a number with the sampler that drew the draft, its tokens would not follow the target
distribution."""

_RENORM = Tolerance(2e-6, 1e-3, 8e-3)


def _check_renorm(probs: Tensor, top_k: Filter, top_p: Filter, out: Tensor) -> None:
    checks.rank(probs, 2)
    check_vocabulary(probs)
    for tensor in filter_tensors(top_k, top_p):
        checks.shape(tensor, probs.shape[:1], like=probs)
    checks.float_like(probs, out)


@contract(
    *(f"probs, {k}, is_deterministic: bool = False, out" for k in ("top_k", "top_k: ~int")),
    tolerance=_RENORM,
    on_host=("top_k",),
)
def top_k_renorm_probs(probs: Tensor, top_k: Filter, out: Tensor) -> None:
    """Keeps the `k` largest of each row of `probs`, `[B, V]`, or all if `k <= 0`, and divides them
    by their sum. The others become 0.

    `top_k` is a number for all rows, or a tensor with an entry for each, which may be on the CPU.
    Among equal probabilities the lower ids are kept, as in the samplers, where FlashInfer keeps
    them all.

    A row need not sum to 1. NaN and anything below 2^-120 count as 0, and anything above 2^100 as
    that. A row of zeros stays one. Results repeat whatever `is_deterministic` is.
    """
    _check_renorm(probs, top_k, None, out)


@contract(
    *(f"probs, {p}, is_deterministic: bool = False, out" for p in ("top_p", "top_p: float")),
    tolerance=_RENORM,
    on_host=("top_p",),
)
def top_p_renorm_probs(probs: Tensor, top_p: Filter, out: Tensor) -> None:
    """Keeps the fewest of the largest of each row of `probs`, `[B, V]`, that have the share `p` of
    its sum, and divides them by their own sum. The others become 0.

    At least one is kept, and all unless `p < 1`. The rest is as in `top_k_renorm_probs`.
    """
    _check_renorm(probs, None, top_p, out)


@contract(
    *(
        "draft_probs, draft_token_ids, target_probs, maybe_output_accepted_token_num: inout?, "
        f"maybe_output_emitted_draft_token_num: inout?, deterministic: bool = True, {stream}, "
        "out, accepted_token_num: out?, emitted_draft_token_num: out?"
        for stream in ("seed: ~int?, offset: ~int?", "seed, offset?")
    )
)
def chain_speculative_sampling(
    draft_probs: Tensor,
    draft_token_ids: Tensor,
    target_probs: Tensor,
    maybe_output_accepted_token_num: Tensor | None,
    maybe_output_emitted_draft_token_num: Tensor | None,
    seed: Tensor | Number | None,
    offset: Tensor | Number | None,
    out: Tensor,
    accepted_token_num: Tensor | None,
    emitted_draft_token_num: Tensor | None,
) -> Iterator[Rule]:
    """Keeps each row's drafts up to the first that it rejects, and draws one more token, so that
    the tokens follow `target_probs`, `[B, N + 1, V]`.

    The ids `draft_token_ids`, `[B, N]`, were drawn from `draft_probs`, `[B, N, V]`. Each is
    accepted with the probability `min(target / draft, 1)`, and never if `target` is 0. In place of
    the first that is not, a token is drawn in proportion to `max(target - draft, 0)`. It is drawn
    from `target` if that leaves nothing, or if the drafts are at their end. An id of -1 ends them
    early, and on an accelerator so does any other outside the vocabulary. Probabilities count as
    in `top_k_renorm_probs`, but each distribution has to sum to 1. One of zeros gives id 0.

    `out`, `[B, N + 1]`, gets the tokens and then -1, in the dtype of the ids.
    `emitted_draft_token_num`, `[B]`, counts the drafts among them, and `accepted_token_num` those
    that pass their own test, even after a rejection. Each `maybe_output_` tensor is a running
    total: the count is added to it, and the output then holds that sum too.

    `seed` and `offset` are numbers, and place `i` of row `r` uses the random numbers for
    `offset + r * (N + 1) + i`. Or they are tensors `[B]`, and it uses those for `offset[r] + i` of
    the stream `seed[r]`, whatever the batch: pass the position of the first draft. These are not
    the samplers' numbers, so the drafts may be drawn with the same seed and offsets. No seed means
    a fresh one.
    """
    checks.rank(draft_token_ids, 2)
    checks.rank(target_probs, 3)
    check_vocabulary(target_probs)
    checks.floats(draft_probs)
    (rows, drafts), vocabulary = draft_token_ids.shape, target_probs.shape[2]
    checks.shape(target_probs, (rows, drafts + 1, vocabulary), like=draft_token_ids)
    checks.shape(draft_probs, (rows, drafts, vocabulary), like=target_probs)
    yield checks.indices(draft_token_ids, vocabulary, low=-1)
    totals = maybe_output_accepted_token_num, maybe_output_emitted_draft_token_num
    for given in (*totals, seed, offset):
        if isinstance(given, Tensor):
            checks.dtype_in(given, dtypes.INDICES)
            checks.shape(given, (rows,), like=draft_token_ids)
    if isinstance(offset, Number):
        checks.within(offset, 0)
    checks.output(out, (rows, drafts + 1), draft_token_ids.dtype, dtypes.INDICES)
    for count, total in zip((accepted_token_num, emitted_draft_token_num), totals, strict=True):
        if count is not None:
            checks.output(count, (rows,), total.dtype if total else dtypes.int32, dtypes.INDICES)

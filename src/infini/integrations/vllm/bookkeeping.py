"""The updates of a batch's integers that vLLM's CPU build has in C++.

Each takes NumPy's views of the runner's tensors. `requests[i]` is the row that sequence `i` of the
batch has in the tables of all requests, and its new tokens lie from `starts[i]` to `starts[i + 1]`.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def _sequences(requests: Array, starts: Array) -> Iterator[tuple[int, int, int]]:
    edges = starts.tolist()
    return zip(requests.tolist(), edges, edges[1:], strict=False)


def _owners(requests: Array, starts: Array) -> Array:
    """Returns the request of each new token."""
    count = len(requests)
    return requests.repeat(starts[1 : count + 1] - starts[:count])


def gather_block_table(table: Array, out: Array, requests: Array, counts: Array, rows: int) -> None:
    """Copies each request's block table to `out`, whose first `rows` vLLM has already cleared."""
    for row, request in enumerate(requests.tolist()):
        count = counts[request]
        out[row, :count] = table[request, :count]


def compute_slot_mapping(
    table: Array,
    slots: Array,
    requests: Array,
    starts: Array,
    positions: Array,
    page: int,
    is_enabled: bool,
    padding: int,
) -> None:
    slots.fill(padding)
    if is_enabled:
        owners = _owners(requests, starts)
        pages, places = np.divmod(positions[: len(owners)], page)
        slots[: len(owners)] = table[owners, pages].astype(np.int64) * page + places


def prepare_prefill_inputs(
    input_ids: Array,
    next_tokens: Array,
    requests: Array,
    starts: Array,
    tokens: Array,
    prefill_lengths: Array,
    computed: Array,
) -> None:
    for request, start, stop in _sequences(requests, starts):
        first, length = computed[request], prefill_lengths[request]
        if first < length:
            end = first + stop - start
            input_ids[start:stop] = tokens[request, first:end]
            next_tokens[0, request] = tokens[request, end] if end < length else 0


def get_prompt_logprobs_token_ids(
    count: int, starts: Array, requests: Array, computed: Array, tokens: Array
) -> Array:
    """Returns the token that follows each new one."""
    following = np.zeros(count, np.int64)
    for request, start, stop in _sequences(requests, starts):
        known = tokens[request, computed[request] + 1 :][: stop - start]
        following[start : start + len(known)] = known
    return following


def prepare_pos_seq_lens(
    requests: Array, starts: Array, computed: Array, positions: Array, lengths: Array
) -> None:
    ends: list[int] = []
    places: list[int] = []
    edges = starts.tolist()
    for first, start, stop in zip(computed[requests].tolist(), edges, edges[1:], strict=False):
        ends.append(first + stop - start)
        places += range(first, ends[-1])
    positions[: len(places)] = places
    lengths[: len(ends)] = ends
    lengths[len(ends) :] = 0


def prepare_mrope_positions(
    positions: Array,
    prefill_positions: Array,
    deltas: Array,
    requests: Array,
    starts: Array,
    prefill_lengths: Array,
    computed: Array,
) -> None:
    """A prompt has positions along several axes. Later tokens go on from the largest of them."""
    axes = len(positions)
    for request, start, stop in _sequences(requests, starts):
        places = np.arange(stop - start) + computed[request]
        if computed[request] < prefill_lengths[request]:
            positions[:, start:stop] = prefill_positions[request * axes :][:axes, places]
        else:
            positions[:, start:stop] = places + deltas[request]


def combine_sampled_and_draft_tokens(
    input_ids: Array,
    requests: Array,
    last_sampled: Array,
    starts: Array,
    lengths: Array,
    prefill_lengths: Array,
    *no_drafts: object,
) -> Array:
    """Feeds each decoding sequence its last token, and returns the places of the logits. vLLM's
    CPU runner refuses speculative decoding, so each sequence has one."""
    places = starts[1 : len(requests) + 1].astype(np.int64) - 1
    is_decoding = lengths > prefill_lengths[requests]
    input_ids[places[is_decoding]] = last_sampled[requests[is_decoding], 0]
    return places


def post_update(
    requests: Array,
    computed: Array,
    last_sampled: Array,
    token_counts: Array | None,
    sampled: Array,
    sampled_counts: Array,
    rejected_counts: Array,
    starts: Array | None,
    tokens: Array,
    totals: Array,
) -> None:
    """Appends the sampled tokens to their requests. A negative request is one that has ended."""
    edges = [0] * (len(requests) + 1) if starts is None else starts.tolist()
    columns = requests.tolist(), sampled.tolist(), sampled_counts.tolist(), rejected_counts.tolist()
    for request, new, count, rejected, start, stop in zip(*columns, edges, edges[1:], strict=False):
        if request < 0:
            continue
        computed[request] += stop - start - rejected
        for token in new[:count]:
            tokens[request, totals[request]] = last_sampled[request, 0] = token
            totals[request] += 1
            if token_counts is not None:
                token_counts[request, token] += 1


def apply_logit_bias(
    logits: Array,
    requests: Array,
    positions: Array,
    allowed_counts: Array,
    allowed_ids: Array,
    bias_counts: Array,
    bias_ids: Array,
    biases: Array,
    min_lengths: Array,
    stop_counts: Array,
    may_stop_early: Array,
    stop_ids: Array,
    any_may_stop_early: bool,
) -> None:
    """Applies `allowed_token_ids`, `logit_bias` and `min_tokens` to float32 logits."""
    for row, request, position in zip(logits, requests.tolist(), positions.tolist(), strict=True):
        if count := allowed_counts[request]:
            allowed = allowed_ids[request, :count]
            kept = row[allowed]
            row.fill(-np.inf)
            row[allowed] = kept
        count = bias_counts[request]
        row[bias_ids[request, :count]] += biases[request, :count]
        if position + 1 < min_lengths[request]:
            stops = stop_ids[request, : stop_counts[request]]
            kept = row[stops]
            row[stops] = -np.inf
            # A grammar that is complete allows nothing but a stop.
            if any_may_stop_early and may_stop_early[request] and row.max() == -np.inf:
                row[stops] = np.where(np.isfinite(kept), kept, -np.inf)

"""The operators that vLLM's CPU runner calls, through `torch.ops._C` as it calls them."""

import math

import pytest
import torch

from infini.integrations.vllm import kernels  # noqa: F401

C = torch.ops._C
NO = -math.inf


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def zeros(*shape, dtype=torch.int32):
    return torch.zeros(shape, dtype=dtype)


class TestBatch:
    """Request 2 decodes its sixth token, and request 0 has the second three of a prompt of 7."""

    @pytest.fixture(autouse=True)
    def _state(self):
        self.requests, self.starts = torch.tensor([2, 0]), ints(0, 1, 4)
        self.computed, self.prefill_lengths = ints(3, 0, 5), ints(7, 0, 4)
        self.tokens = torch.arange(3 * 8, dtype=torch.int32).view(3, 8) + 100
        self.table = ints([7, 5], [9, 9], [1, 3])

    def test_inputs(self):
        ids, following, lengths = zeros(5), zeros(1, 3), ints(9, 9, 9)
        positions, last = zeros(5, dtype=torch.int64), torch.tensor([[50], [51], [52]])
        batch = self.requests, self.starts
        C.prepare_prefill_inputs_cpu(
            ids, following, *batch, self.tokens, self.prefill_lengths, self.computed
        )
        C.prepare_pos_seq_lens_cpu(*batch, self.computed, positions, lengths)
        state = last, self.starts, lengths[:2], self.prefill_lengths, last[:, :0], ints(0, 1, 2)
        places = C.combine_sampled_and_draft_tokens_cpu(ids, self.requests, *state, 2, 1)
        assert ids.tolist() == [52, 103, 104, 105, 0]
        assert positions.tolist() == [5, 3, 4, 5, 0]
        assert lengths.tolist() == [6, 6, 0]
        assert (places.tolist(), following.tolist()) == ([0, 3], [[106, 0, 0]])

    @pytest.mark.parametrize(("is_on", "slots"), [(True, [13, 31, 20, 21, -1]), (False, [-1] * 5)])
    def test_pages(self, is_on, slots):
        found, table = zeros(5, dtype=torch.int64), zeros(3, 2)
        batch = self.requests, self.starts, torch.tensor([5, 3, 4, 5, 0])
        C.compute_slot_mapping_cpu(self.table, found, *batch, 4, is_on, -1)
        C.gather_block_table_cpu(self.table, table, self.requests, ints(1, 2, 2), 2)
        assert (found.tolist(), table.tolist()) == (slots, [[1, 3], [7, 0], [0, 0]])

    def test_the_tokens_that_prompt_logprobs_score(self):
        self.computed[2] = 7  # Nothing follows the last place of the context.
        batch = self.starts, self.requests, self.computed, self.tokens
        assert C.get_prompt_logprobs_token_ids_cpu(4, *batch).tolist() == [0, 104, 105, 106]

    def test_positions_along_several_axes(self):
        found, prompts = zeros(2, 5, dtype=torch.int64), torch.arange(6 * 8).view(6, 8)
        batch = self.requests, self.starts, self.prefill_lengths, self.computed
        C.prepare_mrope_positions_cpu(found, prompts, ints(0, 0, -2), *batch)
        assert found.tolist() == [[3, 3, 4, 5, 0], [3, 11, 12, 13, 0]]

    @pytest.mark.parametrize("has_starts", [True, False])
    def test_sampled_tokens_join_their_requests(self, has_starts):
        last, counts, totals = zeros(3, 1, dtype=torch.int64), zeros(3, 9), ints(7, 0, 6)
        requests, sampled = torch.tensor([2, 0, -1]), torch.tensor([[8], [4], [1]])
        starts, expected = ints(0, 1, 4, 5) if has_starts else None, self.tokens.clone()
        drawn = sampled, ints(1, 0, 1), ints(0, 0, 0), starts
        C.post_update_cpu(requests, self.computed, last, counts, *drawn, self.tokens, totals)
        expected[2, 6] = 8
        assert torch.equal(self.tokens, expected)
        assert self.computed.tolist() == ([6, 0, 6] if has_starts else [3, 0, 5])
        assert (last.flatten().tolist(), totals.tolist()) == ([0, 0, 8], [7, 0, 7])
        assert counts.nonzero().tolist() == [[2, 8]]


@pytest.mark.parametrize(
    ("allowed", "position", "may_stop", "expected"),
    [
        ([], 9, 0, [1, 2.5, 3, 4]),
        ([], 8, 0, [1, 2.5, 3, NO]),
        ([1, 3], 9, 0, [NO, 2.5, NO, 4]),
        ([3], 8, 0, [NO, NO, NO, NO]),
        ([3], 8, 1, [NO, NO, NO, 4]),
        ([0, 3], 8, 1, [1, NO, NO, NO]),
    ],
)
def test_allowed_tokens_biases_and_a_least_length(allowed, position, may_stop, expected):
    logits = torch.tensor([[1.0, 2, 3, 4]] * 2)
    allowing = ints(0, len(allowed)), ints([0, 0], [*allowed, 2, 2][:2])
    biasing = ints(0, 1), ints([2, 2], [1, 2]), torch.tensor([[9, 9], [0.5, 9]])
    stopping = ints(0, 10), ints(0, 1), ints(0, may_stop), ints([0, 0], [3, 0]), bool(may_stop)
    C.apply_logit_bias_cpu(logits, ints(1, 0), ints(position, 0), *allowing, *biasing, *stopping)
    assert logits.tolist() == [expected, [1, 2, 3, 4]]


@pytest.mark.parametrize(
    ("k", "p", "kept"),
    [(2, None, [1, 3]), (None, 0.75, [0, 1, 3]), (3, 0.75, [1, 3]), (None, 1.0, [0, 1, 2, 3])],
)
def test_filters_keep_the_fewest_tokens_that_reach_their_limits(k, p, kept):
    logits = torch.tensor([[0.2, 0.4, 0.1, 0.3]]).log()
    C.cpu_topk_topp_exact(logits, *(x and torch.tensor([x]) for x in (k, p)))
    assert logits[0].isfinite().nonzero().flatten().tolist() == kept


@pytest.mark.parametrize(("applies_temperature", "share"), [(True, 0.9), (False, 0.75)])
def test_draws_follow_the_softmax_and_the_requests_seed(applies_temperature, share):
    count = 4000
    logits, requests = torch.tensor([[1.0, 3.0]]).log().expand(3 * count, 2), torch.arange(3)
    settings = torch.tensor([0.5, 0.5, 0]), torch.tensor([-7, -7, 1])
    positions, options = (
        torch.arange(count).repeat_interleave(3),
        (applies_temperature, False, True),
    )
    drawn = C.gumbel_sample_cpu(logits, requests.repeat(count), *settings, positions, *options)
    first, same_seed, greedy = drawn.view(count, 3).t()
    assert torch.equal(first, same_seed)
    assert greedy.all()
    assert first.double().mean() == pytest.approx(share, abs=0.025)

"""Sorting routes and summing terms, against their definitions written as loops."""

import numpy as np
import pytest

from infini import ops
from tests.support.calls import on_threads
from tests.support.layouts import Guarded
from tests.support.operators import each_cpu_slot


def ints(low, limit, *shape):
    return np.random.default_rng(shape).integers(low, limit, shape, np.int32)


def blank(*shape):
    return np.full(shape, 91, np.int32)


def routes_by_expert(ids, experts, expert_map=None):
    lists = [[] for _ in range(experts)]
    for route, expert in enumerate(ids.ravel().tolist()):
        if expert_map is not None and 0 <= expert < experts:
            expert = expert_map[expert]
        if 0 <= expert < experts:
            lists[expert].append(route)
    return lists


def check_align(ids, expert_map, experts, block_size, slot, spare=0):
    length = ids.size + experts * (block_size - 1)
    length = (min(length, ids.size * block_size) if ids.size < experts else length) + spare
    guarded = Guarded()
    outputs = [guarded(blank(size)) for size in (length, -(-length // block_size), 1)]
    ops.moe_align_block_size(
        ids, expert_map, experts, block_size, *outputs, implementation_index=slot
    )
    guarded.check()

    listed, owners = [], []
    for expert, routes in enumerate(routes_by_expert(ids, experts, expert_map)):
        listed += routes + [ids.size] * (-len(routes) % block_size)
        owners += [expert] * (len(listed) // block_size - len(owners))
    assert outputs[0].tolist() == listed + [ids.size] * (length - len(listed))
    assert outputs[1].tolist() == owners + [-1] * (len(outputs[1]) - len(owners))
    assert outputs[2].tolist() == [len(listed)]


@each_cpu_slot
@pytest.mark.parametrize(
    ("ids", "experts", "block_size"),
    [
        pytest.param(ints(0, 256, 1, 8), 256, 16, id="one token"),
        pytest.param(ints(0, 1500, 77, 6), 1500, 3, id="many experts"),
        pytest.param(ints(-3, 11, 50, 3), 8, 1, id="dropped routes"),
        pytest.param(np.arange(6, dtype=np.int32).reshape(3, 2), 6, 5, id="the most padding"),
        pytest.param(np.full((16, 2), 3, np.int32), 4, 8, id="no padding"),
        pytest.param(np.array([[2**32, -(2**63), 2**63 - 1]]), 4, 8, id="all dropped"),
        pytest.param(blank(0, 2), 4, 8, id="no tokens"),
        pytest.param(blank(2, 0), 4, 8, id="no choices"),
    ],
)
def test_align(ids, experts, block_size, slot):
    check_align(ids, None, experts, block_size, slot)
    check_align(ids, ints(-2, experts + 2, experts), experts, block_size, slot, spare=37)


def check_grouped_products(ids, experts, slot, is_gated=None, has_scales=False):
    guarded = Guarded()
    shapes = [(experts + 1,), (experts, 3), (experts, 3), (ids.size,), (ids.size,), (experts + 1,)]
    outputs = [guarded(blank(*shape)) for shape in shapes[: 5 + has_scales]]
    attributes = (experts, 96, 40) if is_gated is None else (experts, 96, 40, is_gated)
    ops.get_cutlass_moe_mm_data(ids, *attributes, *outputs, implementation_index=slot)
    guarded.check()
    offsets, first, second, tokens, places, *scales = (output.tolist() for output in outputs)

    lists = routes_by_expert(ids, experts)
    counts, order = [len(routes) for routes in lists], [r for routes in lists for r in routes]
    assert offsets == [0, *np.cumsum(counts)]
    for sizes, width, depth in ((first, 96 if is_gated is False else 192, 40), (second, 40, 96)):
        is_swapped = ids.size <= 64 and not has_scales
        assert sizes == [[width, c, depth] if is_swapped else [c, width, depth] for c in counts]
    assert tokens == [route // ids.shape[1] for route in order] + [0] * (ids.size - len(order))
    place_of = {route: place for place, route in enumerate(order)}
    assert places == [place_of.get(route, len(order)) for route in range(ids.size)]
    assert scales == [[0, *np.cumsum([-(-c // 128) * 128 for c in counts])]] * has_scales


@each_cpu_slot
@pytest.mark.parametrize("has_scales", [False, True])
@pytest.mark.parametrize("is_gated", [None, True, False])
def test_grouped_products(is_gated, has_scales, slot):
    for tokens, k in ((32, 2), (13, 5), (300, 3), (0, 2), (2, 0)):
        check_grouped_products(ints(-1, 5, tokens, k), 6, slot, is_gated, has_scales)
    check_grouped_products(np.zeros((64, 2), np.int32), 2, slot, is_gated, has_scales)


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_sorting_does_not_depend_on_the_thread_count(threads):
    with on_threads(threads):
        for ids in (ints(-1, 37, 4001, 8), ints(-1, 37, 3, 10000)):
            check_align(ids, None, 37, 16, 0)
            check_grouped_products(ids, 37, 0)


@each_cpu_slot
@pytest.mark.parametrize("bad", [-2, 4])
def test_an_id_outside_the_experts_is_refused_before_any_write(bad, slot):
    outputs = [blank(5), blank(4, 3), blank(4, 3), blank(2), blank(2)]
    with pytest.raises(IndexError, match=f"`topk_ids` needs values at least -1 .* got {bad}"):
        ops.get_cutlass_moe_mm_data(
            np.array([[1, bad]], np.int32), 4, 8, 8, *outputs, implementation_index=slot
        )
    assert all((output == 91).all() for output in outputs)


@each_cpu_slot
@pytest.mark.parametrize(
    ("expert_map", "kept"),
    [(None, (0, 1, 2, 3, 4, 5)), ([3, -1, 0, 7], (0, 2, 3)), ([], ())],
    ids=["no map", "a map", "an empty map"],
)
def test_skipped_terms_are_not_read(expert_map, kept, slot):
    ids, terms = ints(-2, 6, 9, 4), ints(-9, 9, 9, 4, 2093).astype(np.float32)
    expected = np.zeros((9, 2093))
    for (token, choice), expert in np.ndenumerate(ids):
        if expert in kept:
            expected[token] += terms[token, choice]
        else:
            terms[token, choice] = np.nan
    expert_map = None if expert_map is None else np.array(expert_map, np.int32)
    actual = ops.moe_sum(terms, ids, expert_map, implementation_index=slot)
    np.testing.assert_array_equal(actual, expected)


@each_cpu_slot
def test_the_sum_is_rounded_once(slot):
    terms = np.ones((2, 9, 37), np.float16)
    terms[:, 0] = 2048
    assert (ops.moe_sum(terms, implementation_index=slot) == 2056).all()


@each_cpu_slot
def test_the_sum_may_replace_a_term(slot):
    terms = ints(-9, 9, 5, 3, 70).astype(np.float32)
    expected = terms.sum(1)[::-1]
    ops.moe_sum(terms, terms[::-1, 1], implementation_index=slot)
    np.testing.assert_array_equal(terms[:, 1], expected)


ALIGN, PRODUCTS = "moe_align_block_size", "get_cutlass_moe_mm_data"
VALID = {
    ALIGN: {"topk_ids": ints(0, 4, 3, 2), "num_experts": 4, "block_size": 4},
    PRODUCTS: {"topk_ids": ints(0, 4, 3, 2), "num_experts": 4, "n": 8, "k": 8},
    "moe_sum": {"input": np.ones((3, 2, 5)), "topk_ids": blank(3, 2), "expert_map": blank(4)},
}


@pytest.mark.parametrize(
    ("name", "changes", "error", "message"),
    [
        (ALIGN, {"topk_ids": np.ones((3, 2))}, TypeError, "the dtype int32 or int64"),
        (ALIGN, {"topk_ids": blank(6)}, ValueError, "rank 2"),
        (ALIGN, {"topk_ids": blank(3, 2), "block_size": 2**30}, ValueError, "at most 2147483647"),
        (ALIGN, {"num_experts": 0}, ValueError, "to be from 1"),
        (ALIGN, {"block_size": 0}, ValueError, "to be from 1"),
        (ALIGN, {"expert_map": blank(3)}, ValueError, r"shape \(4,\)"),
        (ALIGN, {"sorted_token_ids": blank(17)}, ValueError, "at least 18 elements, got 17"),
        (ALIGN, {"sorted_token_ids": np.ones(18, np.int64)}, TypeError, "the dtype int32"),
        (ALIGN, {"experts_ids": blank(4)}, ValueError, "at least 5 elements, got 4"),
        (ALIGN, {"num_tokens_post_pad": blank(0)}, ValueError, r"shape \(1,\)"),
        (PRODUCTS, {"n": 2**30}, ValueError, "to be from 0 to 1073741823"),
        (PRODUCTS, {"k": -1}, ValueError, "to be from 0"),
        (PRODUCTS, {"expert_offsets": blank(4)}, ValueError, r"shape \(5,\)"),
        (PRODUCTS, {"problem_sizes2": blank(3, 4)}, ValueError, r"shape \(4, 3\)"),
        (PRODUCTS, {"input_permutation": blank(5)}, ValueError, r"shape \(6,\)"),
        (PRODUCTS, {"blockscale_offsets": blank(4)}, ValueError, r"shape \(5,\)"),
        ("moe_sum", {"input": np.ones((3, 2))}, ValueError, "rank 3"),
        ("moe_sum", {"topk_ids": None}, ValueError, "to be passed with `expert_map`"),
        ("moe_sum", {"topk_ids": blank(2, 2)}, ValueError, r"shape \(3, 2\)"),
        ("moe_sum", {"expert_map": blank(2, 2)}, ValueError, "rank 1"),
        ("moe_sum", {"output": np.ones((3, 5), np.float32)}, TypeError, "the dtype float64"),
    ],
)
def test_bad_input(name, changes, error, message):
    with pytest.raises(error, match=f"{name}: `{next(iter(changes))}` needs {message}"):
        getattr(ops, name)(**{**VALID[name], **changes})

"""The Triton kernels for routing, sorting routes, quantised products and repacking."""

import numpy as np
import pytest

from infini import ops
from infini.core.dtypes import bfloat16, float32
from infini.samples.generators import InputGenerator
from tests.backends import test_marlin as marlin
from tests.backends import test_moe_layout as layout
from tests.backends import test_quantized as quantized
from tests.backends import test_routing as routing
from tests.support.triton_checks import as_on_a_device, borrowing, run_borrowed
from tests.support.triton_targets import compile_call
from tests.support.triton_workers import SLOT, compiling, interpreted


@borrowing(
    routing.test_the_bias_chooses_but_does_not_weigh,
    routing.test_padding_is_all_ones_in_uint32,
    routing.test_softmax_that_is_not_finite_counts_as_zero,
    routing.test_sigmoid_of_nan_counts_as_zero,
    routing.test_a_bias_that_is_not_finite_gives_distinct_experts,
    routing.test_weights_may_replace_the_logits,
    routing.test_grouped_topk_special_rows,
    routing.test_sigmoid_routers_keep_very_negative_logits,
    routing.test_grouped_topk_adds_nothing_to_a_small_sum,
    routing.test_a_bias_may_choose_tiny_softmax_scores,
    routing.test_subnormal_softmax_scores_keep_their_order,
    layout.test_skipped_terms_are_not_read,
    layout.test_the_sum_is_rounded_once,
    layout.test_the_sum_may_replace_a_term,
    quantized.test_scaled_mm_with_one_scale_on_either_side,
    quantized.test_skipped_routes_give_zeros_and_may_hold_anything,
    quantized.test_the_last_block_may_be_cut_short,
    marlin.test_gptq_with_reordered_rows,
)
@interpreted
def test_edges(test):
    run_borrowed(test)


@pytest.mark.parametrize(
    ("ids", "experts", "block_size"),
    [
        pytest.param(layout.ints(-3, 70, 9, 3), 67, 3, id="several experts in a program"),
        pytest.param(layout.ints(-3, 5, 1500, 3), 3, 1, id="several steps"),
        pytest.param(layout.ints(0, 2, 3, 2), 2, 5000, id="long padding"),
        pytest.param(np.array([[2**32, -(2**63), 2**63 - 1]]), 4, 8, id="all dropped"),
        pytest.param(layout.blank(2, 0), 4, 8, id="no choices"),
    ],
)
@interpreted
def test_sorting_drops_ids_outside_the_experts(ids, experts, block_size):
    expert_map = layout.ints(-2, experts + 2, experts)
    with as_on_a_device():
        layout.check_align(ids, expert_map, experts, block_size, SLOT, spare=37)
        layout.check_grouped_products(ids, experts, SLOT, has_scales=experts > 3)


@pytest.mark.parametrize("sizes", [(2, 23, 0), (70, 65, 130), (1153, 130, 16)], ids=str)
@interpreted
def test_scaled_mm_with_each_tile(sizes):
    with as_on_a_device():
        quantized.check_scaled(
            quantized.scaled_arguments(InputGenerator(float32, "tiles"), *sizes), SLOT
        )


@pytest.mark.parametrize(
    ("bit", "group", "size"), [(4, 32, 7), (4, 24, 100), (8, 4, 16), (8, 256, 64)], ids=str
)
@interpreted
def test_experts_with_any_group_and_block_size(bit, group, size):
    draw = InputGenerator(bfloat16, "groups")
    arguments = quantized.expert_arguments(draw, [1, 0, 68], 67, 3 * group, group, bit, 3, size)
    with as_on_a_device():
        quantized.check_experts(arguments, SLOT)


@interpreted
def test_experts_skip_routes_and_experts_that_do_not_exist():
    arguments = quantized.expert_arguments(InputGenerator(bfloat16, "broken"), [2, 2])
    broken = quantized.routed([(0, [-7, 1]), (2, [0]), (-(2**31), [2]), (1, [3])], 4, 4)
    broken["num_tokens_post_pad"][0] = 2**31 - 1
    with as_on_a_device():
        actual = ops.moe_wna16_gemm(**{**arguments, **broken}, implementation_index=SLOT)
    sound = quantized.routed([(0, [1]), (1, [3])], 4, 4)
    quantized.assert_rounds_from(actual, quantized.expert_products(**{**arguments, **sound}))


@interpreted
def test_a_row_outside_the_matrix_is_repacked_as_zeros():
    matrix, perm = marlin.matrix(4), np.arange(marlin.K)
    words = marlin.packed(matrix.T, 4).T.copy()
    perm[:3], matrix[:3] = (-1, marlin.K, 2**32), 0
    with as_on_a_device():
        out = ops.gptq_marlin_repack(
            words, perm, *matrix.shape, 4, False, implementation_index=SLOT
        )
    np.testing.assert_array_equal(out, marlin.in_marlin_layout(matrix, 4, False))


@compiling
def test_the_largest_tiles_fit_the_smallest_shared_memory():
    draw = InputGenerator(bfloat16, "largest")
    compile_call("cutlass_scaled_mm", quantized.scaled_arguments(draw, 512, 256, 256), "gfx942")
    compile_call("moe_wna16_gemm", quantized.expert_arguments(draw, [64], 64, size=64), "gfx942")

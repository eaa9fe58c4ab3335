"""`cutlass_scaled_mm` and `moe_wna16_gemm`, against their definitions in plain NumPy."""

import numpy as np
import pytest

from infini import jit, ops
from infini.backends.cpu import microkernels
from infini.backends.cpu.gemm import packed_tuning, tuning
from infini.core.dtypes import bfloat16, float16, float32, float64, int8, int32, int64, uint8
from infini.formats.layout import Layout
from infini.samples.generators import InputGenerator
from tests.support.by_name import assert_refused, assert_same_on_any_thread_count
from tests.support.matrices import (
    assert_rounds_from,
    assert_stays_between_protected_pages,
    result,
    whole,
    wide,
    with_output,
)
from tests.support.operators import compiled_for, each_cpu_slot, target_with_lanes

TARGET = jit.current_target()
FEW = tuning.largest_gemv_m(TARGET)
BLOCK = tuning.blocking(TARGET, microkernels.widening(TARGET, float32))
PACKED = packed_tuning.blocking(
    TARGET, microkernels.select_packed(TARGET, Layout(4), float32, False)
)
MOST_GEMV_TOKENS = packed_tuning.MOST_GEMV_TOKENS
each_algorithm = pytest.mark.parametrize("rows", [2, 40], ids=["few rows", "many rows"])


def powers_of_two(draw, *shape, dtype=None):
    """Scales that lose nothing."""
    return draw.array(2.0 ** draw.random.integers(-2, 1, shape), dtype)


def scaled_arguments(draw, height, width, depth):
    return {
        "a": draw.normal(height, depth, dtype=int8),
        "b": draw.normal(width, depth, dtype=int8).T,
        "scale_a": powers_of_two(draw, height, 1, dtype=float32),
        "scale_b": powers_of_two(draw, 1, width, dtype=float32),
        "bias": whole(draw, width),
        "out_dtype": draw.dtype,
    }


def check_scaled(arguments, slot=0):
    a, b, scale_a, scale_b, bias, _ = arguments.values()
    expected = wide(a) @ wide(b) * scale_a * scale_b + (0 if bias is None else wide(bias))
    actual = ops.cutlass_scaled_mm(**arguments, implementation_index=slot)
    assert_rounds_from(actual, expected, (a.shape, b.shape))


@each_cpu_slot
def test_scaled_mm_around_every_edge(slot):
    draw, step = InputGenerator(float32, "edges"), 2 * BLOCK.kc
    for height in (1, 3, FEW, FEW + 1, BLOCK.nc + 1):
        for depth in (0, 2, 4, 7, 14, 16, 18, 34, 68, step - 2, step + 2, 2 * step, 2 * step + 4):
            check_scaled(scaled_arguments(draw, height, 23, depth), slot)


@pytest.mark.parametrize("depth", [36, 2 * BLOCK.kc * 2 + 4])
def test_scaled_mm_with_so_many_rows_that_it_packs_b(depth):
    assert tuning.packs_weights(770, 259)
    check_scaled(scaled_arguments(InputGenerator(float32, "many"), 770, 259, depth))


@each_cpu_slot
def test_scaled_mm_with_one_scale_on_either_side(slot):
    draw = InputGenerator(bfloat16, "scales")
    for name, shape in (("scale_a", ()), ("scale_b", (1,)), ("scale_a", (1, 1))):
        scale = np.full(shape, 0.125, np.float32)
        check_scaled({**scaled_arguments(draw, 3, 16, 32), name: scale}, slot)


@each_cpu_slot
@each_algorithm
def test_scaled_mm_sums_are_exact_beyond_24_bits(slot, rows):
    arguments = scaled_arguments(InputGenerator(float32, "exact"), rows, 16, 16384)
    arguments["a"][:], arguments["b"][:8192], arguments["b"][8192:] = 127, 127, -127
    arguments["b"][[5000, 13192]] = [[1], [0]]
    check_scaled(arguments, slot)


@each_cpu_slot
@pytest.mark.parametrize("depth", [131068, 131072])
def test_scaled_mm_sums_do_not_overflow(slot, depth):
    arguments = scaled_arguments(InputGenerator(float32, "overflow"), 2, 16, depth)
    arguments["a"][:] = arguments["b"][:] = -128
    arguments["bias"][:] = 0
    check_scaled(arguments, slot)


@each_algorithm
def test_scaled_mm_threads_and_page_edges(rows):
    draw = InputGenerator(float32, "threads")
    arguments = scaled_arguments(draw, rows, 403, 1046)
    arguments["scale_a"] = draw.normal(rows, 1)
    assert_same_on_any_thread_count(
        "cutlass_scaled_mm", with_output("cutlass_scaled_mm", arguments)
    )
    assert_stays_between_protected_pages("cutlass_scaled_mm", arguments)


@pytest.mark.parametrize(
    ("argument", "value", "kind", "message"),
    [
        ("a", np.ones((2, 16), np.uint8), TypeError, "int8, got uint8"),
        ("b", np.ones((15, 4), np.int8), ValueError, r"\(16, any\)"),
        ("scale_a", np.ones((1, 4), np.float32), ValueError, r"\(2, 1\), got \(1, 4\)"),
        ("scale_b", np.ones(1, np.int32), TypeError, "got int32"),
        ("bias", np.ones(2, np.float16), ValueError, r"\(4,\)"),
        ("out_dtype", int32, TypeError, "got int32"),
        ("out", np.ones((2, 4), np.float32), TypeError, "float16, got float32"),
    ],
)
def test_scaled_mm_refuses_bad_arguments(argument, value, kind, message):
    valid = with_output(
        "cutlass_scaled_mm", scaled_arguments(InputGenerator(float16, "bad"), 2, 4, 16)
    )
    arguments = {**valid, argument: value}
    assert_refused("cutlass_scaled_mm", arguments, None, kind, f"`{argument}`.*{message}")


def expert_products(
    input, b_qweight, b_scales, b_qzeros, topk_weights, top_k, block_size_m, bit, **routing
):
    _, width, groups = b_scales.shape
    per_byte, rows, places = 8 // bit, np.arange(width), np.arange(input.shape[1])
    q = b_qweight[:, :, places // per_byte] >> places % per_byte * bit & 2**bit - 1
    zeros = np.full(b_scales.shape, 2 ** (bit - 1))
    if b_qzeros is not None:
        zeros = b_qzeros[:, rows // per_byte] >> rows[:, None] % per_byte * bit & 2**bit - 1
    group = places // (len(places) // groups)
    weights = (q - zeros[..., group]) * wide(b_scales)[..., group]

    out = np.zeros((len(input) * top_k, width))
    for start in range(0, routing["num_tokens_post_pad"][0], block_size_m):
        expert = routing["expert_ids"][start // block_size_m]
        for route in routing["sorted_token_ids"][start : start + block_size_m]:
            if expert == -1 or route >= len(out):
                break
            factor = 1 if topk_weights is None else topk_weights.flat[route]
            out[route] = weights[expert] @ wide(input[route // top_k]) * factor
    return out.reshape(len(input), top_k, width)


def routed(blocks, routes, size):
    """`blocks` has pairs of an expert and its routes."""
    entries = [entry for _, listed in blocks for entry in [*listed, *[routes] * size][:size]]
    return {
        "sorted_token_ids": np.array(entries, np.int32),
        "expert_ids": np.array([expert for expert, _ in blocks], np.int32),
        "num_tokens_post_pad": np.array([len(entries)], np.int32),
        "block_size_m": size,
    }


def expert_arguments(draw, counts, width=10, depth=256, group=128, bit=4, top_k=1, size=16):
    """Expert `e` gets `counts[e]` routes."""
    experts, routes, blocks = len(counts), sum(counts), []
    for expert, own in enumerate(np.split(draw.random.permutation(routes), np.cumsum(counts))):
        blocks += [(expert, own[start : start + size]) for start in range(0, len(own), size)]
    return {
        "input": whole(draw, routes // top_k, depth),
        "b_qweight": draw.normal(experts, width, depth * bit // 8, dtype=uint8),
        "b_scales": powers_of_two(draw, experts, width, depth // group),
        "b_qzeros": draw.normal(experts, -(-width * bit // 8), depth // group, dtype=uint8),
        "topk_weights": powers_of_two(draw, routes // top_k, top_k, dtype=float32),
        **routed(blocks, routes, size),
        "top_k": top_k,
        "block_size_n": 64,
        "block_size_k": group,
        "bit": bit,
    }


def check_experts(arguments, slot=0, layout="dense"):
    actual = result("moe_wna16_gemm", arguments, slot, layout)
    assert_rounds_from(actual, expert_products(**arguments), arguments["b_scales"].shape)


@each_cpu_slot
@pytest.mark.parametrize(
    ("bit", "group", "has_zeros"),
    [(4, 128, True), (4, 32, False), (4, 24, True), (8, 64, False), (8, 4, True)],
)
def test_experts_with_any_group_size_and_number_of_routes(slot, bit, group, has_zeros):
    draw = InputGenerator(bfloat16, "groups")
    counts = [1, 0, 2, 3, MOST_GEMV_TOKENS, MOST_GEMV_TOKENS + 1, PACKED.mc, PACKED.mc + 2]
    for groups, width in ((1, 8), (3, 13), (PACKED.records * 32 // group + 9, 18)):
        arguments = expert_arguments(draw, counts, width, groups * group, group, bit)
        check_experts({**arguments, **({} if has_zeros else {"b_qzeros": None})}, slot)


@each_cpu_slot
@pytest.mark.parametrize("size", [1, 7, 64])
def test_experts_with_any_block_size_and_many_choices(slot, size):
    draw = InputGenerator(bfloat16, "blocks")
    # Two tokens can give one expert more routes than the path for few tokens takes at once.
    for counts, top_k in (([2 * FEW + 1, 3], FEW + 2), ([30, 5, 0, 25], 3)):
        check_experts(expert_arguments(draw, counts, PACKED.nc + 6, top_k=top_k, size=size), slot)


@pytest.mark.parametrize("dtype", [bfloat16, float32])
def test_a_route_has_the_same_bits_however_many_share_its_expert(dtype):
    draw, results = InputGenerator(dtype, "alike"), []
    arguments = expert_arguments(draw, [21], 40, 1024)
    arguments["input"] = x = draw.normal(21, 1024)
    for count in (1, 3, 5, 21):
        fewer = {"input": x[:count], "topk_weights": None} | routed([(0, range(count))], count, 32)
        results.append(result("moe_wna16_gemm", arguments | fewer)[0].tobytes())
    assert len(set(results)) == 1


@each_cpu_slot
def test_experts_in_float64_without_route_weights(slot):
    arguments = expert_arguments(InputGenerator(float64, "wide"), [3, 20])
    arguments["input"] += 2.0**-30
    check_experts({**arguments, "topk_weights": None}, slot)


@pytest.mark.slow
@pytest.mark.parametrize(("lanes", "bit"), [(4, 8), (16, 4)])
def test_experts_on_other_vector_widths_with_every_access_checked(lanes, bit):
    with compiled_for(target_with_lanes(lanes, checked=True)):
        check_experts(
            expert_arguments(InputGenerator(float32, "widths"), [3, 50], 9, 64 * 9, 64, bit)
        )


@each_cpu_slot
def test_skipped_routes_give_zeros_and_may_hold_anything(slot):
    blocks = [(0, [3, 8, 4, -7]), (-1, [5, 3, -1]), (1, [0, 99]), (0, [6]), (77, [1, -2, 0])]
    arguments = {
        **expert_arguments(InputGenerator(bfloat16, "skips"), [4, 4], top_k=2),
        **routed(blocks, 8, 4),
    }
    for length, reached in ((16, [0, 3, 6]), (13, [0, 3, 6]), (12, [0, 3]), (0, [])):
        arguments["num_tokens_post_pad"][0] = length
        actual = result("moe_wna16_gemm", arguments, slot)
        assert np.flatnonzero(wide(actual).any(-1)).tolist() == reached
        assert_rounds_from(actual, expert_products(**arguments))


@each_cpu_slot
def test_the_last_block_may_be_cut_short(slot):
    arguments = expert_arguments(InputGenerator(bfloat16, "short"), [2, 3], size=8)
    arguments["sorted_token_ids"] = arguments["sorted_token_ids"][:11]
    arguments["num_tokens_post_pad"][0] = 11
    check_experts(arguments, slot)


@each_cpu_slot
def test_experts_take_the_output_of_moe_align_block_size(slot):
    draw = InputGenerator(bfloat16, "aligned")
    arguments, choices = (
        expert_arguments(draw, [10] * 4, top_k=2),
        draw.indices(4, 20, 2, dtype=int32),
    )
    tables = [np.empty(size, np.int32) for size in (100, 7, 1)]
    ops.moe_align_block_size(choices, None, 4, 16, *tables)
    names = "sorted_token_ids", "expert_ids", "num_tokens_post_pad"
    actual = result("moe_wna16_gemm", {**arguments, **dict(zip(names, tables, strict=True))}, slot)
    one_each = routed([(expert, [route]) for route, expert in enumerate(choices.flat)], 40, 1)
    assert_rounds_from(actual, expert_products(**{**arguments, **one_each}))


@each_cpu_slot
@pytest.mark.parametrize(
    ("argument", "place", "value", "kind", "message"),
    [
        ("num_tokens_post_pad", 0, 9, IndexError, "from 0 to 8, got 9"),
        ("num_tokens_post_pad", 0, -4, IndexError, "got -4"),
        ("expert_ids", 1, 2, IndexError, "less than 2, got 2"),
        ("expert_ids", 0, -2, IndexError, "got -2"),
        ("sorted_token_ids", 5, -1, IndexError, "at least 0, got -1"),
        ("sorted_token_ids", 5, 0, ValueError, "once at most, got 0 again"),
    ],
)
def test_broken_routing_is_refused_before_any_write(slot, argument, place, value, kind, message):
    tables = routed([(0, [0, 1]), (1, [2, 3])], 4, 4)
    arguments = {**expert_arguments(InputGenerator(bfloat16, "broken"), [2, 2]), **tables}
    arguments[argument][place] = value
    arguments = with_output("moe_wna16_gemm", arguments)
    assert_refused("moe_wna16_gemm", arguments, slot, kind, f"`{argument}`.*{message}")


def test_random_routing_is_judged_alike_by_both_slots():
    draw, outcomes = InputGenerator(bfloat16, "judged"), set()
    arguments = expert_arguments(draw, [3, 3], size=3)
    for _ in range(300):
        arguments["sorted_token_ids"] = draw.array(draw.random.integers(-1, 12, 8), int64)
        arguments["expert_ids"] = draw.array(draw.random.choice([-1, 0, 0, 1, 1, 1, 2], 3), int64)
        arguments["num_tokens_post_pad"] = draw.indices(10, 1)
        answers = []
        for slot in (0, 8):
            try:
                answers.append(ops.moe_wna16_gemm(**arguments, implementation_index=slot).tolist())
            except (IndexError, ValueError) as error:
                answers.append(str(error))
        assert answers[0] == answers[1]
        outcomes.add(type(answers[0]))
    assert outcomes == {list, str}


def test_experts_threads_and_page_edges():
    draw = InputGenerator(bfloat16, "threads")
    arguments = expert_arguments(draw, [1, 5, 110, 20], 402, 1152, top_k=2)
    arguments["input"] = draw.normal(68, 1152)
    assert_same_on_any_thread_count("moe_wna16_gemm", with_output("moe_wna16_gemm", arguments))
    assert_stays_between_protected_pages(
        "moe_wna16_gemm", expert_arguments(draw, [20, 2], 9, 72, 24)
    )
    assert_stays_between_protected_pages(
        "moe_wna16_gemm", expert_arguments(draw, [2, 20], 9, 72, 24)
    )


def test_an_instance_refuses_other_shapes():
    draw, names = InputGenerator(bfloat16, "instance"), ops.moe_wna16_gemm.__signature__.parameters
    first, second = (with_output("moe_wna16_gemm", expert_arguments(draw, [n])) for n in (2, 3))
    instance = ops.MoeWna16Gemm(*[first[name] for name in names if name in first])
    instance(*[first[name] for name in names if name in first])
    assert_rounds_from(first["output"], expert_products(**first))
    with pytest.raises(ValueError, match=r"`input`.*when the instance was built"):
        instance(*[second[name] for name in names if name in second])


@pytest.mark.parametrize(
    ("argument", "value", "kind", "message"),
    [
        ("bit", 2, ValueError, "4, 8, got 2"),
        ("top_k", 0, ValueError, "got 0"),
        ("block_size_m", 0, ValueError, "got 0"),
        ("input", np.ones((4, 252), np.float16), ValueError, "multiple of 8"),
        ("b_qweight", np.ones((2, 10, 128), np.int8), TypeError, "uint8, got int8"),
        ("b_qweight", np.ones((2, 10, 256), np.uint8), ValueError, r"\(any, any, 128\)"),
        ("b_scales", np.ones((2, 10, 2), np.float32), TypeError, "float16.*got float32"),
        ("b_scales", np.ones((2, 10, 3), np.float16), ValueError, "equal groups"),
        ("b_scales", np.ones((2, 10, 0), np.float16), ValueError, "equal groups"),
        ("b_qzeros", np.ones((2, 10, 2), np.uint8), ValueError, r"\(2, 5, 2\)"),
        ("topk_weights", np.ones((4, 2), np.float32), ValueError, r"\(4, 1\)"),
        ("expert_ids", np.ones(2, np.float32), TypeError, "got float32"),
        ("num_tokens_post_pad", np.ones(0, np.int32), ValueError, r"\(1,\)"),
        ("output", np.ones((4, 10), np.float16), ValueError, r"\(4, 1, 10\)"),
    ],
)
def test_experts_refuse_bad_arguments(argument, value, kind, message):
    valid = with_output("moe_wna16_gemm", expert_arguments(InputGenerator(float16, "bad"), [2, 2]))
    arguments = {**valid, argument: value}
    assert_refused("moe_wna16_gemm", arguments, None, kind, f"`{argument}`.*{message}")

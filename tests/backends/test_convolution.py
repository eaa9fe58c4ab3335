"""The convolutions, against their definition in plain NumPy."""

import numpy as np
import pytest

from infini import conformance, jit, ops
from infini.backends.cpu.drivers.program import Program
from infini.backends.cpu.gemm import tuning
from infini.backends.cpu.kernels.convolution import indirect
from infini.core.dtypes import bfloat16, float32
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
from tests.support.operators import compiled_for, each_cpu_slot, forget_plans, target_with_lanes

DIRECT = tuning.MOST_DIRECT_FILTERS
each_kernel = pytest.mark.parametrize("filters", [2, DIRECT + 5], ids=["direct", "im2col"])


@pytest.fixture
def indirectly(monkeypatch):
    """Sends small problems to the indirect kernel too, and fails if it has had none."""
    plan, plans = indirect.plan, []
    monkeypatch.setattr(indirect, "plan", lambda *arguments: plans.append(plan(*arguments)))
    limits = {"_FEWEST_POSITIONS": 0, "_FEWEST_IN_A_BOX": 0, "_MOST_COPIED": 99, "_MOST_PADDED": 99}
    for name, limit in limits.items():
        monkeypatch.setattr(indirect, name, limit)
    forget_plans()
    yield
    forget_plans()
    assert plans


def convolve(input, weight, bias, stride, padding, dilation, groups):
    reaches = np.multiply(dilation, np.subtract(weight.shape[2:], 1))
    if padding == "same":
        zeros = [(reach // 2, reach - reach // 2) for reach in reaches]
    else:
        zeros = [(0, 0)] * len(stride) if padding == "valid" else [(n, n) for n in padding]
    padded = np.pad(wide(input), [(0, 0), (0, 0), *zeros])
    counts = (padded.shape[2:] - reaches - 1) // stride + 1
    batch, channels, filters = len(input), weight.shape[1], len(weight) // groups
    out = np.zeros((batch, groups, filters, counts.prod()))
    for tap in np.ndindex(weight.shape[2:]):
        places = map(lambda t, d, s: slice(t * d, None, s), tap, dilation, stride)
        under = padded[(..., *places)][(..., *map(slice, counts))]
        factors = wide(weight[(..., *tap)]).reshape(groups, filters, channels)
        out += factors @ under.reshape(batch, groups, channels, counts.prod())
    out = out.reshape(batch, len(weight), *counts)
    return out if bias is None else out + wide(bias).reshape(-1, *[1] * len(stride))


def arguments_for(draw, input, weight, stride=1, padding=0, dilation=1, groups=1, make=whole):
    def listed(value):
        return [value] * (len(input) - 2) if isinstance(value, int) else value

    tensors = {"input": make(draw, *input), "weight": make(draw, *weight)}
    steps = {"stride": listed(stride), "padding": listed(padding), "dilation": listed(dilation)}
    return {**tensors, "bias": make(draw, weight[0]), **steps, "groups": groups}


def check(arguments, slot=0, layout="dense"):
    name = f"conv{len(arguments['stride'])}d"
    context = {key: getattr(value, "shape", value) for key, value in arguments.items()}
    assert_rounds_from(result(name, arguments, slot, layout), convolve(**arguments), context)


def random_problems(dtype, filters, count):
    draw = InputGenerator(dtype, f"{filters} filters")
    for _ in range(count):
        axes, groups, channels, batch = draw.random.integers(1, 4, 4).tolist()
        taps, stride, dilation, padding = (
            draw.random.choice(values, axes).tolist()
            for values in ([1, 2, 3, 5], [1, 1, 2, 3], [1, 1, 2, 3], [0, 1, 1, 2, 6])
        )
        least = np.maximum(
            np.multiply(dilation, np.subtract(taps, 1)) + 1 - np.multiply(padding, 2), 1
        )
        sizes = least + draw.random.integers(0, [4, 7, 40][-axes:])
        input, weight = (batch, groups * channels, *sizes), (groups * filters, channels, *taps)
        yield arguments_for(draw, input, weight, stride, padding, dilation, groups)


@each_cpu_slot
@each_kernel
def test_random_geometries(slot, filters):
    for arguments in random_problems(float32, filters, 80):
        check(arguments, slot)


@each_kernel
@pytest.mark.parametrize("layout", ["padded", "reversed"])
def test_random_geometries_with_gaps_and_negative_strides(layout, filters):
    for arguments in random_problems(bfloat16, filters, 12):
        check(arguments, layout=layout)


@each_kernel
@pytest.mark.parametrize("lanes", [4, 16])
def test_other_vector_widths_with_every_access_checked(lanes, filters):
    draw = InputGenerator(float32, "widths")
    with compiled_for(target_with_lanes(lanes, checked=True)):
        for width, stride in ((3, 1), (37, 1), (150, 1), (64, 2), (65, 2)):
            check(arguments_for(draw, (2, 3, 9, width), (filters, 3, 3, 3), stride, 1))


@pytest.mark.parametrize("filters", [DIRECT + 5, 70])
def test_random_geometries_indirectly(indirectly, filters):
    for arguments in random_problems(float32, filters, 40):
        check(arguments)
        check(arguments, layout="reversed")
    for arguments in random_problems(bfloat16, filters, 20):
        check(arguments)


def test_the_indirect_kernel_with_every_access_checked(indirectly):
    for lanes, dtype in ((4, float32), (16, bfloat16)):
        draw = InputGenerator(dtype, "boxes")
        with compiled_for(target_with_lanes(lanes, checked=True)):
            for sizes in ((5, 35, 7, 7), (1, 3, 2, 1100), (1, 3, 32, 32)):
                check(arguments_for(draw, sizes, (21, sizes[1], 3, 3), padding=1))
            check(arguments_for(draw, (1, 2, 3, 3), (9, 2, 3, 3), 2, 7))


def test_the_indirect_kernel_has_the_same_bits_on_any_thread_count(indirectly):
    shapes, draw = ((2, 60, 3, 13, 19), (80, 60, 3, 3, 3)), InputGenerator(float32, "threads")
    arguments = arguments_for(draw, *shapes, padding=1, make=InputGenerator.normal)
    assert_same_on_any_thread_count("conv3d", with_output("conv3d", arguments))


@pytest.mark.parametrize("name", ["input", "weight"])
def test_infinities_meet_the_padding_and_no_other_zeros(indirectly, name):
    draw = InputGenerator(float32, "infinite")
    arguments = arguments_for(draw, (1, 3, 9, 24), (13, 3, 3, 3), padding=1)
    arguments[name][0, -1, 0, 1] = np.inf
    with np.errstate(invalid="ignore"):
        check(arguments)
        check(conformance.map_tensors(lambda x: x.astype(bfloat16.numpy), arguments))


@pytest.mark.parametrize("filters", [1, 2, 3, 7])
@pytest.mark.parametrize("lanes", [4, 16])
def test_few_filters_with_every_access_checked(lanes, filters):
    draw = InputGenerator(float32, "few")
    with compiled_for(target_with_lanes(lanes, checked=True)):
        for sizes in ((1, 1), (7, 7), (15, 17), (30, 33)):
            check(arguments_for(draw, (1, 4, *sizes), (2 * filters, 2, 5, 3), 1, 2, 1, 2))


@pytest.mark.parametrize(
    ("input", "weight", "options"),
    [
        pytest.param((1, 3, 40), (DIRECT, 3, 3), {}, id="the most filters for a window"),
        pytest.param((1, 3, 40), (DIRECT + 1, 3, 3), {}, id="the fewest filters for im2col"),
        pytest.param((1, 2, 30), (390, 2, 3), {}, id="more filters than a block"),
        pytest.param((1, 131, 6, 7), (13, 131, 3, 3), {"padding": 1}, id="steps within a channel"),
        pytest.param((1, 2, 1300), (13, 2, 1201), {}, id="more taps than a step"),
        pytest.param((2, 700, 5, 5), (13, 700, 1, 1), {}, id="pointwise"),
        pytest.param((70, 3, 4, 4), (13, 3, 4, 4), {"stride": 4}, id="one output an image"),
        pytest.param((1, 2, 9001), (2, 1, 4), {"padding": 3, "groups": 2}, id="windows in a row"),
        pytest.param((1, 2, 70, 1500), (2, 1, 3, 3), {"stride": 2, "groups": 2}, id="many windows"),
        pytest.param((1, 900, 3, 70), (1, 900, 3, 3), {}, id="too many channels for a window"),
        pytest.param(
            (1, 2, 9, 9),
            (2, 1, 3, 3),
            {"padding": 400, "dilation": 400, "groups": 2},
            id="too dilated for a window",
        ),
    ],
)
def test_sizes_beyond_one_block(input, weight, options):
    check(arguments_for(InputGenerator(float32, "blocks"), input, weight, **options))


@each_cpu_slot
@each_kernel
@pytest.mark.parametrize("padding", ["same", "valid"])
def test_named_padding(slot, filters, padding):
    draw = InputGenerator(float32, "named")
    for taps, dilation in [((4,), [1]), ((2, 3), [3, 2]), ((2, 1, 4), [1, 2, 1])]:
        input, weight = (2, 3, *[9] * len(taps)), (filters, 3, *taps)
        check(arguments_for(draw, input, weight, 1, padding, dilation), slot)


@each_cpu_slot
def test_positional_orders(slot):
    arguments = arguments_for(
        InputGenerator(float32, "order"), (1, 4, 9, 8), (6, 2, 3, 3), 2, [1, 3], 1, 2
    )
    *tensors, stride, padding, dilation, groups = arguments.values()
    for function, attributes in [
        (ops.conv2d, (stride, padding, dilation)),
        (ops.convolution, (stride, padding, dilation, False, [0, 0])),
        (ops.conv_infinilm, (padding, stride, dilation)),
    ]:
        actual = function(*tensors, *attributes, groups, implementation_index=slot)
        assert_rounds_from(actual, convolve(**arguments), function.__name__)


@each_cpu_slot
@each_kernel
def test_channels_last(slot, filters):
    arguments = arguments_for(
        InputGenerator(float32, "last"), (2, 6, 9, 20), (2 * filters, 3, 3, 3), groups=2
    )
    placed = with_output("conv2d", arguments)
    for name in ("input", "weight", "out"):
        placed[name] = np.moveaxis(np.moveaxis(placed[name], 1, -1).copy(), -1, 1)
    ops.conv2d(**placed, implementation_index=slot)
    assert_rounds_from(placed["out"], convolve(**arguments))


@each_cpu_slot
@pytest.mark.parametrize(
    ("input", "weight"),
    [
        ((0, 2, 5), (3, 2, 2)),
        ((2, 0, 5), (3, 0, 2)),
        ((2, 2, 0), (3, 2, 2)),
        ((2, 2, 5), (0, 2, 2)),
    ],
    ids=["batch", "channels", "width", "filters"],
)
def test_an_empty_axis(slot, input, weight):
    arguments = arguments_for(InputGenerator(float32, "empty"), input, weight, padding=2)
    check(arguments, slot)
    check({**arguments, "bias": None}, slot)


@each_cpu_slot
@each_kernel
def test_nan_reaches_only_the_outputs_that_see_it(slot, filters):
    arguments = arguments_for(
        InputGenerator(float32, "nan"), (2, 2, 9, 11), (filters, 2, 3, 3), padding=1
    )
    arguments["input"][0, 0, 0, 0] = arguments["input"][1, 1, 4, -1] = np.nan
    check(arguments, slot)


@each_cpu_slot
@each_kernel
def test_the_output_may_be_the_input(slot, filters):
    draw = InputGenerator(float32, "in place")
    arguments = arguments_for(draw, (1, filters, 90, 90), (filters, filters, 3, 3), padding=1)
    expected = convolve(**arguments)
    ops.conv2d(**arguments, out=arguments["input"], implementation_index=slot)
    assert_rounds_from(arguments["input"], expected)


@each_kernel
def test_huge_steps_do_not_overflow(filters):
    step = 2**31 - 1
    arguments = arguments_for(
        InputGenerator(float32, "huge"), (1, 1, 3, 3), (filters, 1, 1, 1), step, step
    )
    expected = np.zeros((1, filters, 3, 3)) + arguments["bias"][:, None, None]
    expected[0, :, 1, 1] += arguments["weight"].ravel() * arguments["input"][0, 0, 0, 0]
    assert_rounds_from(result("conv2d", arguments), expected)


@each_kernel
@pytest.mark.parametrize("stride", [1, 2])
def test_nothing_beyond_the_tensors_is_read(filters, stride):
    draw = InputGenerator(float32, "pages")
    for width in (5, 31, 32, 33):
        arguments = arguments_for(draw, (2, 3, 7, width), (filters, 3, 3, 3), stride, 1)
        assert_stays_between_protected_pages("conv2d", arguments)


@each_kernel
def test_results_are_bit_identical_on_any_thread_count(filters):
    shapes = (2, 120, 23, 19), (2 * filters, 60, 3, 3)
    arguments = arguments_for(
        InputGenerator(float32, "threads"), *shapes, 1, 1, 1, 2, InputGenerator.normal
    )
    assert_same_on_any_thread_count("conv2d", with_output("conv2d", arguments))


@pytest.mark.parametrize("filters", [2, DIRECT + 5, 32], ids=["direct", "im2col", "indirect"])
def test_scratch_memory_does_not_grow_with_the_image(filters, monkeypatch):
    finish, works = Program.work, []
    monkeypatch.setattr(Program, "work", lambda *a: works.append(finish(*a)) or works[-1])
    ops.Conv2d.clear_cache()
    arguments = arguments_for(InputGenerator(float32, "scratch"), (1, 4, 1, 1), (filters, 4, 3, 3))
    arguments["input"] = np.zeros((1, 4, 5000, 5000), np.float32)  # Its pages are never touched.
    ops.Conv2d(*arguments.values(), np.zeros((1, filters, 4998, 4998), np.float32))
    (work,) = works
    assert work.shared_scratch + work.thread_scratch < 2 * jit.current_target().tuning.level2_bytes


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


VALID = {
    **arguments_for(InputGenerator(float32, "valid"), (1, 4, 6, 6), (6, 2, 3, 3), groups=2),
    "out": ones(1, 6, 4, 4),
}


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"input": ones(4, 6, 6)}, ValueError, "`input` needs rank 4"),
        ({"input": ones(1, 4, 6, 6, dtype=np.int32)}, TypeError, "`input`.*got int32"),
        ({"input": ones(1, 4, 2, 6)}, ValueError, r"`input`.*at least \[3, 3\].*\[2, 6\]"),
        ({"weight": ones(6, 4, 3, 3)}, ValueError, r"`weight`.*\(any, 2, any, any\)"),
        ({"weight": ones(6, 2, 0, 3)}, ValueError, "`weight` needs no empty spatial axis"),
        ({"bias": ones(4)}, ValueError, r"`bias`.*\(6,\)"),
        ({"groups": 0}, ValueError, "`groups`.*got 0"),
        ({"groups": 4}, ValueError, "`groups`.*got 4"),
        ({"stride": 1.0}, TypeError, "`stride` needs an int or a list of ints, got 1.0"),
        ({"stride": 0}, ValueError, r"`stride` needs entries from 1.*got \[0, 0\]"),
        ({"padding": 2**64}, ValueError, "`padding` needs to fit 64 bits"),
        ({"stride": [1]}, ValueError, "`stride` needs one entry per spatial axis"),
        ({"stride": [1, 0]}, ValueError, r"`stride`.*got \[1, 0\]"),
        ({"dilation": [1, 2**62]}, ValueError, "`dilation` needs entries from 1"),
        ({"padding": [-1, 0]}, ValueError, "`padding` needs entries from 0"),
        ({"padding": "full"}, ValueError, "`padding`.*got 'full'"),
        ({"padding": "same", "stride": [1, 2]}, ValueError, "`stride` needs to be 1"),
        ({"out": ones(1, 6, 5, 4)}, ValueError, r"`out`.*\(1, 6, 4, 4\)"),
    ],
)
def test_bad_arguments_are_refused(changes, kind, message):
    assert_refused("conv2d", {**VALID, **changes}, None, kind, message)


@pytest.mark.parametrize("changes", [{"transposed": True}, {"output_padding": [0, 1]}], ids=str)
def test_transposed_convolution_is_refused(changes):
    arguments = {**VALID, "transposed": False, "output_padding": [0, 0], **changes}
    assert_refused("convolution", arguments, None, ValueError, f"`{next(iter(changes))}`")

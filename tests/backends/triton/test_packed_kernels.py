"""The Triton kernels for packed weights and `fused_moe`, in the interpreter."""

import functools
import itertools
from unittest import mock

import numpy as np
import pytest

import infini
from infini import ops
from infini.contracts.fused_moe import Sizes
from infini.core import dtypes
from infini.formats.table import FORMATS
from infini.samples.generators import InputGenerator
from infini.samples.packed import KINDS, random_weight
from tests.backends import test_fused_moe as moe
from tests.backends import test_packed as packed
from tests.backends.triton.test_row_kernels import limited
from tests.support.calls import BFLOAT16, assert_near, normal
from tests.support.operators import forget_plans
from tests.support.packed import BLOCK_TYPES, packed_from, random_blocks, values_of
from tests.support.triton_checks import as_on_a_device, borrowing, run_borrowed
from tests.support.triton_workers import SLOT, interpreted

TOKENS = (3, 35, 131)
"""A count for each tile."""


def run(name, *arguments, **keywords):
    with as_on_a_device():
        return getattr(ops, name)(*arguments, **keywords, implementation_index=SLOT)


def product(x, weight):
    out = np.empty((len(x), weight.rows), np.float32)
    run("quantized_linear", x, weight, None, out)
    return out


@functools.cache
def weight_with_values(name, rows, columns):
    """The values come from the `gguf` package if it knows the format, or else from PyTorch."""
    if name in BLOCK_TYPES:
        blocks = random_blocks(name, rows, columns)
        return packed_from(name, blocks), values_of(name, blocks)
    weight = random_weight(InputGenerator(dtypes.float32, name), name, rows, columns)
    return weight, ops.quantized_embedding(np.arange(rows), weight, implementation_index=8)


def check_format(name, tokens):
    layout = FORMATS[name].layout
    columns = 171 if layout.floats else {32: 160, 64: 192}.get(layout.block, 2 * layout.block)
    (weight, values), x = weight_with_values(name, 19, columns), normal(tokens, columns)
    x[:, ::97] *= 30
    packed.assert_product(product(x, weight), x if layout.floats else packed.rounded(x), values)
    assert_near(run("quantized_embedding", np.array([18, 5]), weight), values[[18, 5]])


@pytest.mark.parametrize("name", KINDS)
@interpreted
def test_each_kind_of_format(name):
    check_format(name, TOKENS[KINDS.index(name) % 2])


@pytest.mark.slow
@interpreted
def test_every_format_and_each_kind_in_the_largest_tile():
    for number, name in enumerate(FORMATS):
        check_format(name, TOKENS[2 if name in KINDS else number % 2])


@pytest.mark.slow
@pytest.mark.parametrize("name", packed.TELLING)
@interpreted
def test_the_largest_sums_of_codes_are_exact(name):
    blocks = packed.extreme_blocks(name)
    x = np.float32([np.resize(signs, 256) for signs in ([1], [-1], [-1] * 16 + [1] * 16)])
    packed.assert_product(product(x, packed_from(name, blocks)), x, values_of(name, blocks))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tokens", "rows", "columns"), [(1, 40, 1056), (1153, 70, 32), (2, 8200, 32)], ids=str
)
@interpreted
def test_several_steps_bands_and_the_tiles_of_a_wide_weight(tokens, rows, columns):
    (weight, values), x = weight_with_values("q4_0", rows, columns), normal(tokens, columns)
    packed.assert_product(product(x, weight), packed.rounded(x), values)


@pytest.mark.slow
@interpreted
def test_the_tiles_of_a_small_chip():
    (weight, values), x = weight_with_values("f32", 70, 300), normal(131, 300)
    with limited(shared_memory=16 << 10, max_programs=2):
        for rows in (x[:2], x):
            packed.assert_product(product(rows, weight), rows, values)


@interpreted
def test_the_tiles_of_a_triton_that_cannot_slice():
    from infini.backends.triton.packed import tiling

    forget_plans()
    with mock.patch.object(tiling, "_CAN_SLICE", False):
        check_format("uint4_g32_float16", 3)
        check_format("bf16", 35)
    forget_plans()


@interpreted
def test_floats_of_any_two_types_keep_their_bits_and_infinities():
    for name, dtype in itertools.product(("f16", "bf16", "f32", "fp8_g32"), dtypes.FLOATS):
        (weight, values), x = weight_with_values(name, 16, 40), normal(3, 40, dtype=dtype.numpy)
        x[2, 7] = -np.inf
        actual = product(x, weight)
        packed.assert_product(actual[:2], x[:2], values)
        assert_near(actual[2], -np.inf * values[:, 7])


@interpreted
def test_large_tiny_and_non_finite_activations_keep_to_their_rows():
    (weight, values), x = weight_with_values("q4_1", 16, 128), normal(6, 128)
    x[0], x[1, :64], x[1, 64:96] = 1e30, 0, 1e-42
    x[2, :32] = [127, *np.arange(31) - 15.5]  # Ties go to even.
    expected = packed.rounded(np.where(abs(x) < 2.0**-119, 0, x)[:3])
    x[3, 0], x[4, 13], x[5, 127] = np.nan, np.inf, -np.inf
    actual = product(x, weight)
    packed.assert_product(actual[:3], expected, values)
    assert np.isnan(actual[3:]).all()


@borrowing(packed.test_codes_at_their_zero_point_give_exactly_0)
@interpreted
def test_edges(test):
    run_borrowed(test)


@pytest.mark.parametrize("activation", packed.ACTIVATIONS)
@interpreted
def test_the_epilogue_in_place_and_with_axes_that_do_not_merge(activation):
    (weight, values), x = weight_with_values("f32", 20, 20), normal(3, 2, 20)
    bias, gate = normal(20, dtype=BFLOAT16), normal(2, 3, 20, dtype=float).swapaxes(0, 1)
    sums = x.astype(np.float64) @ values.T + bias.astype(np.float64)
    expected = packed.ACTIVATIONS[activation](sums) * gate + x
    for out in (gate, x):
        run("quantized_linear", x, weight, bias, activation, gate.copy("K"), x, out)
        assert_near(out, expected, 1e-5, 1e-5)
        gate[...] = normal(2, 3, 20, dtype=float).swapaxes(0, 1)


@pytest.mark.parametrize("name", ["q4_0", "f32"])
@interpreted
def test_an_order_and_ids_are_not_trusted(name):
    (weight, values), x = weight_with_values(name, 19, 64), normal(2, 64)
    order = np.random.default_rng(0).permutation(64)
    order[:5] = -1, 64, 2**32, 9, 9
    is_column = (order >= 0) & (order < 64)
    read = np.where(is_column, x[:, order % 64], 0)
    actual = product(x, weight._replace(order=order))
    packed.assert_product(actual, read if name == "f32" else packed.rounded(read), values)

    expected = np.zeros((4, 64))
    np.add.at(expected[1], order[is_column], values[18, is_column])
    ids = np.array([-1, 18, 19, 2**32])
    assert_near(run("quantized_embedding", ids, weight._replace(order=order)), expected, 2e-7)


@interpreted
def test_a_weight_at_an_odd_address_is_copied_even_if_its_shapes_are_known():
    from infini.backends.triton.launch import Launch

    def noting(launch, operands, point, filled_in=Launch.filled_in):
        """The interpreter would read a word at any address."""
        names = launch.kernel.arg_names
        read = [x.read(operands) for x in launch.addresses if names[x.place] in ("data", "weight")]
        addresses.extend(read)
        return filled_in(launch, operands, point)

    (weight, _), sizes = weight_with_values("q4_0", 16, 64), Sizes(2, 32, 32)
    for operator, name, arguments in (
        (ops.quantized_linear, "weight", {"input": normal(1, 64), "weight": weight}),
        (ops.quantized_embedding, "weight", {"input": np.array([3]), "weight": weight}),
        (ops.fused_moe, "w2", moe.call(("q4_0", "q4_0"), 1, 1, sizes)),
    ):
        data, call = arguments[name].data, functools.partial(operator, implementation_index=SLOT)
        moved = np.zeros(data.size + 1, np.uint8)[1:].reshape(data.shape)
        moved[:], addresses = data, []
        odd = arguments | {name: arguments[name]._replace(data=moved)}
        with mock.patch.object(Launch, "filled_in", noting):
            first, *others = (call(**each) for each in (odd, arguments, odd))
        assert all((first == other).all() for other in others)
        assert data.ctypes.data in addresses
        assert not any(address % 4 for address in addresses)


def check_experts(formats, sizes, dtype, tokens, orders=False):
    arguments = moe.call(formats, tokens, 3, sizes, dtype)
    ids = np.random.default_rng(0).choice(4, (tokens, 3), p=[0.1, 0.7, 0, 0.2]) - 1
    ids[0] = 2, -1, 0
    for name in ("w1", "w2") if orders else ():
        order = np.random.default_rng(0).permutation(arguments[name].columns).astype(np.int32)
        arguments[name] = arguments[name]._replace(order=order)
    # An id outside the experts is dropped, whatever its weight.
    wild = np.where(ids < 0, np.resize([3, -2, 2**32, -(2**63)], ids.shape), ids)
    factors = np.where(ids < 0, np.nan, arguments["topk_weights"])
    out = np.empty((tokens, sizes.hidden), np.float32)
    run("fused_moe", **arguments | {"topk_ids": wild, "topk_weights": factors}, out=out)
    moe.assert_right(out, sizes, **arguments | {"topk_ids": ids})


@pytest.mark.parametrize("tokens", [1, 9])
@interpreted
def test_experts_in_another_order_of_columns(tokens):
    check_experts(("q4_0", "q4_1"), Sizes(3, 32, 32), dtypes.float32, tokens, orders=True)


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [1, 9, 20, 70])
@pytest.mark.parametrize(
    ("formats", "sizes", "dtype"),
    [
        (("q8_0", "fp8_g128"), Sizes(3, 32, 21), dtypes.float32),
        (("bf16", "uint4_g32_float16"), Sizes(3, 23, 32), dtypes.bfloat16),
        (None, Sizes(3, 41, 19), dtypes.bfloat16),
        (None, Sizes(3, 41, 19), dtypes.float16),
    ],
)
@interpreted
def test_experts_in_each_tile(formats, sizes, dtype, tokens):
    check_experts(formats, sizes, dtype, tokens)


@pytest.mark.parametrize("format", ["f32", "q8_0"])
@interpreted
def test_a_long_input_goes_in_chunks_and_may_be_the_output(format):
    from infini.backends.triton.packed import experts

    sizes = Sizes(2, 32, 8)
    arguments = moe.call((format, "f32"), 5, 1, sizes)
    x = arguments["hidden_states"].copy()
    with mock.patch.object(experts, "_MOST_SCRATCH_BYTES", 800):
        run("fused_moe", **arguments | {"hidden_states": x}, out=x)
    moe.assert_right(x, sizes, **arguments)


@interpreted
def test_a_nan_stays_with_its_token_or_its_expert():
    """The experts share panels."""
    sizes = Sizes(3, 9, 5)
    arguments = moe.call(None, 4, 2, sizes)
    arguments["topk_ids"][:] = 0, 2
    expected = ops.fused_moe(**arguments, implementation_index=8)
    arguments["w1"][1] = arguments["w2"][1] = np.nan
    arguments["hidden_states"][2, 3] = expected[2] = np.nan
    arguments |= {name: infini.quantize(arguments[name], "f32") for name in ("w1", "w2")}
    assert_near(run("fused_moe", **arguments), expected, 1e-5, 1e-6)

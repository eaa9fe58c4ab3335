"""Packing, quantising and unpacking, against the `gguf` package and plain NumPy."""

import hashlib
import os
import pickle
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest
import torch

import infini
from infini import ops, quantization
from infini.core import dtypes
from infini.formats.mixtures import format_for
from infini.formats.table import BY_GGUF_TYPE, FORMATS, fp8_format, integer_format
from tests.support.calls import assert_near, assert_refused, normal
from tests.support.matrices import beside_protected_page
from tests.support.packed import BLOCK_TYPES, gguf_type, packed_from, random_blocks, values_of
from tests.support.processes import run_python


def assert_holds(packed, values):
    for slot in (0, 8):
        ids = np.arange(packed.rows)
        assert_near(ops.quantized_embedding(ids, packed, implementation_index=slot), values)


def test_the_table_has_the_sizes_of_gguf():
    for number, row in BY_GGUF_TYPE.items():
        assert gguf_type(row.name) == number
        assert gguf.GGML_QUANT_SIZES[gguf_type(row.name)] == (row.block, row.block_bytes)


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_packing_loses_nothing_and_adds_little(name):
    blocks = random_blocks(name, 48, 512)
    rows = np.random.default_rng(0).permutation(48)
    for at_end in (False, True):
        packed = packed_from(name, beside_protected_page(blocks, at_end=at_end), rows)
        assert_holds(packed, values_of(name, blocks)[rows])
    assert packed.nbytes <= 1.04 * blocks.nbytes
    assert_holds(packed_from(name, blocks[:21]), values_of(name, blocks[:21]))


def test_every_exponent_of_mxfp4():
    blocks = random_blocks("mxfp4", 256, 32)
    blocks[:, 0] = np.arange(256)
    with np.errstate(over="ignore"):
        assert_holds(packed_from("mxfp4", blocks), values_of("mxfp4", blocks))


@pytest.mark.parametrize(
    ("bits", "group", "dtype"),
    [
        (2, 32, dtypes.float16),
        (3, 96, dtypes.float16),
        (4, 128, dtypes.bfloat16),
        (8, 768, dtypes.float32),
    ],
)
@pytest.mark.parametrize("has_zero", [False, True])
def test_codes_with_every_zero_point(bits, group, dtype, has_zero):
    format, random = integer_format(bits, group, dtype, has_zero), np.random.default_rng(bits)
    rows, columns = 260, 768
    codes = random.integers(2**bits, size=(rows, columns), dtype=np.uint8)
    # Eight significant bits keep every product exact.
    scales = normal(rows, columns // format.block, dtype=ml_dtypes.bfloat16).astype(dtype.numpy)
    zeros = (np.indices(scales.shape).sum(0) % 2**bits).astype(np.uint8) if has_zero else None
    packed = quantization.empty(format.name, rows, columns)
    quantization.pack_codes(codes, scales, zeros, packed)
    zero = zeros.repeat(format.block, 1) if has_zero else 2 ** (bits - 1)
    assert_holds(
        packed, (codes.astype(float) - zero) * scales.astype(float).repeat(format.block, 1)
    )


def test_every_float8_code():
    codes = np.resize(np.arange(256, dtype=np.uint8), (256, 1)).repeat(40, 1)
    scales = np.full((256, 2), 0.375, np.float32)
    packed = quantization.empty(fp8_format(40).name, 256, 40)
    quantization.pack_codes(codes, scales, None, packed)
    assert_holds(packed, codes.view(ml_dtypes.float8_e4m3fn).astype(float) * 0.375)


def test_a_group_that_fits_no_block_is_refused():
    with pytest.raises(ValueError, match="a group needs a multiple of 32 weights, got 48"):
        integer_format(4, 48, dtypes.float16, False)


def awkward_weight(columns=512):
    weight = normal(37, columns) * np.logspace(-6, 3, 37, dtype=np.float32)[:, None]
    weight[0], weight[1], weight[2, :32] = 0, -0.25, np.arange(32) - 15.5
    weight[3], weight[4, ::29] = abs(weight[3]), 5
    weight[5, :32] = [127, *np.arange(31) - 15.5]  # These are ties in q8_0.
    return weight


@pytest.mark.parametrize("name", ["q8_0", "q5_0", "q4_0"])
def test_quantising_gives_the_values_of_gguf(name):
    weight = awkward_weight()
    expected = values_of(name, gguf.quants.quantize(weight, gguf_type(name)))
    assert_near(infini.dequantize(infini.quantize(weight, name)), expected)


@pytest.mark.parametrize(("name", "error"), [("q4_k", 0.0715), ("q6_k", 0.0178)])
def test_the_searches_are_as_accurate_as_llama_quantize(name, error):
    """Its errors on standard normal weights are those above."""
    weight = normal(256, 1024)
    found = np.sqrt(np.mean(np.square(infini.dequantize(infini.quantize(weight, name)) - weight)))
    assert found == pytest.approx(error, rel=0.01)
    weight = awkward_weight()
    misses = abs(infini.dequantize(infini.quantize(weight, name)) - weight).max(1)
    underflow = 2.0**-25 * 128 * 32  # A float16 scale of 0 loses this much.
    assert (misses <= 3 * error * abs(weight).max(1) + underflow).all()


@pytest.mark.parametrize("name", ["f32", "f16", "bf16"])
def test_floats_of_any_width_are_rounded_once(name):
    weight = awkward_weight(45)
    weight[6, :3] = np.nan, np.inf, -np.inf
    assert_holds(infini.quantize(weight, name), weight.astype(FORMATS[name].layout.floats.numpy))


def test_a_weight_may_have_any_float_dtype_strides_and_library():
    weight = normal(20, 64, dtype=ml_dtypes.bfloat16)
    expected = infini.dequantize(infini.quantize(weight, "q4_0"))
    as_torch = torch.from_numpy(weight.astype(np.float32))
    for other in (weight.astype(float, order="F"), weight[::-1].copy()[::-1]):
        assert_near(infini.dequantize(infini.quantize(other, "q4_0")), expected)
    for other in (as_torch.bfloat16(), torch.nn.Parameter(as_torch)):
        packed = infini.quantize(other, "q4_0")
        assert type(packed.data) is torch.Tensor
        assert_near(infini.dequantize(packed).numpy(), expected)


@pytest.mark.parametrize("shape", [(0, 32), (5, 0)])
def test_an_empty_weight(shape):
    assert infini.dequantize(infini.quantize(np.ones(shape), "q8_0")).shape == shape


def test_a_packed_weight_owns_its_memory():
    weight = normal(40, 32)
    packed = infini.quantize(weight, "f32")
    expected, weight[:] = weight.copy(), 0
    assert (packed.shape, repr(packed)) == ((40, 32), "<packed weight, f32 [40, 32]>")
    assert_near(infini.dequantize(packed.narrow(16, 21)), expected[16:37])
    with pytest.raises(ValueError, match=r"a multiple of 16 .* got 8 and 8"):
        packed.narrow(8, 8)


def test_bad_weights_and_formats_are_named():
    weight = normal(4, 96)
    for kind, message, *arguments in (
        (ValueError, "a multiple of 256 for q4_k, got shape (4, 96)", weight, "q4_k"),
        (ValueError, "`format` needs one of 'f32'", weight, "q3_k"),
        (TypeError, "`format` needs a str, got an object of type int", weight, 4),
        (ValueError, "`weight` needs rank 2 to 3, got shape (96,)", weight[0], "q4_0"),
        (TypeError, "`weight` needs the dtype", weight.astype(int), "q4_0"),
        (TypeError, "`weight` needs a tensor, got an object of type list", [[1.0]], "q4_0"),
        (ValueError, "`weight` cannot be used", torch.ones(4, 32, device="meta"), "q4_0"),
        (ValueError, "fewer than 2147483648", np.ones((2**31, 0)), "q4_0"),
    ):
        assert_refused(kind, message, infini.quantize, *arguments)
    assert_refused(TypeError, "`weight` needs a packed weight", infini.dequantize, weight)
    with pytest.raises(MemoryError, match=r"^quantize: cannot allocate \d+ bytes"):
        infini.quantize(np.broadcast_to(weight[0, 0], (2**30, 2**30)), "q4_0")


@pytest.mark.parametrize("name", ["q8_0", "q4_0", "q4_k", "q6_k"])
@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e10, 3e38])
def test_a_value_that_the_format_cannot_hold_is_named(name, value):
    weight = normal(20, 256)
    weight[17, 100] = value
    assert_refused(ValueError, f"got {value:.3g} at (17, 100)", infini.quantize, weight, name)


def test_the_mixtures_are_those_of_llama_quantize():
    finer = [n for n in range(24) if format_for("q4_k", "down", 8192, n, 24) == "q6_k"]
    assert finer == [0, 1, 2, 5, 8, 11, 14, 17, 20, 21, 22, 23]
    for mixture, role, columns, expected in (
        ("q4_k", "up", 2048, "q4_k"),
        ("q4_k", "up", 576, "q5_0"),
        ("q4_k", "v", 576, "q8_0"),
        ("q4_0", "v", 2048, "q4_0"),
        ("q4_0", "head", 2048, "q6_k"),
        ("q4_0", "head", 576, "q8_0"),
        ("q4_0", "embedding", 2048, "q4_0"),
        ("q8_0", "head", 2048, "q8_0"),
        ("q8_0", "q", 100, "f16"),
    ):
        assert format_for(mixture, role, columns, 0, 24) == expected


def test_a_pickle_names_only_the_public_class():
    packed = infini.quantize(normal(5, 32), "q4_0")
    stored = pickle.dumps(packed, 0)
    assert stored.count(b"infini") == stored.count(b"cinfini\nPackedWeight\n") == 1
    assert_near(infini.dequantize(pickle.loads(stored)), infini.dequantize(packed))


def test_stored_bytes_keep_their_meaning():
    """Pickles hold a format's name and its bytes. The digest changes if either comes to mean
    something else, and such a change needs a new name."""
    digest = hashlib.sha256()
    for name in STORED:
        shape = FORMATS[name].layout.data_shape(16, 256)
        data = np.frombuffer(hashlib.shake_128(name.encode()).digest(shape[1]), np.uint8)
        packed = infini.PackedWeight(data.reshape(shape), None, name, 16, 256)
        values = ops.quantized_embedding(np.arange(16), packed, implementation_index=8)
        digest.update(np.nan_to_num(values, nan=0).tobytes())
    assert digest.hexdigest()[:16] == "0015e124f2f52478"


STORED = [
    *"f32 f16 bf16 q4_0 q4_1 q5_0 q5_1 q8_0 q2_k q3_k q4_k q5_k q6_k iq4_nl iq4_xs mxfp4".split(),  # noqa: SIM905
    *(f"fp8_g{group}" for group in (32, 64, 128, 256)),
    *(
        f"{sign}int{bits}_g{group}_{dtype}"
        for sign in ("", "u")
        for bits in (2, 3, 4, 8)
        for group in (32, 64, 128, 256)
        for dtype in ("float16", "bfloat16", "float32")
    ),
]


def test_a_packed_weight_moves_with_its_order():
    order = np.arange(32, dtype=np.int32)[::-1].copy()
    packed = infini.quantize(normal(20, 32), "q4_0")._replace(order=order)
    with torch.device("meta"):
        moved = packed.to("cpu")
    assert moved.data.data_ptr() == packed.data.ctypes.data
    assert_near(infini.dequantize(moved).numpy(), infini.dequantize(packed))
    assert [tensor.device.type for tensor in moved.to("meta")[:2]] == ["meta", "meta"]
    assert_refused(TypeError, "`device` needs a torch device", packed.to, torch.float16)
    assert_refused(ValueError, "`device` needs a torch device, got 'gpu'", packed.to, "gpu")


@pytest.mark.slow
def test_a_weight_on_a_device_is_quantised_as_on_the_cpu():
    code = """
        import numpy as np, pytest, torch, torch_acme, infini
        from tests.support.accelerators import OnDevice

        for shape in ((20, 64), (3, 16, 64)):
            weight, x = torch.randn(shape, dtype=torch.bfloat16), torch.randn(2, 64)
            expected = infini.quantize(weight, "q4_0")
            packed = infini.quantize(torch.nn.Parameter(weight.to("acme")), "q4_0")
            assert packed.data.device == torch.device("acme", 0)
            assert torch.equal(packed.to("cpu").data, expected.data)
            product = infini.ops.quantized_linear(x.to("acme"), packed).cpu()
            torch.testing.assert_close(product, x @ infini.dequantize(packed).cpu().T)
        with pytest.raises(ValueError, match="on cpu, or a torch tensor, got acme:0"):
            infini.quantize(OnDevice(np.ones((4, 32), "f"), "acme"), "q4_0")
    """
    root = Path(__file__).parents[2]
    paths = [root, root / "examples/vendor/src", os.environ.get("PYTHONPATH", "")]
    run_python(code, PYTHONPATH=os.pathsep.join(map(str, paths)))

"""`paged_attention` in Triton: 8-bit caches in both layouts, and the tiles that each GPU gets."""

import contextlib
import functools
import itertools
import re
import subprocess
import tempfile
import warnings
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

from infini import conformance, ops
from infini.core.contract import CONTRACTS
from infini.core.dtypes import bfloat16, float16, float32, float64
from tests.backends import test_cache_forms as forms
from tests.backends import test_draft_attention as drafts
from tests.backends import test_paged_attention as paged
from tests.backends.test_flash_attention import assert_within_tolerance
from tests.backends.triton.test_bandwidth import empty
from tests.backends.triton.test_launches import chosen_slot
from tests.support.accelerators import OnDevice, installed
from tests.support.attention import attend, flash_biases
from tests.support.operators import forget_plans
from tests.support.triton_checks import as_on_a_device, borrowing, run_borrowed
from tests.support.triton_targets import ALL_TARGETS, Driver, compile_call, driving, launches_on
from tests.support.triton_workers import SLOT, compiling, interpreted

NAME = "paged_attention"
CODES = {"int8": np.int8, "fp8": ml_dtypes.float8_e4m3fn, "fp8_e5m2": ml_dtypes.float8_e5m2}
SIZES = (64, 64), (80, 80), (128, 128), (192, 128), (256, 256), (576, 512)
GROUP = 4


def split(keys, values, width):
    """In the layouts of `reshape_and_cache`."""
    keys = keys.reshape(*keys.shape[:3], -1, width)
    return [np.moveaxis(cache, 1, 3).copy() for cache in (keys, values)]


def in_the_interpreter(*arrays, **options):
    with as_on_a_device():
        return ops.paged_attention(*arrays, **options, implementation_index=SLOT)


def on(platform, *arrays, **options):
    def moved(x):
        return conformance.to_torch(x).to(platform.device_type) if hasattr(x, "shape") else x

    options = {name: moved(x) for name, x in options.items()}
    out = ops.paged_attention(*map(moved, arrays), **options, implementation_index=0)
    return out.cpu().float().numpy().astype(arrays[0].dtype)


def check(
    dtype,
    kind,
    sizes,
    queries,
    keys,
    page=16,
    width=0,
    each=True,
    left=-1,
    sink=None,
    run=in_the_interpreter,
):
    """One sequence against float64. What it does not see, in its pages or in others, is NaN."""
    random, pages = np.random.default_rng(keys), -(-keys // page)
    table = random.permutation(pages + 1)[:pages]
    first = 0 if left < 0 else max(keys - queries - left, 0)
    slots = (table[:, None] * page + np.arange(page)).ravel()[first:keys]
    caches, options, exact = [], {}, []
    for name, size in zip(("k_scale", "v_scale"), sizes, strict=True):
        stored = random.standard_normal((len(slots), 1, size)) * (1 if kind == "auto" else 32)
        stored = stored.clip(-128, 127).astype(CODES.get(kind, dtype.numpy))
        cache = np.full(
            ((pages + 1) * page, 1, size), 0 if kind == "int8" else np.nan, stored.dtype
        )
        scales = np.full((len(cache), 1), np.nan, np.float32)
        cache[slots], scales[slots] = stored, 1 if kind == "auto" else 0.03
        if kind != "auto" and each:
            scales[slots] *= random.uniform(0.5, 1.5, (len(slots), 1))
        if kind != "auto":
            options[name] = scales.reshape(-1, page, 1) if each else scales[slots[0]]
        cache = cache.reshape(-1, page, 1, size)
        caches.append(cache.view(np.uint8) if "fp8" in kind else cache)
        exact.append(stored.astype(np.float64) * scales[slots, :, None])

    q = random.standard_normal((queries, GROUP, sizes[0])).astype(dtype.numpy)
    biases = flash_biases(queries, len(slots), True, (left, -1))
    if sink is not None:
        options["sinks"] = np.full(GROUP, sink, np.float32)
        biases = np.hstack([np.full((queries, 1), sink), biases])
        exact = [np.concatenate([0 * x[:1], x]) for x in exact]
    caches = split(*caches, width) if width else caches
    tables = np.array([0, queries]), np.array([keys]), table[None]
    out = run(q, *caches, *tables, **options, kv_cache_dtype=kind, window_size=(left, -1))
    assert_within_tolerance(NAME, out, attend(q, *exact, biases=biases)[0])


@pytest.mark.parametrize(
    ("dtype", "kind", "options"),
    [
        (bfloat16, "int8", {"left": 70, "sink": 2.0}),
        (float16, "int8", {"width": 8, "page": 24, "left": 37}),
        (bfloat16, "fp8", {"width": 16, "each": False, "left": 101, "sink": 1.0}),
        (float16, "fp8_e5m2", {"each": False, "page": 7}),
        (float32, "fp8", {"width": 2, "page": 32, "left": 50}),
        (bfloat16, "auto", {"width": 8, "left": 99}),
    ],
    ids=str,
)
@interpreted
def test_caches(dtype, kind, options):
    check(dtype, kind, (48, 24), 1, 277, **options)
    check(dtype, kind, (48, 24), 11, 139, **options)


@pytest.mark.parametrize(
    ("dtype", "kind", "sizes", "options"),
    [
        (float64, "int8", (24, 40), {"sink": 0.5}),
        (float64, "fp8", (32, 32), {"width": 16, "each": False, "left": 20}),
        (float32, "fp8_e5m2", (1024, 1000), {"width": 16, "left": 3}),
    ],
    ids=str,
)
@interpreted
def test_what_no_tile_holds_goes_row_by_row(dtype, kind, sizes, options):
    check(dtype, kind, sizes, 2, 35, **options)


@interpreted
def test_float64_scores_keep_their_precision():
    q, k, v = (x[:, :2, :8].astype(np.float64) for x in paged.tokens(1))
    slopes, caches = np.array([0.01, 0.003]), [x.reshape(-1, 30, 2, 8) for x in (k, v)]
    tables = np.array([0, 1]), np.array([300]), np.arange(10)[None]
    options = {"softmax_scale": 0.3, "softcap": 7.1, "alibi_slopes": slopes}
    out = ops.paged_attention(q, *caches, *tables, **options, implementation_index=SLOT)
    expected, _ = attend(q, k, v, 0.3, flash_biases(1, 300, True, slopes=slopes), 7.1)
    assert_within_tolerance(NAME, out, expected)


def check_every_code(dtype, kind, run):
    """Each page has a scale of its own, so the codes are converted to `dtype`, as keys are."""
    codes, ones = np.tile(np.arange(256, dtype=np.uint8), (2, 1, 1, 1)), np.ones((2, 1, 1), "f")
    tables = np.array([0, 1]), np.array([1]), np.array([[0]])
    values = codes.view(np.int8) if kind == "int8" else codes
    q, keys = ones[:1].astype(dtype.numpy), 0 * values[..., :1]
    out = run(q, keys, values, *tables, ones, ones, kv_cache_dtype=kind).astype("f").ravel()
    expected = codes[0].view(CODES[kind]).astype("f").ravel()
    is_specified = ~np.isinf(expected)
    np.testing.assert_array_equal(out[is_specified], expected[is_specified])


@pytest.mark.parametrize("dtype", [float16, bfloat16, float32], ids=str)
@interpreted
def test_every_code_is_read(dtype):
    for kind in CODES:
        check_every_code(dtype, kind, in_the_interpreter)


@pytest.mark.slow
@pytest.mark.on_device
@pytest.mark.parametrize("kind", ["auto", "int8", "fp8"])
def test_a_devices_own_tiles_and_conversions(platform, kind):
    run = functools.partial(on, platform)
    check(bfloat16, kind, (128, 128), 70, 400, each=kind == "int8", run=run)
    if kind != "auto":
        check_every_code(bfloat16, kind, run)


@borrowing(
    paged.test_a_value_that_is_not_finite_shows_in_its_own_scale,
    paged.test_a_large_bias_of_the_keys_stays_out_of_the_cache,
    forms.test_pages_before_a_window_may_be_freed,
    forms.test_a_float32_query_is_not_rounded,
    forms.test_float32_tokens_are_rounded_once,
    forms.test_appending_to_a_latent_cache,
    forms.test_a_latent_cache_gets_the_keys,
    forms.test_a_quantized_latent_cache_has_the_scales_of_the_keys,
    drafts.test_a_tree_of_drafts,
    drafts.test_a_chain_has_the_bits_of_causal_attention,
    drafts.test_two_parts_merge_into_the_whole,
    drafts.test_an_empty_part_is_ignored,
)
@interpreted
def test_edges(test):
    run_borrowed(test, contextlib.nullcontext)


def planned_call(dtype, kind, sizes, queries, is_split=False):
    """A model's call, with memory that is never touched."""
    stored = {"auto": dtype.numpy, "int8": np.int8}.get(kind, np.uint8)
    shapes, width = [(64, 16, 2, size) for size in sizes], 16 // np.dtype(stored).itemsize
    if is_split:
        shapes = (64, 2, sizes[0] // width, 16, width), (64, 2, sizes[1], 16)
    scale = None if kind == "auto" else empty(*(64, 16, 2) if kind == "int8" else (1,), dtype="f")
    return {
        "q": empty(queries, 2 * GROUP, sizes[0], dtype=dtype.numpy),
        "key_cache": empty(*shapes[0], dtype=stored),
        "value_cache": empty(*shapes[1], dtype=stored),
        "cu_seqlens_q": empty(2, dtype=np.int32),
        "seq_lens": empty(1, dtype=np.int32),
        "block_table": empty(1, 4096, dtype=np.int32),
        "k_scale": scale,
        "v_scale": scale,
        "kv_cache_dtype": kind,
        "out": empty(queries, 2 * GROUP, sizes[1], dtype=dtype.numpy),
    }


@functools.cache
def tiles_of_all_gpus():
    """Each tiling that some GPU gets, also with less shared memory, and a call that gets it."""
    from infini.backends.triton.attention.chip import Chip
    from infini.backends.triton.attention.tiling import choose_tiling

    chips = [
        Chip(memory, 1, gpu.architecture if gpu.backend == "cuda" else 0, gpu.warp_size)
        for gpu in ALL_TARGETS.values()
        for memory in range(gpu.shared_memory, (16 << 10) - 1, -(8 << 10))
    ]
    found = {}
    for call in itertools.product([bfloat16, float32], ["int8", "auto"], SIZES, [1, 37]):
        (problem,) = conformance.bound(CONTRACTS[NAME], planned_call(*call)).rules
        for chip in chips:
            found.setdefault(choose_tiling(problem, chip)._replace(warps=4, ahead=0), call)
    return found


def check_tilings(tilings):
    from infini.backends.triton.attention import tiling

    for tile, (dtype, kind, sizes, _) in tilings:
        forget_plans()
        with mock.patch.object(tiling, "choose_tiling", return_value=tile):
            # Two tiles of rows, which see whole blocks of keys and parts of others.
            queries = tile.rows // GROUP + 1
            check(dtype, kind, sizes, queries, queries + tile.keys + 3)
    forget_plans()


@interpreted
def test_every_count_of_rows_and_keys():
    tilings = reversed(tiles_of_all_gpus().items())
    shapes = {(tile.rows, tile.keys): (tile, call) for tile, call in tilings}
    assert {(128, 128), (128, 64), (64, 32), (16, 64), (16, 16)} < shapes.keys()
    check_tilings(shapes.values())


@pytest.mark.slow
@interpreted
def test_every_tile():
    check_tilings(tiles_of_all_gpus().items())


@compiling
def test_tiles_and_splits_follow_the_device():
    def planned(size, queries, *names):
        call = planned_call(bfloat16, "auto", (size, size), queries)
        first = [launches_on(NAME, call, gpu)[0] for gpu in ("sm_90", "sm_80", "sm_89", "gfx942")]
        return [tuple(launch.arguments[name] for name in names) for launch in first]

    assert planned(128, 512, "ROWS", "KEYS") == [(128, 128), (128, 64), (128, 64), (128, 64)]
    assert planned(256, 512, "ROWS", "KEYS") == [(128, 64), (64, 32), (64, 32), (64, 32)]
    assert planned(128, 8, "splits") == [(64,), (64,), (38,), (64,)]


@pytest.mark.slow
@compiling
def test_a_tile_that_turns_out_too_large_gives_way_to_a_smaller_one():
    from infini.backends.triton import program
    from infini.backends.triton.attention import tiling

    call = planned_call(float16, "auto", (64, 64), 1)
    call["block_table"] = call["block_table"][:, :4]
    call = {n: OnDevice(x, "cuda", 0) if isinstance(x, np.ndarray) else x for n, x in call.items()}
    driver = Driver("sm_89", lambda *arguments: None)
    driver.get_current_device = lambda: "a small one"
    driver.utils.get_device_properties = lambda device: {"max_shared_mem": 16 << 10}
    estimate = tiling.shared_bytes
    with (
        installed("nvidia"),
        driving(driver),
        mock.patch.dict(program._FAILURES, clear=True),
        mock.patch.object(tiling, "shared_bytes", lambda *given: 0.7 * estimate(*given)),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("error")
        assert chosen_slot(NAME, **call) == 0
        assert ["shared memory" in reason for reason in program._FAILURES.values()] == [True]


@pytest.mark.slow
@compiling
def test_a_mask_of_drafts_fits_beside_the_keys_that_are_fetched_ahead():
    """This tile leaves the chip 2 KiB of shared memory, and a smaller one would give other bits."""
    call = planned_call(bfloat16, "auto", (128, 128), 64) | {"mask": empty(64, 9, dtype=bool)}
    assert "cp.async.cg" in compile_call(NAME, call, "sm_89")[1].asm["ptx"]


def spills_in_the_inner_loop(kernel):
    """The inner loop is the first that multiplies. The second takes the blocks at the edges."""
    import triton

    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", file.name]
        code = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    lines = [(int(at, 16), text) for at, text in re.findall(r"/\*([\da-f]{4,})\*/(.*?);", code)]
    jumps = [(at, re.search(r"BRA.* (0x[\da-f]+)", text)) for at, text in lines]
    loops = [
        " ".join(text for at, text in lines if int(jump[1], 16) <= at <= end)
        for end, jump in jumps
        if jump
    ]
    return len(re.findall(r"\b(?:LDL|STL)", next(loop for loop in loops if "MMA" in loop)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "kind", "size", "queries", "is_split"),
    [
        ("sm_90", "auto", 128, 512, False),
        ("sm_90", "auto", 256, 512, False),
        ("sm_90", "int8", 128, 512, False),
        ("sm_90", "fp8", 128, 1, True),
        ("sm_80", "fp8", 128, 1, False),
        ("sm_80", "auto", 128, 1, True),
        ("sm_89", "auto", 128, 512, False),
        ("gfx942", "fp8", 128, 1, False),
    ],
)
@compiling
def test_compiled_tiles(target, kind, size, queries, is_split):
    call = planned_call(bfloat16, kind, (size, size), queries, is_split)
    kernel = compile_call(NAME, call, target)[0]
    if target == "gfx942":
        assert "v_mfma" in kernel.asm["amdgcn"]
        assert not re.search(r"_load_[us](byte|short)", kernel.asm["amdgcn"])
        assert re.search(r"vgpr_spill_count: +0\n", kernel.asm["amdgcn"])
        return
    ptx = kernel.asm["ptx"]
    assert "cp.async.cg" in ptx  # Keys and values are fetched ahead, 128 bits at a time.
    assert not re.search(r"ld\.global\S*\.[bus](8|16)\b", ptx)
    assert ("wgmma" in ptx) == (target == "sm_90" and queries > 1)
    assert ("e4m3x2" in ptx) == (target == "sm_90" and kind == "fp8")
    assert not spills_in_the_inner_loop(kernel)

"""The operators that write to a KV cache, against plain loops."""

import ml_dtypes
import numpy as np
import pytest
import torch

from infini import ops
from infini.conformance import to_torch
from infini.core.dtypes import bfloat16, float16, float32, float64, int32, int64, uint8
from infini.samples.generators import InputGenerator
from tests.support.by_name import (
    assert_refused,
    assert_same_on_any_thread_count,
    run_guarded,
    tensor_bytes,
)
from tests.support.operators import compiled_for, each_cpu_slot, target_with_lanes

SPLIT, FLASH = "reshape_and_cache", "reshape_and_cache_flash"
HEAD_MAJOR, APPEND = "paged_caching_infinilm", "kv_caching_infinilm"
each_slotted = pytest.mark.parametrize("name", [SPLIT, FLASH, HEAD_MAJOR])
FLOAT8 = {"fp8": "float8_e4m3fn", "fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}


def slotted(name, draw, slots, heads=2, size=8, blocks=2, block_size=4, width=4, spare=0):
    key, value = draw.normal(2, len(slots) + spare, heads, size)
    mapping = draw.array(slots, int64)
    if name == HEAD_MAJOR:
        k_cache, v_cache = draw.normal(2, blocks, heads, block_size, size)
        return {
            "k": key,
            "v": value,
            "slot_mapping": mapping,
            "k_cache": k_cache,
            "v_cache": v_cache,
        }
    shapes = [(blocks, block_size, heads, size)] * 2
    if name == SPLIT:
        shapes = (
            (blocks, heads, size // width, block_size, width),
            (blocks, heads, size, block_size),
        )
    return {
        "key": key,
        "value": value,
        "slot_mapping": mapping,
        "k_scale": draw.array([3], float32),
        "v_scale": draw.array([5], float32),
        "kv_cache_dtype": "auto",
        "key_cache": draw.normal(*shapes[0]),
        "value_cache": draw.normal(*shapes[1]),
    }


def written(name, arguments):
    """The arguments as they should be afterwards."""
    names = ("k", "v") if name == HEAD_MAJOR else ("key", "value")
    key, value = (arguments[source] for source in names)
    keys, values = (arguments[f"{source}_cache"].copy() for source in names)
    block_size = keys.shape[{FLASH: 1, HEAD_MAJOR: 2, SPLIT: 3}[name]]
    for token, slot in enumerate(arguments["slot_mapping"]):
        block, offset = divmod(slot, block_size)
        if slot >= 0 and name == FLASH:
            keys[block, offset], values[block, offset] = key[token], value[token]
        elif slot >= 0 and name == HEAD_MAJOR:
            keys[block, :, offset], values[block, :, offset] = key[token], value[token]
        elif slot >= 0:
            channel, width = np.arange(key.shape[2]), keys.shape[4]
            keys[block][:, channel // width, offset, channel % width] = key[token]
            values[block, :, :, offset] = value[token]
    return {**arguments, f"{names[0]}_cache": keys, f"{names[1]}_cache": values}


def check(name, arguments, slot, layout="dense"):
    actual = tensor_bytes(run_guarded(name, arguments, slot, layout))
    expected = tensor_bytes(written(name, arguments))
    assert [name for name in expected if actual[name] != expected[name]] == []


def random_slots(draw, count):
    """Runs of consecutive slots in any order, some with a token skipped."""
    runs = np.split(np.arange(count), np.sort(draw.random.integers(0, count, 4)))
    slots = np.concatenate([runs[number] for number in draw.random.permutation(5)[:4]])
    return np.where(draw.random.random(len(slots)) < 0.05, -1 - slots, slots)


@each_slotted
@pytest.mark.parametrize(
    ("dtype", "width", "layout"),
    [(bfloat16, 8, "dense"), (float32, 3, "padded"), (float64, 1, "reversed")],
    ids=str,
)
def test_random_writes_copy_every_bit(name, dtype, width, layout):
    draw = InputGenerator(dtype, name)
    for block_size in (2, 7, 8, 16, 37):
        heads, pieces, blocks = draw.random.integers(2, 7, 3).tolist()
        slots, sizes = random_slots(draw, blocks * block_size), (heads, pieces * width, blocks)
        arguments = slotted(name, draw, slots, *sizes, block_size, width, spare=block_size % 3)
        for slot in (0, 1, 8) if name == SPLIT else (0, 8):
            check(name, arguments, slot, layout)


@each_slotted
@each_cpu_slot
@pytest.mark.parametrize("slots", [[0, -1, 5], [-1, 5, -(2**63)], [-1, -2], []], ids=str)
def test_negative_slots_are_skipped(name, slot, slots):
    check(name, slotted(name, InputGenerator(float32, name), slots), slot)


@each_slotted
def test_nan_and_signed_zero_keep_their_bits(name):
    arguments = slotted(name, InputGenerator(bfloat16, name), range(8), block_size=8, width=8)
    for source in list(arguments.values())[:2]:
        source.view(np.uint16)[..., :4] = 0x7F81, 0xFFFF, 0x8000, 0x0001
    check(name, arguments, 0)


@each_slotted
def test_the_last_token_wins_a_repeated_slot_on_any_thread_count(name):
    draw = InputGenerator(bfloat16, name)
    slots = np.concatenate([random_slots(draw, 160) for _ in range(4)])
    arguments = slotted(name, draw, slots, 2, 64, 10, 16, 8)
    check(name, arguments, 0)
    assert_same_on_any_thread_count(name, arguments)


@each_cpu_slot
@pytest.mark.parametrize("axis", [0, 1, 2, 3])
def test_both_caches_and_both_sources_may_interleave_in_one_buffer(slot, axis):
    draw = InputGenerator(float32, FLASH)
    arguments = slotted(FLASH, draw, draw.distinct(4800, 50), 3, 8, 300, 16)
    expected = tensor_bytes(written(FLASH, arguments))
    for names in (("key_cache", "value_cache"), ("key", "value")):
        place = min(axis, arguments[names[0]].ndim - 1)
        both = np.stack([arguments[name] for name in names], place)
        arguments.update(zip(names, np.moveaxis(both, place, 0), strict=True))
    ops.reshape_and_cache_flash(**arguments, implementation_index=slot)
    assert tensor_bytes(arguments) == expected


@each_cpu_slot
def test_tokens_may_come_from_the_cache_that_is_written(slot):
    arguments = slotted(FLASH, InputGenerator(float32, FLASH), [1, 2, 3, 0])
    arguments.update(key=arguments["value_cache"][0], value=arguments["key_cache"][0])
    expected = written(FLASH, arguments)
    ops.reshape_and_cache_flash(**arguments, implementation_index=slot)
    for name in ("key_cache", "value_cache"):
        np.testing.assert_array_equal(arguments[name], expected[name])


def quantised(values, kind, slot, scales=(1, 1)):
    """The bytes that the key cache and the value cache get for each of `values`."""
    tokens = values.reshape(-1, 1, 32)
    keys, values = (
        np.zeros((1, 1, *s), np.uint8) for s in ((2, len(tokens), 16), (32, len(tokens)))
    )
    # The first half lands in consecutive slots, and the second half does not.
    slots = np.arange(len(tokens))
    slots[len(tokens) // 2 :] = slots[len(tokens) // 2 :][::-1]
    scales = [np.array(scale, np.float32) for scale in scales]
    ops.reshape_and_cache(
        tokens, tokens, keys, values, slots, *scales, kind, implementation_index=slot
    )
    return keys[0, 0].swapaxes(0, 1)[slots].ravel(), values[0, 0].T[slots].ravel()


def every_value(dtype):
    return np.arange(65536, dtype=np.uint16).view(dtype.numpy)


def saturated(values, kind, scale=1):
    float8 = getattr(ml_dtypes, FLOAT8[kind])
    largest = np.float32(ml_dtypes.finfo(float8).max)
    with np.errstate(invalid="ignore", over="ignore"):
        scaled = values.astype(np.float32) / np.float32(scale)
        return np.clip(scaled, -largest, largest).astype(float8).view(np.uint8)


@pytest.mark.parametrize("dtype", [float16, bfloat16], ids=str)
@pytest.mark.parametrize("kind", FLOAT8)
@pytest.mark.parametrize("scales", [(1, 1), (0.37, -113)], ids=str)
def test_every_16_bit_value_becomes_the_nearest_finite_float8(dtype, kind, scales):
    for values in (every_value(dtype), every_value(dtype)[::-1].copy()):
        for actual, scale in zip(quantised(values, kind, 0, scales), scales, strict=True):
            np.testing.assert_array_equal(actual, saturated(values, kind, scale))


@pytest.mark.parametrize("lanes", [4, 16])
def test_float8_is_the_same_at_other_vector_widths(lanes):
    with compiled_for(target_with_lanes(lanes, checked=True)):
        for actual in quantised(every_value(float16), "fp8", 0):
            np.testing.assert_array_equal(actual, saturated(every_value(float16), "fp8"))


@pytest.mark.parametrize("dtype", [float32, float64], ids=str)
@pytest.mark.parametrize("kind", ["fp8_e4m3", "fp8_e5m2"])
def test_wide_values_beside_a_tie_are_rounded_once(dtype, kind):
    codes = np.arange(120, dtype=np.uint8)
    steps = (
        np.arange(121, dtype=np.uint8).view(getattr(ml_dtypes, FLOAT8[kind])).astype(dtype.numpy)
    )
    ties = (steps[:-1] + steps[1:]) / 2
    values = np.concatenate([np.nextafter(ties, 0), ties, np.nextafter(ties, np.inf), -ties])
    even = codes + codes % 2
    for actual in quantised(values, kind, 0):
        np.testing.assert_array_equal(actual, np.concatenate([codes, even, codes + 1, even | 128]))


@pytest.mark.parametrize("slot", [1, 8])
@pytest.mark.parametrize("dtype", [float16, bfloat16], ids=str)
@pytest.mark.parametrize("kind", FLOAT8)
def test_the_torch_slots_use_torchs_float8_cast(slot, dtype, kind):
    values, scales = every_value(dtype), (1, 0.37)
    for actual, scale in zip(quantised(values, kind, slot, scales), scales, strict=True):
        scaled = to_torch(values).float() / torch.tensor(scale)
        expected = scaled.to(getattr(torch, FLOAT8[kind])).view(torch.uint8)
        np.testing.assert_array_equal(actual, expected)
        in_range = (scaled.abs() <= 448).numpy()
        np.testing.assert_array_equal(actual[in_range], saturated(values, kind, scale)[in_range])


@each_cpu_slot
def test_a_cache_may_have_the_float8_dtype_itself(slot):
    arguments = slotted(SPLIT, InputGenerator(float16, SPLIT), [5], size=16, width=16)
    arguments = {n: to_torch(x) if hasattr(x, "shape") else x for n, x in arguments.items()}
    for name in ("key_cache", "value_cache"):
        arguments[name] = torch.zeros_like(arguments[name], dtype=torch.float8_e5m2)
    ops.reshape_and_cache(**{**arguments, "kv_cache_dtype": "fp8_e5m2"}, implementation_index=slot)
    expected = (arguments["value"][0].float() / 5).to(torch.float8_e5m2)
    assert torch.equal(arguments["value_cache"][1, :, :, 1].float(), expected.float())


def appended(draw, past=(0, 3), tokens=2, heads=2, size=8, capacity=5, index=int32):
    k, v = draw.normal(2, len(past), heads, tokens, size)
    k_cache, v_cache = draw.normal(2, len(past), heads, capacity, size)
    lengths = draw.array(past, index)
    return {"k": k, "v": v, "past_kv_lengths": lengths, "k_cache": k_cache, "v_cache": v_cache}


@each_cpu_slot
@pytest.mark.parametrize(
    ("dtype", "index", "layout"), [(float16, int64, "padded"), (float32, int32, "stepped")], ids=str
)
def test_random_appends(slot, dtype, index, layout):
    draw = InputGenerator(dtype, APPEND)
    for tokens, size in ((0, 8), (1, 46), (7, 3), (130, 128)):
        past = [0, 9, *draw.random.integers(0, 10, 2)]
        arguments = appended(draw, past, tokens, 3, size, tokens + 9, index)
        actual = run_guarded(APPEND, arguments, slot, layout)
        for name in "kv":
            for row, length in enumerate(past):
                arguments[f"{name}_cache"][row, :, length : length + tokens] = arguments[name][row]
        assert tensor_bytes(actual) == tensor_bytes(arguments)


def test_appends_do_not_depend_on_the_thread_count():
    assert_same_on_any_thread_count(
        APPEND, appended(InputGenerator(float32, APPEND), (0, 3), 200, 2, 64, 203)
    )


@each_slotted
@each_cpu_slot
@pytest.mark.parametrize("bad", [8, 2**32, 2**63 - 1])
def test_a_slot_beyond_the_cache_is_refused(name, slot, bad):
    arguments = slotted(name, InputGenerator(float32, name), [7, -1, bad])
    assert_refused(name, arguments, slot, IndexError, f"`slot_mapping` needs .* 8, got {bad}$")


@each_cpu_slot
@pytest.mark.parametrize("length", [-1, 4, 2**31 - 1])
def test_a_past_length_that_leaves_no_room_is_refused(slot, length):
    arguments = appended(InputGenerator(float32, APPEND), (3, length))
    assert_refused(APPEND, arguments, slot, IndexError, f"`past_kv_lengths` .*, got {length}$")


def zeros(*shape, dtype=float32):
    return np.zeros(shape, dtype.numpy)


BYTE_CACHES = {
    "kv_cache_dtype": "fp8",
    "key_cache": zeros(2, 2, 2, 4, 4, dtype=uint8),
    "value_cache": zeros(2, 2, 8, 4, dtype=uint8),
}


@pytest.mark.parametrize(
    ("name", "argument", "value", "kind", "others"),
    [
        (SPLIT, "kv_cache_dtype", "int8", ValueError, {}),
        (SPLIT, "key_cache", zeros(2, 2, 2, 4, 3), ValueError, {}),
        (SPLIT, "key_cache", zeros(2, 2, 8, 4), ValueError, {}),
        (SPLIT, "key_cache", zeros(2, 2, 2, 4, 4, dtype=uint8), TypeError, {}),
        (SPLIT, "value_cache", zeros(2, 2, 4, 8), ValueError, {}),
        (SPLIT, "value_cache", zeros(2, 2, 8, 4), TypeError, BYTE_CACHES),
        (SPLIT, "k_scale", zeros(0), ValueError, BYTE_CACHES),
        (SPLIT, "v_scale", zeros(2), ValueError, BYTE_CACHES),
        (FLASH, "kv_cache_dtype", "int8", ValueError, {}),
        (FLASH, "slot_mapping", zeros(4, dtype=int64), ValueError, {}),
        (FLASH, "slot_mapping", zeros(3), TypeError, {}),
        (FLASH, "value", zeros(2, 2, 8), ValueError, {}),
        (FLASH, "value_cache", zeros(1, 4, 2, 8), ValueError, {}),
        (HEAD_MAJOR, "k_cache", zeros(2, 4, 2, 8), ValueError, {}),
        (HEAD_MAJOR, "v_cache", zeros(2, 2, 4, 8, dtype=float16), TypeError, {}),
        (APPEND, "past_kv_lengths", zeros(3, dtype=int32), ValueError, {}),
        (APPEND, "k_cache", zeros(2, 2, 1, 8), ValueError, {"v_cache": zeros(2, 2, 1, 8)}),
        (APPEND, "v_cache", zeros(2, 2, 4, 8), ValueError, {}),
    ],
)
def test_a_bad_argument_is_refused(name, argument, value, kind, others):
    draw = InputGenerator(float32, name)
    arguments = appended(draw) if name == APPEND else slotted(name, draw, [0, 1, 2])
    arguments = {**arguments, **others, argument: value}
    assert_refused(name, arguments, None, kind, f"`{argument}` needs")

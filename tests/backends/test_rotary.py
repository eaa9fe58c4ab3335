"""The rotary operators, against plain NumPy."""

import importlib
import mmap
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from infini import ops
from infini.core.dtypes import bfloat16, float16, float32, float64, int32, int64
from infini.samples.generators import InputGenerator
from tests.support.attention import rotate
from tests.support.by_name import (
    assert_refused,
    assert_same_on_any_thread_count,
    assert_within_tolerance,
    run_guarded,
)
from tests.support.operators import each_cpu_slot

NAME, LEGACY = "rotary_embedding", "rotary_embedding_infinilm"


def tables(draw, pairs, dtype=None):
    angles = draw.random.random((20, pairs)) * 7
    return draw.array(np.cos(angles), dtype), draw.array(np.sin(angles), dtype)


def rotated(heads, positions, cos, sin, adjacent, offset=0):
    """`heads` is `[*positions.shape, heads, channels]`."""
    result = np.empty(heads.shape)
    for token, position in np.ndenumerate(positions):
        result[token] = rotate(heads[token], cos[position], sin[position], adjacent, offset)
    return result


def in_place(draw, tokens=(3,), head_size=64, pairs=32, **changes):
    return {
        "positions": draw.indices(20, *tokens),
        "query": draw.normal(*tokens, 4, head_size),
        "key": draw.normal(*tokens, 2, head_size),
        "cos_sin_cache": np.hstack(tables(draw, pairs)),
        "head_size": head_size,
        "is_neox": True,
        **changes,
    }


def legacy(draw, shape=(3, 4, 64), **changes):
    cos, sin = tables(draw, shape[-1] // 2)
    return {
        "input": draw.normal(*shape),
        "pos_ids": draw.indices(20, *shape[:-2]),
        "sin_table": sin,
        "cos_table": cos,
        "is_neox": False,
        "out": draw.output(*shape),
        **changes,
    }


@pytest.mark.parametrize("is_neox", [True, False])
@pytest.mark.parametrize(
    ("dtype", "table_dtype", "pairs", "inverse", "layout"),
    [
        (bfloat16, bfloat16, 43, False, "padded"),
        (float16, float32, 23, True, "dense"),
        (float32, bfloat16, 1, False, "dense"),
        (float64, float16, 9, True, "reversed"),
    ],
    ids=str,
)
def test_random_calls(dtype, table_dtype, pairs, inverse, layout, is_neox):
    draw = InputGenerator(dtype, NAME)
    for tokens in ((1,), (37,), (1, 5), (3, 1), (0,)):
        offset, rest = draw.random.integers(0, 4, 2).tolist()
        size, (cos, sin) = offset + 2 * pairs + rest, tables(draw, pairs, table_dtype)
        options = {"rope_dim_offset": offset, "inverse": inverse, "is_neox": is_neox}
        before = in_place(draw, tokens, size, cos_sin_cache=np.hstack([cos, sin]), **options)
        flat = draw.random.choice(["query", "key"]).item()
        arguments = {**before, flat: before[flat].reshape(*tokens, before[flat].shape[-2] * size)}
        for slot in (0, 1, 8):
            after = run_guarded(NAME, arguments, slot, layout)
            for name in ("query", "key"):
                heads, sines = before[name], -sin if inverse else sin
                expected = rotated(heads, before["positions"], cos, sines, not is_neox, offset)
                assert_within_tolerance(NAME, after[name].reshape(heads.shape), expected)


@each_cpu_slot
@pytest.mark.parametrize("is_neox", [True, False])
@pytest.mark.parametrize(("dtype", "index"), [(bfloat16, int32), (float32, int64)], ids=str)
@pytest.mark.parametrize(
    ("tokens", "positions"), [((5,), (5,)), ((5,), (1, 5)), ((2, 5), (5,)), ((2, 5), (2, 5))]
)
def test_the_legacy_name_pairs_the_other_way(slot, is_neox, dtype, index, tokens, positions):
    draw = InputGenerator(dtype, LEGACY)
    ids = draw.indices(20, *positions, dtype=index)
    arguments = legacy(draw, (*tokens, 3, 46), pos_ids=ids, is_neox=is_neox)
    each = np.resize(ids, tokens)
    expected = rotated(
        arguments["input"], each, arguments["cos_table"], arguments["sin_table"], adjacent=is_neox
    )
    assert_within_tolerance(LEGACY, run_guarded(LEGACY, arguments, slot)["out"], expected)


@each_cpu_slot
@pytest.mark.parametrize(
    ("family", "prefix", "head_size", "section", "interleaved"),
    [
        ("qwen2_vl", "Qwen2VL", 128, [16, 24, 24], False),
        ("qwen3_vl", "Qwen3VLText", 128, [24, 20, 20], True),
        ("qwen3_5", "Qwen3_5Text", 256, [11, 11, 10], True),
    ],
)
def test_sections_are_those_of_transformers(family, prefix, head_size, section, interleaved, slot):
    pytest.importorskip("transformers")
    model = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    share = 2 * sum(section) / head_size
    rope = {"rope_type": "default", "rope_theta": 9.0, "partial_rotary_factor": share}
    config = SimpleNamespace(
        rope_parameters=rope | {"mrope_section": section},
        head_dim=head_size,
        max_position_embeddings=20,
    )
    embedding = getattr(model, f"{prefix}RotaryEmbedding")(config)
    draw = InputGenerator(float32, family)
    arguments = in_place(draw, (2, 5), head_size, positions=draw.indices(20, 3, 2, 5))
    query, key = (torch.tensor(arguments[name]).double() for name in ("query", "key"))
    angles = embedding(query, torch.tensor(arguments["positions"]))
    expected = model.apply_rotary_pos_emb(query, key, *angles, unsqueeze_dim=2)

    angles = torch.arange(20)[:, None] * embedding.inv_freq
    arguments["cos_sin_cache"] = torch.hstack([angles.cos(), angles.sin()]).numpy()
    arguments |= {"mrope_section": section, "mrope_interleaved": interleaved}
    after = run_guarded(NAME, arguments, slot)
    for name, theirs in zip(("query", "key"), expected, strict=True):
        assert_within_tolerance(NAME, after[name], theirs.numpy())


@each_cpu_slot
@pytest.mark.parametrize("is_neox", [True, False])
def test_text_has_the_same_bits_with_sections_and_without(is_neox, slot):
    """Three tokens, so that their positions could be taken for one token's."""
    arguments = in_place(InputGenerator(bfloat16, NAME), is_neox=is_neox)
    expected = run_guarded(NAME, arguments, slot)["query"].tobytes()
    for positions, section in (
        (arguments["positions"], None),
        (arguments["positions"], [8, 12, 12]),
        (np.tile(arguments["positions"], (3, 1)), [8, 12, 12]),
    ):
        changes = {"positions": positions, "mrope_section": section}
        assert run_guarded(NAME, arguments | changes, slot)["query"].tobytes() == expected


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"mrope_section": [16, 16]}, ValueError, "`mrope_section` needs three sizes"),
        ({"mrope_section": [8, 8, 8]}, ValueError, "`mrope_section` needs .* sum is 32"),
        ({"mrope_section": [-1, 1, 32]}, ValueError, "`mrope_section` needs three sizes"),
        ({"mrope_section": None}, TypeError, "`mrope_section` needs to be given"),
        ({"positions": np.zeros((2, 3), int)}, ValueError, "`positions` needs a first axis of 3"),
        ({"positions": np.zeros((3, 2), int)}, ValueError, "`query` needs shape"),
        ({"positions": np.diag([0, 0, 20])}, IndexError, "`positions` needs .*, got 20"),
    ],
)
def test_bad_sections_are_refused(changes, kind, message):
    sections = {"mrope_section": [12, 10, 10], "mrope_interleaved": True}
    arguments = in_place(InputGenerator(float32, NAME), positions=np.zeros((3, 3), int), **sections)
    assert_refused(NAME, arguments | changes, None, kind, message)


@each_cpu_slot
@pytest.mark.parametrize("shift", [0, 1])
def test_the_legacy_output_may_overlap_the_input(slot, shift):
    arguments = legacy(InputGenerator(float32, LEGACY), (3, 4, 46))
    expected = run_guarded(LEGACY, arguments, slot)["out"]
    memory = np.concatenate([arguments["input"]] * 2)
    views = {"input": memory[:3], "out": memory[shift : shift + 3]}
    ops.rotary_embedding_infinilm(**{**arguments, **views}, implementation_index=slot)
    np.testing.assert_array_equal(views["out"], expected)


def rotate_alone(arguments, query, slot):
    """Rotates `query` where it lies, and compares it with a dense copy."""
    arguments = {**arguments, "key": None}
    expected = run_guarded(NAME, {**arguments, "query": query}, slot)["query"]
    assert not np.array_equal(query, expected)
    ops.rotary_embedding(**{**arguments, "query": query}, implementation_index=slot)
    np.testing.assert_array_equal(query, expected)


@each_cpu_slot
def test_the_last_columns_of_a_buffer_are_written_through_the_view(slot):
    draw = InputGenerator(float16, NAME)
    buffer = draw.normal(3, 4, 192)
    others = buffer[..., :128].tobytes()
    rotate_alone(in_place(draw), buffer[..., 128:], slot)
    assert buffer[..., :128].tobytes() == others


@each_cpu_slot
def test_rows_that_lie_gigabytes_apart(slot):
    draw = InputGenerator(float16, NAME)
    query = np.ndarray((3, 64), np.float16, mmap.mmap(-1, 2**32 + 128), strides=(2**31, 2))
    query[:] = draw.normal(3, 64)
    rotate_alone(in_place(draw), query, slot)


@each_cpu_slot
def test_query_and_key_may_be_slices_of_one_projection(slot):
    draw = InputGenerator(float32, NAME)
    fused = draw.normal(300, 8 * 64)
    arguments = in_place(draw, (300,), query=fused[:, :256], key=fused[:, 256:384])
    apart = run_guarded(NAME, arguments, slot)
    expected = np.hstack([apart["query"], apart["key"], fused[:, 384:]])
    ops.rotary_embedding(**arguments, implementation_index=slot)
    np.testing.assert_array_equal(fused, expected)


def test_results_do_not_depend_on_the_thread_count():
    draw = InputGenerator(float32, NAME)
    assert_same_on_any_thread_count(NAME, in_place(draw, (300,)))
    assert_same_on_any_thread_count(LEGACY, legacy(draw, (300, 4, 46)))


@each_cpu_slot
@pytest.mark.parametrize("position", [20, -1, 2**32])
def test_a_position_outside_the_table_is_refused(slot, position):
    draw, positions = InputGenerator(float32, NAME), np.array([0, 19, position])
    for name, make, argument in ((NAME, in_place, "positions"), (LEGACY, legacy, "pos_ids")):
        message = f"`{argument}` needs .*, got {position}$"
        assert_refused(name, make(draw, **{argument: positions}), slot, IndexError, message)


@pytest.mark.parametrize(
    ("name", "argument", "value", "kind"),
    [
        (NAME, "positions", np.zeros(3, np.float32), TypeError),
        (NAME, "query", np.zeros((2, 4, 64), np.float32), ValueError),
        (NAME, "query", np.zeros((3, 100), np.float32), ValueError),
        (NAME, "query", np.broadcast_to(np.float32(0), (3, 4, 64)), ValueError),
        (NAME, "key", np.zeros((3, 2, 32), np.float32), ValueError),
        (NAME, "key", np.zeros((3, 2, 64), np.float16), TypeError),
        (NAME, "cos_sin_cache", np.zeros((20, 63), np.float32), ValueError),
        (NAME, "cos_sin_cache", np.zeros((20, 66), np.float32), ValueError),
        (NAME, "head_size", 0, ValueError),
        (NAME, "rope_dim_offset", 1, ValueError),
        (NAME, "rope_dim_offset", -1, ValueError),
        (LEGACY, "input", np.zeros((3, 64), np.float32), ValueError),
        (LEGACY, "pos_ids", np.zeros(4, np.int32), ValueError),
        (LEGACY, "pos_ids", np.zeros((2, 3), np.int32), ValueError),
        (LEGACY, "sin_table", np.zeros((20, 64), np.float32), ValueError),
        (LEGACY, "cos_table", np.zeros((19, 32), np.float32), ValueError),
        (LEGACY, "out", np.zeros((3, 4, 64), np.float16), TypeError),
    ],
)
def test_a_bad_argument_is_refused(name, argument, value, kind):
    arguments = (in_place if name == NAME else legacy)(InputGenerator(float32, name))
    assert_refused(name, {**arguments, argument: value}, None, kind, f"`{argument}` needs")

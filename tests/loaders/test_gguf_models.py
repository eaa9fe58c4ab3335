"""Models in GGUF files, against transformers with the values that the `gguf` package reads."""

import re
import tracemalloc

import numpy as np
import pytest

from infini.cli import main
from infini.core import dtypes
from infini.formats.table import BY_GGUF_TYPE
from infini.loaders import checkpoint
from infini.loaders.gguf import GgufFile
from tests.support.gguf_files import quantized, write_gguf
from tests.support.gguf_models import convert, saved
from tests.support.models import (
    LLAMA3,
    ROUNDED,
    WIDE,
    assert_agrees,
    assert_same_weights,
    formats,
    load,
)

FLOAT_MODELS = {
    "llama": {},
    "llama-tied": {"tie_word_embeddings": True},
    "llama-32-heads": {"num_attention_heads": 32, "num_key_value_heads": 4, "hidden_size": 192},
    "llama-biases": {"attention_bias": True, "mlp_bias": True},
    "llama-fused": {"attention_bias": True, "fuses": True},
    "qwen2": {},
    "qwen3": {"head_dim": 32},
}


@pytest.mark.parametrize("name", FLOAT_MODELS)
def test_logits_equal_those_of_transformers(name, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "_PIECE_ELEMENTS", 1000)
    model, path = saved(tmp_path, name.partition("-")[0], **FLOAT_MODELS[name])
    assert_agrees(load(path, 35), model)


@pytest.mark.parametrize(("format", "dtype"), [("f16", dtypes.float16), ("bf16", dtypes.bfloat16)])
def test_a_float_file_computes_in_the_dtype_of_its_matrices(format, dtype, tmp_path):
    model, path = saved(tmp_path, format_of=lambda name: format)
    weights = load(path, 1, dtype=None).weights
    assert weights.dtype is weights.cache_dtype is dtype
    assert_same_weights(weights, model)


def test_each_tensor_has_a_type_of_its_own(tmp_path):
    names = [row.name for row in BY_GGUF_TYPE.values()]
    choices = iter(["q6_k", *(name for name in names if name != "q6_k")])
    model, path = saved(tmp_path, format_of=lambda name: next(choices), **WIDE)
    assert {tensor.format for tensor in GgufFile(path).tensors.values()} == set(names)
    decoder = load(path, 35, dtype=None)
    assert_same_weights(decoder.weights, model)
    assert_agrees(decoder, model, tolerance=ROUNDED)


@pytest.mark.parametrize("fuses", [False, True])
def test_quantised_rows_are_moved_whole_for_32_heads_over_4(fuses, tmp_path):
    heads = {"num_attention_heads": 32, "num_key_value_heads": 4, "attention_bias": True}
    model, path = saved(tmp_path, format_of=lambda name: "q4_0", fuses=fuses, **WIDE, **heads)
    decoder = load(path, 35, dtype=None)
    assert formats(decoder.weights.layers[0].qkv) == ["q4_0"]
    assert_same_weights(decoder.weights, model)
    assert_agrees(decoder, model, tolerance=ROUNDED)


def test_only_neighbours_of_one_type_are_fused_and_a_tied_head_is_the_embedding(tmp_path):
    def format_of(name):
        return "q6_k" if "attn_v" in name or "embd" in name else "q4_k"

    model, path = saved(tmp_path, "qwen3", format_of=format_of, tie_word_embeddings=True, **WIDE)
    decoder = load(path, 35, dtype=None)
    weights, layer = decoder.weights, decoder.weights.layers[1]
    assert (formats(layer.qkv), formats(layer.gate_up)) == (["q4_k", "q6_k"], ["q4_k"])
    assert weights.head is weights.embedding
    assert (weights.dtype, decoder.caches[0].tensors["key_cache"].dtype) == (
        dtypes.float32,
        np.float16,
    )
    assert_same_weights(weights, model)
    assert_agrees(decoder, model, tolerance=ROUNDED)
    assert load(path, 1, dtypes.bfloat16).weights[:2] == (dtypes.bfloat16, dtypes.bfloat16)


def test_rows_that_end_within_a_panel_are_not_fused_with_the_next(tmp_path):
    sizes = {**WIDE, "head_dim": 8, "num_key_value_heads": 1}
    model, path = saved(tmp_path, format_of=lambda name: "q8_0", **sizes)
    weights = load(path, 1).weights
    assert [weight.rows for weight, _ in weights.layers[0].qkv] == [40, 8]
    assert_same_weights(weights, model)


def test_a_bias_that_only_some_projections_have(tmp_path):
    model, metadata, tensors = convert(tmp_path, attention_bias=True)
    for number, layer in enumerate(model.model.layers):
        layer.self_attn.k_proj.bias = None
        del tensors[f"blk.{number}.attn_k.bias"]
    assert_agrees(load(write_gguf(tmp_path / "model.gguf", metadata, tensors)[0], 35), model)


def test_a_head_in_the_last_shard_is_not_taken_for_a_tied_one(tmp_path):
    model, metadata, tensors = convert(tmp_path)
    paths = write_gguf(tmp_path / "model.gguf", metadata, tensors, shard_tensors=10)
    assert GgufFile(paths[0]).tensors["output.weight"].path == str(paths[2])
    assert_agrees(load(paths[0], 35), model)


@pytest.mark.parametrize(
    ("keys", "factor", "context"),
    [
        ({"scaling.type": "linear", "scaling.factor": 4.0}, 4.0, 4096),
        ({"scale_linear": 4.0}, 4.0, 4096),
        ({"scaling.factor": 4.0, "scaling.original_context_length": 256}, 4.0, 1024),
        ({"scaling.type": "none", "scaling.factor": 4.0}, 1.0, 1024),
    ],
)
def test_linear_scaling(keys, factor, context, tmp_path):
    rope = {"rope_type": "linear", "factor": factor}
    model, metadata, tensors = convert(tmp_path, rope_parameters=rope)
    del metadata["llama.rope.scaling.type"], metadata["llama.rope.scaling.factor"]
    metadata |= {f"llama.rope.{key}": value for key, value in keys.items()}
    decoder = load(write_gguf(tmp_path / "model.gguf", metadata, tensors)[0], 35)
    assert decoder.config.context == context
    assert_agrees(decoder, model)


def test_the_rotary_factors_of_llama_3(tmp_path):
    model, metadata, tensors = convert(tmp_path, rope_parameters=LLAMA3)
    unscaled = LLAMA3["rope_theta"] ** -(np.arange(6) / 6)
    factors = unscaled / model.model.rotary_emb.inv_freq.numpy()
    tensors["rope_freqs.weight"] = factors.astype(np.float32)
    assert_agrees(load(write_gguf(tmp_path / "model.gguf", metadata, tensors)[0], 35), model)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return convert(tmp_path_factory.mktemp("model"), format_of=lambda name: "q4_0", **WIDE)[1:]


@pytest.fixture
def generate(original, tmp_path, capsys):
    """`changes` has keys and tensors. `None` removes one."""

    def run(changes, *flags, status=1):
        metadata, tensors = map(dict, original)
        for name, value in changes.items():
            holder = tensors if name.endswith((".weight", ".bias")) else metadata
            holder[name] = value
            if value is None:
                del holder[name]
        architecture = metadata.pop("general.architecture", "llama")
        (path,) = write_gguf(tmp_path / "model.gguf", metadata, tensors, architecture)
        capsys.readouterr()
        assert main(["generate", "Hello", "--model", str(path), "--max-tokens=2", *flags]) == status
        return capsys.readouterr().err.replace(str(path), "FILE")

    return run


def test_the_summary_names_the_types_and_a_long_context_costs_nothing(generate):
    head = quantized(np.ones((260, 256), np.float32), "q8_0")
    errors = generate({"output.weight": head, "llama.context_length": 1 << 30}, status=0)
    assert re.match(r"prefill: 8 tokens .*; q4_0 \+ q8_0 weights, float32, \d+ thread", errors)


def test_a_quantised_file_is_not_quantised_again(generate):
    expected = "infini: FILE is already quantised, to q4_0; --quantize needs float weights\n"
    assert generate({}, "--quantize=q8_0") == expected


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("general.architecture", "gemma2", "needs one of llama, qwen2, .*, got 'gemma2'"),
        ("llama.expert_count", 8, "'llama.expert_used_count' needs a whole number from 1 to 8"),
        ("llama.expert_used_count", 2, "'llama.expert_used_count' needs 0, got 2"),
        ("llama.rope.scaling.type", "other", "needs one of none, linear, yarn, longrope, got"),
        ("llama.rope.scaling.type", "longrope", "rope_factors_short.weight: is missing"),
        ("llama.rope.scaling.yarn_log_multiplier", 0.1, "multiplier' needs to be absent"),
        ("llama.rope.scaling.factor", -2.0, "factor' needs a number from"),
        ("llama.rope.dimension_count", 32, "dimension_count' needs 64, got 32"),
        ("llama.rope.freq_base", float("nan"), "freq_base' needs a number from .*, got nan"),
        ("llama.attention.value_length", 32, "value_length' needs 64, got 32"),
        ("llama.attention.causal", False, "causal' needs true, got False"),
        ("llama.attention.sliding_window", 16, "sliding_window' needs to span the context"),
        ("llama.attention.head_count_kv", 3, "head_count_kv' needs to divide the 4 heads"),
        ("llama.attention.head_count", np.array([4, 8]), r"needs a whole number .*, got \[4, 8\]"),
        ("llama.attention.key_length", 1 << 30, "key_length' needs a whole number from 1 to 1024"),
        ("llama.attention.layer_norm_rms_epsilon", None, "epsilon' needs a number .*, got nothing"),
        ("llama.expert_count", np.array([0, 8]), "expert_count' needs a whole number"),
        ("llama.logit_scale", 8.0, "'llama.logit_scale' needs to be absent, got 8.0"),
        ("prism.hadamard.version", 1, "'prism.hadamard.version' needs to be absent"),
        ("llama.block_count", 2**32 - 1, "block_count' needs a whole number from 1 to 4096"),
        ("llama.block_count", 4096, "blk.2.attn_norm.weight: is missing"),
        ("llama.block_count", 1, r"blk.1.\S+: has no place in a llama model of 1 block"),
        ("llama.feed_forward_length", 1 << 30, r"ffn_gate.weight: has shape \(256, 256\), and"),
        ("llama.attention.head_count_kv", 4, r"attn_k.weight: has shape \(128, 256\), and"),
        ("token_embd.weight", None, "token_embd.weight: needs to be a matrix, got nothing"),
        ("output.weight", ones(259, 256), r"output.weight: has shape \(259, 256\)"),
        ("output.bias", ones(260), "output.bias: has no place"),
        ("blk.1.ffn_down.weight", None, "blk.1.ffn_down.weight: is missing"),
        ("blk.0.attn_q.bias", ones(256), "blk.1.attn_q.bias: is missing"),
        ("blk.1.attn_q.bias", ones(256), "blk.1.attn_q.bias: has no place"),
        ("blk.0.attn_qkv.weight", ones(512, 256), "attn_qkv.weight: has no place"),
        ("blk.0.ffn_gate_inp.weight", ones(8, 256), "ffn_gate_inp.weight: has no place"),
        ("rope_factors_long.weight", ones(32), "rope_factors_short.weight: is missing"),
        ("rope_factors_short.weight", ones(32), "rope_factors_short.weight: has no place"),
        ("rope_freqs.weight", ones(31), r"rope_freqs.weight: has shape \(31,\)"),
        ("rope_freqs.weight", 0 * ones(32), "rope_freqs.weight: needs positive numbers"),
        ("output_norm.weight", quantized(ones(256), "q8_0"), "needs a float type, got q8_0"),
    ],
)
def test_a_bad_model_gets_one_line_and_no_large_allocation(name, value, message, generate):
    tracemalloc.start()
    try:
        errors = generate({name: value})
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()
    assert re.fullmatch(f"infini: FILE: .*{message}.*\n", errors)

"""GPTQ and AWQ checkpoints."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from infini.cli import main
from infini.loaders import checkpoint
from infini.loaders.files import ModelError
from tests.support.checkpoints import edit_tensors, pack_awq, pack_gptq, save_quantized
from tests.support.models import (
    ROUNDED,
    assert_agrees,
    assert_same_weights,
    edit_json,
    formats,
    load,
)

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM", "zero_point": True}
UP = "model.layers.1.mlp.up_proj"


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(checkpoint, "_PIECE_ELEMENTS", 10000)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_the_packers_of_these_tests_write_what_the_real_ones_wrote(bits):
    """The real ones were given these codes and zero points, with groups of 4 and scales of 1.

    They were AutoGPTQ 0.7.1's `QuantLinear.pack`, which loses a zero point of 0, GPTQModel 7.7.0's
    `pack_original` and `convert_gptq_v2_to_v1_format_module`, and AutoAWQ 0.2.7's
    `WQLinear_GEMM.from_linear`. The first two wrote the same `qweight`.
    """
    real = load_file(Path(__file__).with_name("packers.safetensors"))
    random = np.random.RandomState(bits)
    codes = random.randint(1 << bits, size=(32, 32))
    zeros = random.permutation(256).reshape(32, 8) % (1 << bits)
    ours = {
        f"gptq.{bits}.qweight": pack_gptq(codes, zeros, bits)["qweight"],
        f"gptq.{bits}.qzeros": pack_gptq(codes, zeros, bits)["qzeros"],
        f"gptq.{bits}.autogptq.qzeros": pack_gptq(codes, np.maximum(zeros, 1), bits)["qzeros"],
        f"gptq_v2.{bits}.qzeros": pack_gptq(codes, zeros, bits, "gptq_v2")["qzeros"],
    }
    if bits == 4:
        ours |= {f"awq.{name}": words for name, words in pack_awq(codes, zeros).items()}
    for name, words in ours.items():
        np.testing.assert_array_equal(words, real[name], err_msg=name)


@pytest.mark.parametrize("format", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_gptq_over_the_whole_range_of_zero_points(bits, format, tmp_path):
    model = save_quantized(tmp_path, GPTQ | {"bits": bits, "checkpoint_format": format})
    assert_same_weights(load(tmp_path, 1).weights, model)


@pytest.mark.parametrize(
    ("config", "format"),
    [
        (AWQ, "uint4_g64_float16"),
        (GPTQ | {"sym": True, "group_size": 128}, "int4_g128_float16"),
        (GPTQ | {"group_size": -1}, "uint4_g128_float16"),
        (GPTQ | {"desc_act": True, "group_size": 128}, "uint4_g128_float16"),
    ],
)
def test_logits_are_near_those_of_transformers(config, format, tmp_path):
    model = save_quantized(tmp_path, config, architecture="qwen2")
    decoder = load(tmp_path, 35, dtype=None)
    assert formats(decoder.weights.layers[0].qkv) == [format]
    assert_same_weights(decoder.weights, model)
    assert_agrees(decoder, model, tolerance=ROUNDED)


def test_projections_are_fused_only_if_their_columns_have_one_order(tmp_path):
    config = GPTQ | {"desc_act": True}
    model = save_quantized(tmp_path, config, lambda name: {"seed": int("v_proj" in name)})
    decoder = load(tmp_path, 35, dtype=None)
    assert [weight.rows for weight, _ in decoder.weights.layers[0].qkv] == [192, 64]
    assert_same_weights(decoder.weights, model)
    assert_agrees(decoder, model, tolerance=ROUNDED)


@pytest.mark.parametrize("config", [GPTQ, AWQ], ids=["gptq", "awq"])
def test_experts_stay_quantised(config, tmp_path):
    model = save_quantized(tmp_path, config, architecture="qwen3_moe", moe_intermediate_size=64)
    weights = load(tmp_path, 1).weights
    assert weights.layers[0].experts.down.format == f"uint4_g{config['group_size']}_float16"
    assert_same_weights(weights, model)


def test_experts_with_their_own_orders_of_columns_are_refused(tmp_path):
    config = GPTQ | {"desc_act": True}
    save_quantized(tmp_path, config, lambda name: {"seed": int("experts.2" in name)}, "qwen3_moe")
    with pytest.raises(
        ModelError, match=r"experts.2.gate_proj.scales has its own order of columns"
    ):
        load(tmp_path, 1)


def test_dynamic_settings_need_none_of_their_patterns_to_be_run(tmp_path):
    wider = {"bits": 8, "group_size": 64}
    dynamic = {r"+:(.*.*)*!|.*q_proj": wider, r"-:.*k_proj": {}}
    settings = {"q_proj": wider, "k_proj": None}
    config = GPTQ | {"dynamic": dynamic}
    model = save_quantized(tmp_path, config, lambda name: settings.get(name[-6:], {}))
    weights = load(tmp_path, 1).weights
    assert formats(weights.layers[0].qkv) == ["uint8_g64_float16", "floats", "uint4_g32_float16"]
    assert_same_weights(weights, model)


def test_an_old_folder_has_its_own_file_of_settings_and_biases_of_zero(tmp_path):
    model = save_quantized(tmp_path, GPTQ)
    edit_json(tmp_path / "config.json", quantization_config=None)
    (tmp_path / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32}))
    edit_tensors(tmp_path, {f"{UP}.bias": np.zeros(192, np.float16), f"{UP}.g_idx": None})
    assert_same_weights(load(tmp_path, 1).weights, model)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_quantized(folder, GPTQ)
    return folder


@pytest.fixture
def refusal(original, tmp_path, capsys):
    def run(config, tensors, *flags):
        folder = shutil.copytree(original, tmp_path / "model")
        edit_json(
            folder / "config.json", quantization_config=None if config is None else GPTQ | config
        )
        edit_tensors(folder, {f"{UP}.{name}": tensor for name, tensor in tensors.items()})
        capsys.readouterr()
        assert main(["generate", "Hello", "--model", str(folder), *flags]) == 1
        return capsys.readouterr().err

    return run


def test_a_quantised_folder_is_not_quantised_again(refusal):
    assert "is already quantised, to uint4_g32_float16" in refusal(GPTQ, {}, "--quantize=q4_0")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "quantize_config.json: there is no such file"),
        ({"quant_method": "bitsandbytes"}, "needs one of gptq, awq, .*, got 'bitsandbytes'"),
        ({"checkpoint_format": "marlin"}, "needs one of gptq, gptq_v2, got 'marlin'"),
        ({"format": "gptq_p"}, "'format' needs one of gptq, gptq_v2, got 'gptq_p'"),
        ({"is_marlin_format": True}, "'is_marlin_format' needs to be absent"),
        ({"rotation": "hadamard"}, "'rotation' needs to be absent"),
        ({"pack_dtype": "int16"}, "'pack_dtype' needs one of int32, got 'int16'"),
        ({"bits": 5}, "'bits' needs one of 2, 3, 4, 8, got 5"),
        ({"bits": 8}, r"qweight needs the shape \(32, 128\) for 8 bits, got \(16, 128\)"),
        ({"group_size": 0}, "'group_size' needs a whole number"),
        ({"dynamic": {"a": 1}}, "'dynamic': 'a' needs an object"),
        ({"kv_cache_scheme": {"num_bits": 8}}, "'kv_cache_scheme' needs to be absent"),
        (AWQ | {"version": "gemv"}, "'version' needs one of gemm, got 'gemv'"),
        (AWQ | {"backend": "llm-awq"}, "'backend' needs .*, got 'llm-awq'"),
        (AWQ | {"bits": 8}, "'bits' needs one of 4, got 8"),
        (AWQ, r"calls for .*q_proj.qweight of shape \(128, 16\)"),
    ],
)
def test_bad_settings_get_one_line(config, message, refusal):
    assert re.fullmatch(f"infini: .*{message}.*\n", refusal(config, {}))


GROUPS = np.arange(128, dtype=np.int32) // 32


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({}, {"qzeros": None}, "qzeros, which the weights lack"),
        ({}, {"qzeros": np.zeros((4, 23), np.int32)}, r"qzeros of shape \(4, 24\)"),
        ({}, {"qweight": np.zeros((16, 192), np.int16)}, "qweight needs the dtype I32, got I16"),
        ({}, {"scales": np.ones(4, np.float16)}, "scales needs to be a matrix or one number"),
        ({}, {"scales": np.ones((4, 191), np.float16)}, r"scales has the shape \(4, 191\)"),
        ({}, {"g_idx": GROUPS + 1}, "g_idx needs groups from 0 to 3"),
        ({}, {"g_idx": GROUPS - 1}, "g_idx needs groups from 0 to 3"),
        (
            {},
            {"g_idx": np.minimum(np.arange(128) // 16, 3)},
            "scales needs groups of a multiple of 32 weights",
        ),
        ({}, {"bias": np.ones(192, np.float16)}, "bias"),
        ({}, {"weight": np.ones((192, 128), np.float16)}, "g_idx"),
        ({"desc_act": True}, {"g_idx": None}, "g_idx, which the weights lack"),
        ({"group_size": 64}, {"g_idx": None}, "scales has the shape .*, which fits none of"),
        ({"dynamic": {"a": {"group_size": 40}}}, {"g_idx": None}, "scales .* fits several of"),
    ],
)
def test_a_bad_tensor_gets_one_line(config, tensors, message, refusal):
    assert re.fullmatch(f"infini: .*{UP}.{message}.*\n", refusal(config, tensors))

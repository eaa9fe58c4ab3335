"""Checkpoints that compressed-tensors writes, and FP8 ones as transformers writes them."""

import json
import re
import shutil

import pytest
import torch
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from infini.cli import main
from infini.loaders import checkpoint
from tests.support.checkpoints import SIZES
from tests.support.compressed import (
    ASYMMETRIC,
    CHANNEL,
    FLOAT,
    INT4,
    TENSOR,
    edit_tensors,
    group,
    save_compressed,
)
from tests.support.models import (
    ROUNDED,
    assert_agrees,
    assert_same_weights,
    edit_json,
    formats,
    load,
    save_model,
)

UP = "model.layers.1.mlp.up_proj"


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(checkpoint, "_PIECE_ELEMENTS", 10000)


@pytest.mark.parametrize(
    ("weights", "activations", "stored", "format"),
    [
        (INT4, None, "pack", "int4_g32"),
        (INT4 | ASYMMETRIC, None, "pack", "uint4_g32"),
        (INT4 | ASYMMETRIC | {"num_bits": 3}, None, "pack", "uint3_g32"),
        (INT4 | ASYMMETRIC | {"num_bits": 2}, None, "pack", "uint2_g32"),
        (INT4 | ASYMMETRIC | {"num_bits": 8}, None, "pack", "uint8_g32"),
        (TENSOR | ASYMMETRIC | {"num_bits": 4}, None, "pack", "uint4_g128"),
        (CHANNEL, TENSOR | ASYMMETRIC, "int", "int8_g128"),
        (INT4 | ASYMMETRIC | {"num_bits": 8}, TENSOR, "int", "uint8_g32"),
        (FLOAT | TENSOR, FLOAT | TENSOR, "float", "fp8_g128"),
        (FLOAT | CHANNEL, None, "naive", "fp8_g128"),
        (FLOAT | {"strategy": "block", "block_structure": [24, 64]}, FLOAT, "float", "fp8_g64"),
    ],
)
def test_values_equal_those_that_the_library_reads(weights, activations, stored, format, tmp_path):
    model = save_compressed(tmp_path, group(weights, activations))
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["quantization_config"]["format"] == f"{stored}-quantized"
    ours = load(tmp_path, 1).weights
    assert [name.removesuffix("_float32") for name in formats(ours.layers[0].qkv)] == [format]
    assert_same_weights(ours, model)


def test_each_layer_may_have_its_own_scheme_and_so_may_the_head(tmp_path):
    floats = group(FLOAT | CHANNEL, FLOAT, ["re:.*v_proj"])
    wide = group(CHANNEL, targets=["lm_head", "Embedding"])
    model = save_compressed(tmp_path, group(INT4), floats, wide, ignore=["re:.*up_proj"])
    decoder = load(tmp_path, 35, dtype=None)
    weights, layer = decoder.weights, decoder.weights.layers[0]
    assert formats(layer.qkv) == ["int4_g32_float32", "fp8_g128"]
    assert formats(layer.gate_up) == ["int4_g32_float32", "floats"]
    assert weights.head.format == weights.embedding.format == "int8_g128_float32"
    assert_same_weights(weights, model)
    assert_agrees(decoder, model, tolerance=ROUNDED)


def test_the_groups_of_older_files_with_act_order(tmp_path):
    model = save_compressed(tmp_path, group(INT4))
    usual, groups = torch.arange(128) // 32, torch.randperm(128) // 32

    def reorder(tensors):
        scales = tensors[f"{UP}.weight_scale"].double()
        model.get_submodule(UP).weight.data *= scales[:, groups] / scales[:, usual]
        tensors[f"{UP}.weight_g_idx"] = groups.int()
        tensors["model.layers.0.mlp.up_proj.weight_g_idx"] = torch.full((128,), -1).int()

    edit_tensors(tmp_path, reorder)
    assert_same_weights(load(tmp_path, 1).weights, model)


@pytest.mark.parametrize(("block", "inner"), [((32, 64), 192), (None, 70)])
def test_fp8(block, inner, tmp_path):
    model = save_model(tmp_path, **SIZES | {"intermediate_size": inner})
    config = FineGrainedFP8Config(weight_block_size=block)
    quantizer = FineGrainedFP8HfQuantizer(config)

    def quantize(tensors):
        for name in [name for name in tensors if "_proj" in name]:
            weight, scales = Fp8Quantize(quantizer).convert({name: [tensors[name]]}).values()
            values = Fp8Dequantize(quantizer)._dequantize_one(weight, scales, torch.float32)
            model.get_parameter(name).data = values.double()
            tensors[name] = weight
            if block:
                tensors[f"{name}_scale_inv"] = scales
            else:  # These are the names and shapes of AutoFP8.
                tensors[f"{name}_scale"] = scales.reshape(())
                tensors[name.replace("weight", "input_scale")] = torch.tensor(3.0)

    edit_tensors(tmp_path, quantize)
    edit_json(tmp_path / "config.json", quantization_config=config.to_dict())
    decoder = load(tmp_path, 35, dtype=None)
    assert_same_weights(decoder.weights, model)
    assert_agrees(decoder, model, tolerance=ROUNDED)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_compressed(folder, group(INT4 | ASYMMETRIC))
    return folder


def settings(**changes):
    def edit(folder):
        config = json.loads((folder / "config.json").read_text())["quantization_config"]
        edit_json(folder / "config.json", quantization_config=config | changes)

    return edit


def weights(**changes):
    return settings(config_groups={"a": group(INT4 | changes)})


def tensor(name, value):
    return lambda folder: edit_tensors(folder, lambda all: all.update({f"{UP}.{name}": value}))


def without(name):
    return lambda folder: edit_tensors(folder, lambda all: all.pop(f"{UP}.{name}"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (settings(kv_cache_scheme=FLOAT), "'kv_cache_scheme' needs to be absent"),
        (settings(transform_config={"config_groups": {}}), "'transform_config' needs to be absent"),
        (settings(sparsity_config={"format": "sparse-24-bitmask"}), "got 'sparse-24-bitmask'"),
        (settings(format="nvfp4-pack-quantized"), "'format' needs .*, got 'nvfp4-pack-quantized'"),
        (settings(config_groups={}), "'config_groups' needs a group with 'weights'"),
        (settings(config_groups={"a": {"output_activations": FLOAT}}), "'output_activations'"),
        (weights(type="float"), "'num_bits' needs one of 8, got 4"),
        (weights(strategy="tensor_group"), "'strategy' needs .*, got 'tensor_group'"),
        (weights(strategy="block", block_structure=[0, 1]), "needs two positive whole numbers"),
        (weights(group_size=64), "weight_scale has the shape .*, which fits none"),
        (weights(actorder="group"), "weight_g_idx, which the weights lack"),
        (without("weight_zero_point"), "weight_zero_point, which the weights lack"),
        (tensor("weight_zero_point", torch.zeros(23, 4).int()), r"needs the shape \(24, 4\)"),
        (tensor("weight_zero_point", torch.full((192, 4), 8).char()), "does not fit 4 bits"),
        (tensor("weight_shape", torch.tensor([192, 127])), r"needs to be \(192, 128\)"),
        (tensor("weight_global_scale", torch.ones(1)), "has no place for .*weight_global_scale"),
    ],
)
def test_a_bad_model_gets_one_line(damage, message, original, tmp_path, capsys):
    damage(folder := shutil.copytree(original, tmp_path / "model"))
    assert main(["generate", "Hello", "--model", str(folder)]) == 1
    assert re.fullmatch(f"infini: .*{message}.*\n", capsys.readouterr().err)

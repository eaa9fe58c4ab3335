"""`--quantize`, against the `gguf` package's rounding and llama-quantize's choice of types."""

import re

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import infini
from infini.cli import main
from infini.loaders import checkpoint
from tests.support.gguf_files import quantized, write_gguf
from tests.support.gguf_models import convert
from tests.support.models import WIDE, assert_agrees, assert_same_weights, formats, load, save_model


@pytest.mark.parametrize("source", ["", "model.gguf"])
def test_q8_0_rounds_as_the_gguf_package_does(source, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "_PIECE_ELEMENTS", 10000)
    model, metadata, tensors = convert(tmp_path, **WIDE)
    write_gguf(tmp_path / "model.gguf", metadata, tensors)
    for matrix in (parameter.data for parameter in model.parameters() if parameter.ndim == 2):
        _, data = quantized(matrix.float().numpy(), "q8_0")
        matrix[:] = torch.from_numpy(gguf.quants.dequantize(data, gguf.GGMLQuantizationType.Q8_0))
    assert_same_weights(load(tmp_path / source, 1, None, "q8_0").weights, model)


@pytest.mark.parametrize(("is_tied", "embedding"), [(True, "q6_k"), (False, "q4_k")])
def test_q4_k_gives_more_bits_where_llama_quantize_does(is_tied, embedding, tmp_path):
    model = save_model(tmp_path, dtype=torch.bfloat16, tie_word_embeddings=is_tied, **WIDE)
    weights = load(tmp_path, 1, None, "q4_k").weights
    assert (weights.embedding.format, weights.head.format) == (embedding, "q6_k")
    assert [formats(layer.qkv) for layer in weights.layers] == [["q4_k"], ["q4_k", "q6_k"]]
    assert [formats(layer.down) for layer in weights.layers] == [["q4_k"], ["q6_k"]]
    exact = model.lm_head.weight.detach().numpy()
    assert np.std(infini.dequantize(weights.head) - exact) < 0.02 * np.std(exact)


def test_a_matrix_that_no_block_fits_keeps_its_floats(tmp_path):
    model = save_model(tmp_path, **{**WIDE, "intermediate_size": 70})
    decoder = load(tmp_path, 35, None, "q8_0")
    layer = decoder.weights.layers[0]
    assert (formats(layer.gate_up), formats(layer.down)) == (["q8_0", "q8_0"], ["floats"])
    assert_agrees(decoder, model, tolerance=5e-2)  # The weights are rounded too.


def test_the_command(tmp_path, capsys):
    save_model(tmp_path, **WIDE)
    arguments = ["generate", "Hi", "--model", str(tmp_path), "--quantize=q4_0", "--max-tokens=2"]
    assert main(arguments) == 0
    assert "; q4_0 + q6_k weights, float32, " in capsys.readouterr().err

    weights = load_file(tmp_path / "model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"][7, 9] = torch.inf
    save_file(weights, tmp_path / "model.safetensors")
    assert main(arguments) == 1
    message = "model.safetensors: model.layers.1.mlp.up_proj.weight has a value that is not finite"
    assert re.fullmatch(f"infini: .*{message}.*\n", capsys.readouterr().err)

"""What an int8 KV cache adds to a model's error, with outliers as real models have them."""

import numpy as np
import pytest
import torch

import infini
from infini.bench.divergence import kl_divergence
from infini.models import kv_cache
from tests.support.models import save_model, their_model

TOKENS = np.random.default_rng(0).integers(260, size=200).tolist()


def plant_bias(attention):
    bias = attention.k_proj.bias
    bias.normal_(0, 1)
    bias *= 300 / bias.norm()


def plant_norm_weight(attention):
    attention.k_norm.weight[5], attention.q_norm.weight[[5, 37]] = 90, 0.02


def divergence(folder):
    with torch.no_grad():
        exact = their_model(folder)(torch.tensor([TOKENS])).logits[0].numpy()
    logits = infini.LLM(folder, "float32", kv_cache="int8").logits(TOKENS)
    return np.mean([*map(kl_divergence, exact, logits)])


@pytest.mark.parametrize(
    ("architecture", "plant"), [("qwen2", plant_bias), ("qwen3", plant_norm_weight)]
)
def test_outliers_among_the_keys_do_not_coarsen_them(architecture, plant, tmp_path, monkeypatch):
    model = save_model(tmp_path, architecture, head_dim=64)
    with torch.no_grad():
        for layer in model.model.layers:
            plant(layer.self_attn)
    model.float().save_pretrained(tmp_path)
    assert 0 < divergence(tmp_path) < 0.005
    monkeypatch.setattr(kv_cache, "suit_weights", lambda config, weights, kind: weights)
    assert divergence(tmp_path) > 0.005

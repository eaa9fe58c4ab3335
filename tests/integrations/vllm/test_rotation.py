"""transformers' models, as vLLM runs them, with their rotation on our kernel."""

import pytest
import torch
import transformers

import infini
from infini.integrations.vllm import rotation, steps

SIZES = {
    "vocab_size": 32,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "pad_token_id": 0,
    "initializer_range": 0.3,
}
IDS = torch.tensor([[3, 9, 4, 1, 7]])


def make(kind, **others):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **others)
    return transformers.AutoModel.from_config(config, dtype=torch.float32).eval()


@torch.inference_mode()
def rotations_in(model, expected, ids=IDS):
    with infini.profile() as profile:
        torch.testing.assert_close(model(ids)[0].double(), expected, rtol=1e-4, atol=1e-4)
    return sum(row.calls for row in profile.rows if row.operator == "rotary_embedding")


@pytest.mark.parametrize(
    ("kind", "others", "calls"),
    [
        ("llama", {}, 2),
        ("phi3", {"partial_rotary_factor": 0.5}, 2),
        ("glm", {"head_dim": 16}, 2),  # Its pairs are neighbours.
        ("cohere", {}, 0),  # So are the repeats in its angles.
    ],
)
def test_the_kernel_runs_where_it_computes_the_same(kind, others, calls):
    expected, model = make(kind, **others).double()(IDS)[0].detach(), make(kind, **others)
    rotation.replace_rotations(model)
    rotations_in(model, expected)
    assert rotations_in(model, expected) == calls
    assert rotations_in(model, expected.repeat(2, 1, 1), IDS.repeat(2, 1)) == 0
    assert rotations_in(make(kind, **others), expected) == 0


def test_angles_whose_halves_differ_are_left_to_transformers():
    def skewed(model):
        def skew(module, inputs, angles):
            return tuple(x * torch.linspace(0.5, 1, x.shape[-1]) for x in angles)

        model.rotary_emb.register_forward_hook(skew)
        return model

    expected, model = skewed(make("llama").double())(IDS)[0].detach(), skewed(make("llama"))
    rotation.replace_rotations(model)
    rotations_in(model, expected)
    assert rotations_in(model, expected) == 0


@torch.inference_mode()
def test_a_replay_turns_by_the_new_positions():
    model, positions, x = make("llama"), torch.arange(5)[None], torch.randn(1, 5, 32)
    attention = model.layers[0].self_attn

    def forward():
        return attention(x, model.rotary_emb(x, positions), None)[0]

    expected = attention(x, model.rotary_emb(x, 3 * positions), None)[0]
    rotation.replace_rotations(model)
    forward()
    step = steps.Step(forward, steps.Arena())
    positions *= 3
    assert step.obstacle is None
    torch.testing.assert_close(step.replay(), expected)

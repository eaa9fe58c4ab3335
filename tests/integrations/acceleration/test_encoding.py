"""An encoder's layers run in one go, give what they would have one by one, and can skip padding."""

import concurrent.futures
import gc
import logging
import pickle
import weakref

import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import prune
from transformers.modeling_layers import GradientCheckpointingLayer

import infini
from infini.integrations.acceleration import encoder_calls
from tests.support.acceleration import (
    T5,
    WHISPER,
    assert_close,
    assert_log_is_true,
    compare,
    in_float64,
    make_model,
    make_pair,
    operators_run,
    padding,
    tokens,
)
from tests.support.processes import run_python

RAGGED = "flash_attn_varlen_func"
PADDED = padding(right=(0, 6))
HOLES = torch.tensor([[1, 1, 0, 0, *[1] * 9], [1] * 13])
BERTS = ["bert", "camembert", "distilbert", "electra", "roberta", "xlm-roberta"]
SETTINGS = {"t5": T5, "mt5": T5, "whisper": WHISPER, "vit": {"image_size": 8, "patch_size": 4}}


@pytest.fixture
def runs(monkeypatch):
    """For each call in which the layers have run together, how many tokens they computed."""
    counts, run = [], encoder_calls.run

    def noted(layers, x, *arguments):
        out = run(layers, x, *arguments)
        counts.append(len(x))
        return out

    monkeypatch.setattr(encoder_calls, "run", noted)
    return counts


def encoders(architecture="bert", **changes):
    settings = SETTINGS.get(architecture, {}) | changes
    pair = make_pair(architecture, transformers.AutoModel, **settings)
    if pair[1].config._attn_implementation != "sdpa":
        pytest.skip("in this version of transformers, the model is not on the interface")
    return [model.encoder if model.config.is_encoder_decoder else model for model in pair]


def inputs_of(architecture):
    generator = torch.Generator().manual_seed(2)
    if architecture == "vit":
        return {"pixel_values": torch.randn(2, 3, 8, 8, generator=generator)}
    if architecture == "whisper":
        return {"input_features": torch.randn(2, 8, 20, generator=generator)}
    return {"input_ids": tokens()}


def last_layer(model):
    return [each for each in model.modules() if isinstance(each, GradientCheckpointingLayer)][-1]


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        *((name, {}) for name in (*BERTS, *SETTINGS)),
        ("bert", {"hidden_act": "relu"}),
        ("bert", {"hidden_act": "gelu_new"}),
        ("vit", {"qkv_bias": False, "hidden_act": "silu"}),
        ("t5", {"feed_forward_proj": "relu", "d_kv": 7}),
    ],
)
def test_all_layers_run_together_with_every_residual_fused(architecture, changes, runs):
    counts = compare(*encoders(architecture, **changes), **inputs_of(architecture))
    assert (len(runs), counts["fused_linear"]) == (1, 6)


@pytest.mark.parametrize("architecture", ["bert", "t5"])
@pytest.mark.parametrize(
    "mask",
    [PADDED, padding(left=(3, 0), right=(2, 0)), padding(right=(4, 4)), HOLES, padding((0, 13))],
    ids=["right", "both", "alike", "holes", "empty"],
)
def test_masks(architecture, mask, runs):
    compare(*encoders(architecture), input_ids=tokens(), attention_mask=mask)
    is_one_run_each = mask is not HOLES and mask.any(1).all()
    assert len(runs) == (architecture == "bert" or is_one_run_each)


@pytest.mark.parametrize("architecture", ["bert", "t5"])
def test_a_mask_for_each_query_and_a_causal_call(architecture):
    pair = encoders(architecture)
    causal = torch.ones(2, 1, 13, 13, dtype=torch.bool).tril()
    for keywords in ({"attention_mask": causal}, {"attention_mask": causal.flip(2)}):
        compare(*pair, input_ids=tokens(), **keywords)
    assert_close(*(model(tokens(), is_causal=True)[0] for model in pair))


def _doubled(function):
    def call(*arguments, **keywords):
        out = function(*arguments, **keywords)
        return (2 * out[0], *out[1:]) if isinstance(out, tuple) else 2 * out

    return call


def _negated(_, x, y):
    return (-y[0], *y[1:]) if isinstance(y, tuple) else -y


@pytest.mark.parametrize("architecture", ["bert", "distilbert", "t5", "vit", "whisper"])
@pytest.mark.parametrize("change", ["hook", "forward", "class"])
def test_a_change_of_any_part_between_two_calls_is_seen(architecture, change, runs):
    pair, inputs = encoders(architecture), inputs_of(architecture)
    for name, part in list(last_layer(pair[0]).named_modules()):
        if type(part) is nn.ModuleList:
            continue
        compare(*pair, **inputs)
        assert runs.pop()
        with pytest.MonkeyPatch.context() as patch:
            if change == "class":
                patch.setattr(type(part), "forward", _doubled(type(part).forward))
            for each in (last_layer(model).get_submodule(name) for model in pair):
                if change == "hook":
                    patch.setitem(each._forward_hooks, -1, _negated)
                elif change == "forward":
                    patch.setitem(vars(each), "forward", _doubled(each.forward))
            expected = pair[0](**in_float64(inputs))[0]
            assert (pair[1](**inputs)[0] - expected).norm() < 1e-3 * expected.norm()
        assert not runs, name


def _set(path, name, value):
    return lambda layer: setattr(layer.get_submodule(path), name, value)


@pytest.mark.parametrize(
    ("change", "stays_together"),
    [
        (lambda layer: layer.output.dense.weight.mul_(2), True),
        (
            lambda layer: setattr(layer.output.dense.weight, "data", -layer.output.dense.weight),
            True,
        ),
        (lambda layer: setattr(layer.attention.self, "key", layer.attention.self.value), True),
        (_set("output.dense", "bias", None), True),
        (_set("output.LayerNorm", "eps", 0.5), True),
        (_set("attention.self", "scaling", 0.7), True),
        (_set("attention.self", "attention_head_size", 6), True),
        (_set("attention.self", "is_causal", True), False),
        (_set("intermediate", "intermediate_act_fn", nn.Tanh()), False),
        (_set("intermediate.intermediate_act_fn", "act", torch.tanh), False),
        (_set("", "feed_forward_chunk", lambda x: x.tanh()), False),
        (_set("", "chunk_size_feed_forward", 1), False),
        (lambda layer: setattr(layer.output.dropout.train(), "p", 1.0), False),
        (lambda layer: setattr(layer.attention.self.train().dropout, "p", 1.0), False),
        (lambda layer: prune.l1_unstructured(layer.output.dense, "weight", 0.5), False),
    ],
)
def test_a_change_of_a_weight_or_a_setting_is_seen(change, stays_together, runs):
    pair = encoders()
    compare(*pair, input_ids=tokens())
    for model in pair:
        change(last_layer(model))
    compare(*pair, input_ids=tokens())
    assert len(runs) == 1 + stays_together


def test_removed_layers_and_another_attention_are_seen(runs):
    pair = encoders()
    for change in (
        lambda x: x,
        lambda x: x.encoder.layer.pop(0),
        lambda x: x.set_attn_implementation("eager"),
    ):
        for model in pair:
            change(model)
        compare(*pair, input_ids=tokens())
    assert len(runs) == 2


@pytest.mark.parametrize("architecture", ["bert", "t5", "vit"])
def test_hidden_states_come_from_the_real_layers_and_stop_no_later_call(architecture, runs):
    (stock, ours), inputs = encoders(architecture), inputs_of(architecture)
    for _ in range(2):
        states = (x(**inputs, output_hidden_states=True).hidden_states for x in (ours, stock))
        assert_close(*map(torch.stack, states))
        compare(stock, ours, **inputs)
    assert len(runs) == 2


def test_the_input_is_not_written_and_no_output_is_reused():
    encoder, x = encoders()[1].encoder, torch.randn(2, 13, 48)
    given, first = x.clone(), encoder(x)[0]
    kept = first.clone()
    encoder(-x)
    assert torch.equal(x, given)
    assert torch.equal(first, kept)


def test_threads_may_share_an_encoder(runs):
    stock, ours = encoders()
    batches = [tokens(length=length) for length in range(1, 25)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(torch.no_grad()(ours), batches))
    for batch, result in zip(batches, results, strict=True):
        assert_close(result[0], stock(batch)[0])
    assert len(runs) == len(batches)


@pytest.mark.parametrize("ends", ["call", "states", "accelerate", "restore", "delete"])
def test_a_replaced_weight_is_freed(ends):
    model = encoders()[1]
    model(tokens())
    dense = model.encoder.layer[0].output.dense
    old, dense.weight = weakref.ref(dense.weight), nn.Parameter(dense.weight.clone())
    gc.disable()
    try:
        if ends == "delete":
            del model
        elif ends in ("call", "states"):
            model(tokens(), output_hidden_states=ends == "states")
        else:
            getattr(infini, ends)(model)
        assert old() is None
    finally:
        gc.enable()


def test_whisper_drops_single_layers_in_training():
    pair, features = encoders("whisper", encoder_layerdrop=0.5), torch.randn(2, 8, 20)
    for seed in range(6):
        outputs = []
        for model in pair:
            torch.manual_seed(seed)
            outputs.append(model.train()(features.to(model.dtype))[0])
        assert_close(*outputs)


@pytest.mark.parametrize("name", ["mask", "hidden_states", "module", "query"])
def test_a_keyword_that_collides_gets_the_stock_error(name):
    for model in encoders("t5"):
        with pytest.raises(TypeError, match="multiple values"):
            model(tokens(), **{name: PADDED})


@pytest.mark.parametrize(
    ("architecture", "changes", "is_skipped"),
    [
        ("bert", {}, True),
        ("bert", {"attn_implementation": "eager"}, False),
        ("bert", {"chunk_size_feed_forward": 1}, False),
        ("bert", {"hidden_act": "mish"}, False),
        ("bert", {"hidden_act": "gelu_accurate"}, False),
    ],
)
def test_the_log_says_whether_padding_is_skipped(architecture, changes, is_skipped, caplog):
    model = make_model(architecture, transformers.AutoModel, **changes).train()
    with caplog.at_level(logging.INFO, "infini"):
        infini.accelerate(model, skip_padding=True).eval()
    out, counts = operators_run(model, tokens(), attention_mask=PADDED)
    counts += operators_run(model, tokens())[1]
    assert out[0][PADDED == 0].any() != is_skipped
    assert ("still computes its padding" in caplog.text) != is_skipped
    assert ("BertEncoder" in assert_log_is_true(caplog, set(counts))) == is_skipped


def test_choosing_linear_chooses_its_fused_form():
    code = """
import infini, torch, transformers
from tests.support.acceleration import make_model, operators_run, tokens
torch.set_grad_enabled(False)
model = infini.accelerate(make_model("bert", transformers.AutoModel))
print(operators_run(model, tokens())[1]["fused_linear"])
"""
    chosen = "linear,scaled_dot_product_attention,flash_attn_with_kvcache,layer_norm,gelu"
    assert run_python(code, INFINI_OPS_OPS=chosen)[0].strip() == "6"


def test_t5_in_float16_keeps_its_clamps(runs):
    encoders("t5")[1].half()(tokens())
    assert not runs


@pytest.mark.parametrize("architecture", ["t5", "mt5"])
def test_t5_skips_padding_unless_a_text_has_gaps(architecture, runs):
    stock, ours = encoders(architecture)
    infini.accelerate(ours, skip_padding=True)
    actual, expected = (model(tokens(), attention_mask=PADDED)[0] for model in (ours, stock))
    assert_close(actual, expected * PADDED[..., None])
    compare(stock, ours, input_ids=tokens(), attention_mask=HOLES)
    assert runs == [PADDED.sum()]


def skipping_pair(architecture="bert", **settings):
    stock, ours = make_pair(architecture, transformers.AutoModel, **settings)
    return stock, infini.accelerate(ours, skip_padding=True)


@pytest.mark.parametrize("architecture", BERTS)
def test_skipped_padding_is_zeros_and_changes_no_other_token(architecture):
    stock, ours = skipping_pair(architecture)
    mask = PADDED.clone()
    mask[0, 3] = 0
    actual, counts = operators_run(ours, tokens(), attention_mask=mask)
    expected = stock(tokens(), attention_mask=mask)
    assert_close(actual[0], expected[0] * mask[..., None])
    assert counts[RAGGED] == 2


@pytest.mark.parametrize(
    "prepare",
    [
        lambda model: model.encoder.layer[1].output.register_forward_hook(lambda *_: None),
        lambda model: setattr(model.encoder.layer[0].output, "dropout", torch.nn.Softmax(1)),
        lambda model: model.set_attn_implementation("eager"),
        lambda model: setattr(model.config, "output_hidden_states", True),
        infini.restore,
    ],
)
def test_padding_is_computed_if_anything_could_see_it(prepare):
    pair = skipping_pair()
    for model in pair:
        prepare(model)
    assert not compare(*pair, input_ids=tokens(), attention_mask=PADDED)[RAGGED]


def test_left_padding_and_decoders_are_computed(caplog):
    assert not compare(*skipping_pair(), input_ids=tokens(), attention_mask=padding((0, 2)))[RAGGED]
    assert not caplog.text
    pair = skipping_pair(is_decoder=True)
    assert not compare(*pair, input_ids=tokens(), attention_mask=PADDED)[RAGGED]
    assert "this BertModel still computes its padding" in caplog.text


def test_padding_is_computed_if_the_heads_are_too_wide_for_our_attention():
    pair = skipping_pair(hidden_size=1040, num_attention_heads=1, num_hidden_layers=1)
    assert not compare(*pair, input_ids=tokens(), attention_mask=PADDED)[RAGGED]


def test_skipping_survives_quantising_and_pickling():
    model = make_model("bert", transformers.AutoModel, hidden_size=64, intermediate_size=64)
    infini.accelerate(model, quantize="q8_0", skip_padding=True)
    copied = pickle.loads(pickle.dumps(model))
    actual, counts = operators_run(copied, tokens(), attention_mask=PADDED)
    assert counts == {RAGGED: 2, "quantized_linear": 13, "quantized_embedding": 1, "layer_norm": 5}
    expected = infini.restore(model)(tokens(), attention_mask=PADDED)[0] * PADDED[..., None]
    assert (actual[0] - expected).norm() < 0.03 * expected.norm()


def test_skip_padding_is_a_bool():
    with pytest.raises(TypeError, match="`skip_padding` needs True or False, got 'no'"):
        infini.accelerate(torch.nn.Tanh(), skip_padding="no")

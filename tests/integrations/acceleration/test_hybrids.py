"""Models with recurrent layers compute what the stock ones do, and share their caches with them."""

import copy
import logging
import pickle

import pytest
import torch
import transformers
from transformers.integrations.moe import ExpertsInterface

import infini
from tests.support.acceleration import assert_close, assert_log_is_true, padding, tokens
from tests.support.models import GRANITE_4, QWEN_3_5, QWEN_3_5_MOE, SIZES, USUAL, draw_parameters

_SETTINGS = USUAL | {"qwen3_next": USUAL[QWEN_3_5_MOE]}
_BLOCKS = {"hidden_size": 64, "intermediate_size": 64, "linear_value_head_dim": 16}
BOTH = pytest.mark.parametrize("architecture", [QWEN_3_5, GRANITE_4])
_MIXTURES = [pytest.param(name, marks=pytest.mark.slow) for name in (QWEN_3_5_MOE, "qwen3_next")]
ALL = pytest.mark.parametrize("architecture", [QWEN_3_5, GRANITE_4, *_MIXTURES])


def make_pair(architecture, **changes):
    """The stock model and an accelerated one. transformers' recurrences are float32 in any case."""
    torch.manual_seed(0)
    settings = copy.deepcopy(SIZES | _SETTINGS[architecture] | {"pad_token_id": 0} | changes)
    config = transformers.AutoConfig.for_model(architecture, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    draw_parameters(model.eval(), 0.2)
    return copy.deepcopy(model), infini.accelerate(model)


def recurrences(calls):
    return calls["gated_delta_rule"] + calls["selective_scan"]


@ALL
def test_every_part_runs_on_our_kernels(architecture, caplog):
    with caplog.at_level(logging.INFO, "infini"):
        stock, ours = make_pair(architecture)
    with infini.profile() as profile:
        logits = ours(tokens(), use_cache=False).logits
    assert_close(logits, stock(tokens(), use_cache=False).logits)
    replaced = assert_log_is_true(caplog, {row.operator for row in profile.rows if row.slot == 0})
    leaves = {type(each).__name__ for each in ours.modules() if not [*each.children()]}
    assert all(name.endswith(("Embedding", "Router")) for name in leaves - replaced)


@ALL
def test_a_left_padded_batch_generates_the_same_logits(architecture, calls):
    settings = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    expected, actual = (
        model.generate(tokens(), attention_mask=padding(left=(0, 7)), **settings)
        for model in make_pair(architecture)
    )
    assert_close(torch.stack(actual.logits), torch.stack(expected.logits))
    assert recurrences(calls) == calls["causal_conv1d"] == calls["rms_norm_gated"] == 8


@BOTH
def test_padding_in_a_later_piece_is_masked_as_in_the_stock_model(architecture):
    mask, logits = padding(left=(6, 0), right=(0, 3)), []
    for model in make_pair(architecture, time_step_limit=(0.02, 0.05)):
        cache = model(tokens()[:, :4], attention_mask=mask[:, :4]).cache
        logits.append(model(tokens()[:, 4:], attention_mask=mask, cache=cache).logits)
        logits.append(model(tokens()[:, :1], cache=cache).logits)
    assert_close(torch.cat(logits[2:], 1), torch.cat(logits[:2], 1))


@BOTH
@pytest.mark.parametrize("first", [0, 1], ids=["stock first", "ours first"])
def test_the_stock_model_and_ours_can_take_turns_on_a_cache(architecture, first):
    pair = make_pair(architecture)
    shared, own = (transformers.DynamicCache(config=pair[0].config) for _ in range(2))
    for turn, piece in enumerate(tokens().split([2, 1, 1, 6, 2, 1], dim=1), first):
        assert_close(pair[turn % 2](piece, cache=shared).logits, pair[0](piece, cache=own).logits)
        torch.testing.assert_close(_contents(shared), _contents(own), rtol=1e-4, atol=1e-4)


def _contents(cache):
    layer = cache.layers[0]
    return layer.conv_states, layer.recurrent_states, cache.get_seq_length()


@pytest.mark.slow
@BOTH
@pytest.mark.parametrize(
    ("settings", "is_ours"),
    [
        ({"num_beams": 3, "num_return_sequences": 2}, True),
        ({"cache_implementation": "static", "disable_compile": True}, True),
        ({"prompt_lookup_num_tokens": 3}, False),
    ],
    ids=["beams", "static cache", "drafts"],
)
def test_ways_to_generate(architecture, settings, is_ours, calls):
    prompt = tokens(1, 4).repeat(1, 3)
    stock, ours = (
        x.generate(prompt, max_new_tokens=5, **settings) for x in make_pair(architecture)
    )
    assert torch.equal(ours, stock)
    assert recurrences(calls) == (10 if is_ours else 0)


@BOTH
def test_a_cache_that_was_reset_starts_anew(architecture):
    ours = make_pair(architecture)[1]
    cache = transformers.StaticCache(config=ours.config, max_cache_len=16)
    expected = ours(tokens(), cache=cache).logits
    cache.reset()
    assert torch.equal(ours(tokens(), cache=cache).logits, expected)


@BOTH
def test_gradients_come_from_the_original_code(architecture, calls):
    pair = make_pair(architecture)
    with torch.enable_grad():
        for model in pair:
            model(tokens(), use_cache=False).logits.square().mean().backward()
    assert not recurrences(calls)
    for theirs, ours in zip(*(model.parameters() for model in pair), strict=True):
        assert_close(ours.grad, theirs.grad)


@BOTH
def test_hooks_see_what_they_saw(architecture, calls):
    seen = []
    for model in make_pair(architecture):
        seen.append({})
        for name, module in model.model.layers[0].named_modules():
            if name.endswith(("proj", "proj_qkv", "norm")):
                module.register_forward_hook(lambda _, x, y, n=name: seen[-1].update({n: (x, y)}))
        model(tokens())
    torch.testing.assert_close(*seen, rtol=1e-4, atol=1e-4)
    assert recurrences(calls) == 2


def test_only_transformers_own_experts_are_replaced(monkeypatch, calls):
    monkeypatch.setitem(ExpertsInterface._global_mapping, "doubling", lambda _, x, *routes: 2 * x)
    stock, ours = make_pair(GRANITE_4)
    for theirs, name in (("eager", "auto"), ("doubling", "doubling")):
        stock.config._experts_implementation, ours.config._experts_implementation = theirs, name
        assert_close(ours(tokens()).logits, stock(tokens()).logits)
        assert calls["fused_moe"] == len(ours.model.layers)


@BOTH
def test_pickling_and_restoring(architecture, calls):
    stock, ours = make_pair(architecture)
    copied, expected = pickle.loads(pickle.dumps(ours)), stock(tokens()).logits
    assert_close(copied(tokens()).logits, expected)
    assert recurrences(calls) == 2
    assert torch.equal(infini.restore(copied)(tokens()).logits, expected)


@pytest.mark.slow
@BOTH
def test_bfloat16_is_no_further_from_float32_than_in_the_stock_model(architecture, calls):
    pair = [model.bfloat16() for model in make_pair(architecture, num_local_experts=0)]
    exact, errors = copy.deepcopy(pair[0]).float()(tokens()).logits, []
    for model in pair:
        cache = transformers.DynamicCache(config=model.config)
        pieces = [model(piece, cache=cache).logits for piece in tokens().split([12, 1], dim=1)]
        errors.append((torch.cat(pieces, 1) - exact).norm())
        assert cache.layers[0].recurrent_states[0].dtype is torch.float32
    assert errors[1] <= errors[0]
    assert recurrences(calls) == 4


@pytest.mark.slow
def test_quantised_projections_feed_the_recurrence(calls):
    ours = infini.accelerate(make_pair(QWEN_3_5, **_BLOCKS)[1], quantize="q8_0")
    actual = ours(tokens()).logits
    assert (recurrences(calls), calls["linear"]) == (2, 0)
    expected = infini.restore(ours)(tokens()).logits
    assert (actual - expected).norm() < 0.1 * expected.norm()

"""torch's attention and Transformer layers run on our kernels, and the log says what does."""

import copy
import functools
import logging
import pickle
import re

import pytest
import torch
from torch import nn
from torch.nn import functional

import infini
from tests.support.acceleration import assert_close, assert_log_is_true, make_model, padding, tokens

pytestmark = pytest.mark.filterwarnings("ignore:.*(nested tensor|nested_tensor)")

WIDTH, HEADS, LENGTH = 48, 4, 13
CAUSAL = nn.Transformer.generate_square_subsequent_mask(LENGTH)
RIGHT, LEFT = padding(right=(2, 6)) == 0, padding(left=(0, 7)) == 0
HOLES = torch.tensor([[0, 1, 1, *[0] * 10], [0] * 13]).bool()


def _noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def _hidden(*shape):
    """A mask that leaves every query its first key."""
    return (_noise(*shape) > 0).index_fill(-1, torch.tensor(0), False)


def _random(model):
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.normal_(0, 0.2)
    return model.eval()


def _pair(model):
    return copy.deepcopy(_random(model)).double(), infini.accelerate(model)


def _encoder(kind=nn.TransformerEncoderLayer, **changes):
    layer = kind(WIDTH, HEADS, 70, **{"batch_first": True} | changes)
    return nn.TransformerEncoder(layer, 2, nn.LayerNorm(WIDTH))


def _run_both(pair, *arguments, **keywords):
    """Compares the results, and returns the operators that ran. Shared inputs stay shared."""
    given = (*arguments, *keywords.values())
    doubles = {id(x): x.double() for x in given if torch.is_tensor(x) and x.is_floating_point()}
    expected = pair[0](
        *(doubles.get(id(x), x) for x in arguments),
        **{name: doubles.get(id(x), x) for name, x in keywords.items()},
    )
    with infini.profile() as profile:
        actual = pair[1](*arguments, **keywords)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, check_dtype=False)
    return {row.operator for row in profile.rows if row.slot == 0}


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize(
    "masks",
    [
        {},
        {"src_key_padding_mask": RIGHT},
        {"src_key_padding_mask": LEFT},
        {"src_key_padding_mask": HOLES},
        {"mask": CAUSAL},
        {"mask": CAUSAL.isinf(), "is_causal": True, "src_key_padding_mask": RIGHT},
        {"mask": CAUSAL.clamp(-1e9)},
        {"mask": _hidden(2 * HEADS, LENGTH, LENGTH), "src_key_padding_mask": RIGHT},
    ],
    ids=["none", "right", "left", "holes", "causal", "causal, padded", "finite", "per head"],
)
def test_an_encoder_has_torchs_results_at_every_position(masks, norm_first):
    pair = _pair(_encoder(norm_first=norm_first))
    assert {"linear", "relu", "add"} < _run_both(pair, _noise(2, LENGTH, WIDTH), **masks)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_a_nested_batch_skips_its_padding(mode):
    pair = _pair(_encoder(activation="gelu").requires_grad_(False))
    mask = padding(left=(0, 0, 0), right=(0, 13, 4)) == 0
    with mode():
        ran = _run_both(pair, _noise(3, LENGTH, WIDTH), src_key_padding_mask=mask)
    assert ran == {"linear", "gelu", "add", "layer_norm", "flash_attn_varlen_func"}


@pytest.mark.parametrize("shape", [(LENGTH, 2, WIDTH), (LENGTH, WIDTH)])
def test_tokens_may_come_first(shape):
    pair, mask = _pair(_encoder(batch_first=False)), LEFT if len(shape) == 3 else LEFT[1]
    assert "flash_attn_with_kvcache" in _run_both(pair, _noise(*shape), src_key_padding_mask=mask)


@pytest.mark.parametrize(
    "keywords",
    [{"mask": _noise(LENGTH, LENGTH).clamp(max=0).tril(-1)}, {"mask": CAUSAL.T, "is_causal": True}],
    ids=["biases", "untrue hint"],
)
def test_what_torchs_two_paths_read_differently_is_left_to_torch(keywords):
    assert _run_both(_pair(_encoder()), _noise(2, LENGTH, WIDTH), **keywords) == {"layer_norm"}


def test_a_query_that_sees_no_key_gets_what_torchs_unfused_path_gives():
    stock, ours = _pair(_encoder(dropout=0.0))
    masks = {"mask": CAUSAL.isinf(), "src_key_padding_mask": LEFT}
    assert "add" in _run_both((stock.train(), ours), _noise(2, LENGTH, WIDTH), **masks)


def test_hooks_dropout_and_gradients_work_as_before():
    stock = _random(_encoder())
    ours, x, results = infini.accelerate(copy.deepcopy(stock)), _noise(2, LENGTH, WIDTH), []
    for model in (stock, ours):
        results.append(seen := [])
        with torch.enable_grad():
            model(x).square().sum().backward()
        with model.layers[0].linear1.register_forward_hook(
            lambda _, x, y: results[-1].append(y.values() if y.is_nested else y)
        ):
            seen += model(x), model(x, src_key_padding_mask=RIGHT)
        torch.manual_seed(1)
        seen.append(model.train()(x))
    assert len(seen) == 5
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert_close(*(model.layers[0].self_attn.in_proj_weight.grad for model in (ours, stock)))


def test_a_patch_of_torchs_class_is_obeyed(monkeypatch):
    pair, stock = _pair(_encoder(batch_first=False)), nn.TransformerEncoderLayer._ff_block
    doubled = functools.wraps(stock)(lambda layer, x: 2 * stock(layer, x))
    monkeypatch.setattr(nn.TransformerEncoderLayer, "_ff_block", doubled)
    assert "linear" in _run_both(pair, _noise(LENGTH, 2, WIDTH))


def test_an_encoder_can_be_pickled_and_restored():
    stock, ours = _pair(_encoder())
    x, copied = _noise(2, LENGTH, WIDTH), pickle.loads(pickle.dumps(ours))
    assert "relu" in _run_both((stock, copied), x)
    assert not _run_both((stock, infini.restore(copied)), x)


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize(
    ("settings", "keywords"),
    [
        ({}, {"key_padding_mask": RIGHT, "average_attn_weights": False}),
        ({}, {"attn_mask": CAUSAL[:5], "is_causal": True}),
        ({"bias": False}, {"attn_mask": _noise(5, LENGTH), "key_padding_mask": _noise(2, LENGTH)}),
        ({"kdim": 70, "vdim": 70}, {"attn_mask": _hidden(2 * HEADS, 5, LENGTH)}),
    ],
    ids=["padded", "causal", "biases", "other widths"],
)
def test_attention_over_another_sequence(settings, keywords, need_weights):
    pair = _pair(nn.MultiheadAttention(WIDTH, HEADS, **settings))
    query, key = _noise(5, 2, WIDTH), _noise(LENGTH, 2, settings.get("kdim", WIDTH))
    for value in (key, key.flip(0)):
        ran = _run_both(pair, query, key, value, need_weights=need_weights, **keywords)
        assert len(ran) == (3 if need_weights else 2)


@pytest.mark.parametrize(
    "keywords",
    [
        {"is_causal": True},
        {"attn_mask": CAUSAL[:1]},
        {"attn_mask": CAUSAL.isinf().long()},
        {"key_padding_mask": RIGHT[:1]},
        {"value": _noise(LENGTH, 1, WIDTH)},
        {"value": _noise(LENGTH, 2, WIDTH).double()},
        {"query": _noise(LENGTH, 2, 8)},
        {"mask": None},
    ],
    ids=lambda keywords: next(iter(keywords)),
)
def test_attention_raises_what_torch_raises(keywords):
    stock, x = nn.MultiheadAttention(WIDTH, HEADS).eval(), _noise(LENGTH, 2, WIDTH)
    keywords = {"query": x, "key": x, "value": x} | keywords
    with pytest.raises((AssertionError, RuntimeError, TypeError)) as expected:
        stock(**keywords)
    with pytest.raises(expected.type, match=re.escape(str(expected.value))):
        infini.accelerate(stock)(**keywords)


class _OwnBlock(nn.TransformerEncoderLayer):
    def _ff_block(self, x):
        return 2 * super()._ff_block(x)


class _Wrapping(nn.TransformerEncoderLayer):
    def forward(self, src, **masks):
        return 2 * super().forward(src, **masks)


class _Rewritten(nn.TransformerEncoderLayer):
    def forward(self, src, **masks):
        return self.norm1(src + self._ff_block(self._sa_block(src, None, None)))


_FUSED = {"LayerNorm"}
_UNFUSED = {"LayerNorm", "Linear", "MultiheadAttention", "NonDynamicallyQuantizableLinear"}
_LAYER = {*_UNFUSED, "TransformerEncoderLayer"}


@pytest.mark.parametrize(
    ("make", "inputs", "replaced"),
    [
        (_encoder, 1, _LAYER),
        (lambda: _encoder(activation=nn.ReLU()), 1, {*_LAYER, "ReLU"}),
        (lambda: _encoder(activation=functional.silu), 1, _UNFUSED),
        (lambda: _encoder(activation=nn.GELU("tanh")), 1, _FUSED),
        (lambda: _encoder(_Wrapping), 1, _FUSED),
        (lambda: _encoder(_Rewritten), 1, _UNFUSED),
        (lambda: _encoder(_OwnBlock), 1, _FUSED),
        (lambda: _encoder(_OwnBlock, batch_first=False), 1, _UNFUSED),
        (lambda: nn.Transformer(WIDTH, HEADS, 1, 1, 70, batch_first=True), 2, _LAYER),
        (lambda: nn.MultiheadAttention(WIDTH, HEADS, add_bias_kv=True), 3, set()),
    ],
)
def test_the_log_names_the_modules_whose_kernels_run(make, inputs, replaced, caplog):
    with caplog.at_level(logging.INFO, "infini"):
        pair = _pair(make())
    ran = _run_both(pair, *[_noise(2, LENGTH, WIDTH)] * inputs)
    assert assert_log_is_true(caplog, ran) == replaced


def test_the_log_knows_when_torchs_fused_path_is_off(caplog, monkeypatch):
    monkeypatch.setattr(torch.backends.mha, "_is_fastpath_enabled", False)
    with caplog.at_level(logging.INFO, "infini"):
        pair = _pair(_encoder(_Wrapping))
    assert assert_log_is_true(caplog, _run_both(pair, _noise(2, LENGTH, WIDTH))) == _UNFUSED


def test_the_log_of_a_decoder_is_true(caplog):
    with caplog.at_level(logging.INFO, "infini"):
        model = infini.accelerate(make_model())
    with infini.profile() as profile:
        model(tokens())
    assert "SiLUActivation" in assert_log_is_true(caplog, {row.operator for row in profile.rows})

"""Layers that are given one token run together, and give what they would have given one by one."""

import concurrent.futures
import copy

import pytest
import torch
import transformers
from torch.nn.utils import prune

import infini
from infini.integrations.acceleration import decoding, queueing
from tests.support.acceleration import CACHE, assert_close, make_model, make_pair, padding, tokens

LAYERS, PROMPT = 3, 10
LEFT_PADDED = padding(left=(0, 7))
HOLES = torch.tensor([[1, 1, 0, 0, *[1] * 9], [1] * 13])


@pytest.fixture
def runs(monkeypatch):
    """How many layers each queue has run."""
    counts, run = [], queueing.Queue.run

    def counted(queue):
        out = run(queue)
        counts.append(len(queue._grown))
        return out

    monkeypatch.setattr(queueing.Queue, "run", counted)
    return counts


def _pair(architecture="llama", **changes):
    return make_pair(architecture, **{"num_hidden_layers": LAYERS, **changes})


def _decode(model, mask=None, cache=None):
    """The logits of three single tokens, and then all that the cache holds."""
    cache = transformers.DynamicCache(config=model.config) if cache is None else cache
    logits = []
    for end, piece in enumerate(tokens().split([PROMPT, 1, 1, 1], dim=1), PROMPT):
        seen = None if mask is None else mask[:, :end]
        logits.append(model(piece, attention_mask=seen, **{CACHE: cache}).logits)
    return [*logits[1:], *(each for part in cache.layers for each in (part.keys, part.values))]


def _assert_all_close(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize("mask", [None, LEFT_PADDED, HOLES], ids=["none", "left", "holes"])
@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("mistral", {"sliding_window": None}),
        ("qwen3", {}),
    ],
)
def test_all_layers_run_in_one_queue(architecture, changes, mask, runs):
    stock, ours = _pair(architecture, **changes)
    _assert_all_close(_decode(ours, mask), _decode(stock, mask))
    assert runs == [LAYERS] * 3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_joining_changes_no_bit_and_no_layout(dtype, runs, monkeypatch):
    model = infini.accelerate(make_model().to(dtype))
    joined = _decode(model)
    monkeypatch.setattr(decoding, "_can_wait", lambda layer: False)
    for ours, alone in zip(joined, _decode(model), strict=True):
        assert torch.equal(ours, alone)
        assert ours.stride() == alone.stride()
    assert runs == [2] * 3


def _hook(name):
    return lambda layer: layer.get_submodule(name).register_forward_hook(lambda _, x, y: y * 2)


def _swap_activation(layer):
    layer.mlp.act_fn = torch.nn.Tanh()


class _Wrapper(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, **keywords):
        return self.inner(**keywords)


def _wrap_attention(layer):
    layer.self_attn = _Wrapper(layer.self_attn)


@pytest.mark.parametrize(
    "change",
    [
        *map(_hook, ["mlp", "mlp.act_fn", "mlp.up_proj", "self_attn.v_proj", "input_layernorm"]),
        lambda layer: layer.self_attn.register_forward_hook(lambda _, x, y: (-y[0], None)),
        lambda layer: prune.l1_unstructured(layer.mlp.down_proj, "weight", 0.5),
        _swap_activation,
        _wrap_attention,
    ],
)
def test_an_unusual_layer_runs_by_itself(change, runs):
    stock, ours = _pair()
    for model in (stock, ours):
        change(model.model.layers[1])
    _assert_all_close(_decode(ours), _decode(stock))
    assert runs == [1, 1] * 3


def test_a_hook_on_a_layer_sees_its_real_input_and_output(runs):
    seen = [], []
    for model, notes in zip(_pair(), seen, strict=True):
        model.model.layers[1].register_forward_hook(lambda _, x, y, n=notes: n.extend((x[0], y)))
        _decode(model)
    _assert_all_close(*seen)
    assert not runs


def test_hidden_states_that_are_first_asked_for_with_one_token():
    """transformers then puts its hooks on the layers from within the model's `forward`."""
    states = []
    for model in _pair():
        cache = transformers.DynamicCache(config=model.config)
        model(tokens(), **{CACHE: cache})
        states.append(
            model(tokens(length=1), **{CACHE: cache}, output_hidden_states=True).hidden_states
        )
    _assert_all_close(*states)


def test_a_shallow_copy_of_a_layer_drops_no_other_layer():
    stock, ours = _pair()
    originals = [model.model.layers[1] for model in (stock, ours)]
    stock.model.layers[1], ours.model.layers[1] = map(copy.copy, originals)
    _assert_all_close(_decode(ours), _decode(stock))


def test_a_forward_that_the_model_gets_later_may_work_between_the_layers(monkeypatch):
    def forward(self, input_ids, **keywords):
        x, cache = self.embed_tokens(input_ids), keywords[CACHE]
        angles = self.rotary_emb(x, torch.arange(x.shape[1])[None] + cache.get_seq_length())
        for layer in self.layers:
            x = layer(x, attention_mask=None, position_embeddings=angles, **{CACHE: cache}) / 2
        return transformers.modeling_outputs.BaseModelOutputWithPast(x)

    stock, ours = _pair()
    monkeypatch.setattr(transformers.LlamaModel, "forward", forward)
    _assert_all_close(_decode(ours), _decode(stock))


def test_a_sliding_window_keeps_its_own_cache(runs):
    stock, ours = make_pair("qwen2")
    _assert_all_close(_decode(ours), _decode(stock))
    assert runs == [1] * 3


def test_a_cache_with_its_own_update_is_asked(runs):
    class Halving(transformers.DynamicCache):
        def update(self, keys, values, *arguments, **keywords):
            return super().update(keys, values / 2, *arguments, **keywords)

    stock, ours = (_decode(model, cache=Halving(config=model.config)) for model in _pair())
    _assert_all_close(ours, stock)
    assert not runs


def test_large_caches_are_not_all_held_twice(runs, monkeypatch):
    monkeypatch.setattr(queueing, "_MOST_CACHE_BYTES", 1)
    stock, ours = _pair()
    _assert_all_close(_decode(ours), _decode(stock))
    assert runs == [1] * LAYERS * 3


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_a_refusal_in_a_late_layer_leaves_the_caches_of_earlier_ones_right(runs):
    stock, ours = _pair()
    for model in (stock, ours):
        last = model.model.layers[-1].mlp.down_proj
        last.weight = torch.nn.Parameter(last.weight.to_sparse_csr())
    _assert_all_close(_decode(ours), _decode(stock))
    assert not runs


def test_the_embeddings_that_a_caller_gives_are_not_written(runs):
    _, ours = _pair()
    cache, given = transformers.DynamicCache(config=ours.config), torch.randn(2, 1, 48)
    before = given.clone()
    ours(tokens(), **{CACHE: cache})
    ours(inputs_embeds=given, **{CACHE: cache})
    assert torch.equal(given, before)
    assert runs == [LAYERS]


def test_threads_may_share_a_model():
    stock, ours = _pair()
    expected = _decode(stock)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for actual in pool.map(torch.no_grad()(_decode), [ours] * 16):
            _assert_all_close(actual, expected)

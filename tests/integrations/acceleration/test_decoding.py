"""Layers that are given one token run together, and give what they would have given one by one."""

import concurrent.futures
import copy
import gc
import pickle
import weakref

import pytest
import torch
import transformers
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.utils import prune

import infini
from infini.integrations.acceleration import caches, decoding
from tests.support.acceleration import (
    CACHE,
    EXPERTS,
    assert_close,
    make_model,
    make_pair,
    padding,
    tokens,
)

LAYERS, PROMPT = 3, 10
LEFT_PADDED = padding(left=(0, 7))
HOLES = torch.tensor([[1, 1, 0, 0, *[1] * 9], [1] * 13])
GRANITE = {"residual_multiplier": 0.22, "embedding_multiplier": 3.0, "attention_multiplier": 0.1}
QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 20}


@pytest.fixture
def runs(monkeypatch):
    """For each step in which the layers have run together, the recording that it replayed."""
    recordings, replay = [], decoding._Runner._replay

    def noted(runner, step, *arguments):
        out = replay(runner, step, *arguments)
        recordings.append(step.recording)
        return out

    monkeypatch.setattr(decoding._Runner, "_replay", noted)
    return recordings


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
        ("mistral", {"sliding_window": 5}),
        ("mistral", {"sliding_window": 12}),
        ("qwen3", {}),
        ("granite", GRANITE),
        ("granitemoe", GRANITE | EXPERTS),
        ("mixtral", EXPERTS),
        ("qwen3_moe", QWEN_EXPERTS),
        ("qwen3_moe", QWEN_EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [1]}),
    ],
)
def test_all_layers_run_as_one_recording(architecture, changes, mask, runs):
    stock, ours = _pair(architecture, **changes)
    _assert_all_close(_decode(ours, mask), _decode(stock, mask))
    assert runs == runs[:1] * 3 != []


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_joining_changes_no_bit(dtype, runs, monkeypatch):
    model = infini.accelerate(make_model().to(dtype))
    joined = _decode(model)
    monkeypatch.setattr(decoding.Model, "_may_join", lambda *arguments: False)
    for ours, alone in zip(joined, _decode(model), strict=True):
        assert torch.equal(ours, alone)
    assert len(runs) == 3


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
        lambda layer: setattr(layer.self_attn, "scaling", 0.7),
        lambda layer: setattr(layer.input_layernorm, "variance_epsilon", 0.5),
        lambda layer: layer.register_forward_pre_hook(lambda _, x: (-x[0],)),
        _swap_activation,
        _wrap_attention,
    ],
)
def test_a_change_between_two_tokens_is_seen(change, runs):
    _assert_all_close(*(_decode_with(model, change) for model in _pair()))
    assert len(runs) == 2  # The first, and the one after the change is undone.


@pytest.mark.parametrize(
    "change",
    [
        *map(_hook, ["block_sparse_moe", "block_sparse_moe.experts", "input_layernorm"]),
        _hook("block_sparse_moe.experts.act_fn"),
        lambda layer: layer.block_sparse_moe.router.register_forward_pre_hook(lambda _, x: -x[0]),
        lambda layer: setattr(layer.block_sparse_moe.router, "top_k", 3),
        lambda layer: setattr(layer.block_sparse_moe.experts, "act_fn", torch.nn.Tanh()),
        lambda layer: setattr(layer, "residual_multiplier", 0.5),
        lambda layer: setattr(layer, "residual_multiplier", torch.nn.Parameter(torch.ones(()))),
    ],
)
def test_a_change_of_a_layer_with_experts_is_seen(change, runs):
    pair = _pair("granitemoe", **GRANITE, **EXPERTS, intermediate_size=32)
    _assert_all_close(*(_decode_with(model, change) for model in pair))
    assert len(runs) == 2


def test_router_logits_come_from_the_real_routers(runs):
    found = []
    for model in _pair("mixtral", **EXPERTS):
        cache = {CACHE: transformers.DynamicCache(config=model.config)}
        model(tokens(), **cache)
        found.append(
            model.model(tokens(length=1), **cache, output_router_logits=True).router_logits
        )
    _assert_all_close(*found)
    assert (len(found[1]), runs) == (LAYERS, [])


def test_a_scaled_residual_does_not_overflow_float16(runs):
    model = infini.accelerate(make_model("granite", residual_multiplier=0.01).half())
    model.model.embed_tokens.weight.mul_(5000)
    assert all(each.isfinite().all() for each in _decode(model))
    assert not runs


def _give_other_memory(layer):
    layer.mlp.up_proj.weight.data = -layer.mlp.up_proj.weight.data


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.input_layernorm.weight.mul_(2),
        lambda layer: setattr(layer.mlp.up_proj, "weight", layer.mlp.gate_proj.weight),
        lambda layer: setattr(layer.mlp, "up_proj", layer.mlp.gate_proj),
        _give_other_memory,
    ],
)
def test_other_weights_are_seen_and_still_recorded(change, runs):
    _assert_all_close(*(_decode_with(model, change) for model in _pair()))
    assert len(runs) == (3 if change is _give_other_memory else 4)


def _decode_with(model, change):
    """Changes a layer for the second and third of four tokens."""
    layers, cache = model.model.layers, {CACHE: transformers.DynamicCache(config=model.config)}
    model(tokens(), **cache)
    logits, unchanged = [], copy.deepcopy(layers[1], {id(model.config): model.config})
    for number, piece in enumerate(tokens(length=4).split(1, dim=1)):
        if number == 1:
            change(layers[1])
        if number == 3:
            layers[1] = unchanged
        logits.append(model(piece, **cache).logits)
    return logits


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


def test_the_hooks_that_hidden_states_leave_behind_do_not_stop_the_recording(runs):
    results = []
    for model in _pair():
        model(tokens(), output_hidden_states=True)
        cache = {CACHE: transformers.DynamicCache(config=model.config)}
        results.append(_decode(model, cache=cache[CACHE]))
        results[-1] += model(tokens(length=1), **cache, output_hidden_states=True).hidden_states
        model.model.layers[1].register_forward_hook(lambda _, x, y: -y)
        results[-1].append(model(tokens(length=1), **cache).logits)
    _assert_all_close(*results)
    assert len(runs) == 3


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


def test_layers_with_and_without_a_window_run_one_by_one(runs):
    stock, ours = make_pair("qwen2")
    _assert_all_close(_decode(ours), _decode(stock))
    assert not runs


def test_a_window_that_only_the_mask_keeps(runs):
    stock, ours = (_decode(model, cache=transformers.DynamicCache()) for model in _pair("mistral"))
    _assert_all_close(ours, stock)
    assert len(runs) == 3


def test_a_cache_with_its_own_update_is_asked(runs):
    class Halving(transformers.DynamicCache):
        def update(self, keys, values, *arguments, **keywords):
            return super().update(keys, values / 2, *arguments, **keywords)

    stock, ours = (_decode(model, cache=Halving(config=model.config)) for model in _pair())
    _assert_all_close(ours, stock)
    assert not runs


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("llama", {}),
        ("gemma", {}),
        ("mistral", {"sliding_window": 14}),
        ("gemma3_text", {"sliding_window": 14, "num_hidden_layers": 2}),
    ],
)
def test_the_cache_grows_in_place(architecture, changes, monkeypatch):
    monkeypatch.setattr(caches, "_STEP", 2)
    monkeypatch.setattr(caches, "_SMALL_BYTES", 1)
    ids, results, places = tokens(length=30), [], []
    for model in _pair(architecture, **changes):
        cache, logits, places = transformers.DynamicCache(config=model.config), [], []
        for piece in ids.split([10, *[1] * 8, 3, *[1] * 9], dim=1):
            logits.append(model(piece, **{CACHE: cache}).logits)
            places.append(cache.layers[0].keys)
        results.append([*logits, *places, cache.layers[-1].values])
    _assert_all_close(*results)
    assert 2 < len({keys.untyped_storage().data_ptr() for keys in places}) <= 5


def _reorder(cache):
    cache.reorder_cache(torch.tensor([1, 1]))


@pytest.mark.parametrize("is_watched", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda cache: cache.crop(-2),
        _reorder,
        lambda cache: cache.layers[1].values.mul_(2),
    ],
)
def test_a_cache_may_be_changed_and_what_it_gave_out_stays_as_it_was(change, is_watched, runs):
    results = []
    for model in _pair():
        cache, seen = transformers.DynamicCache(config=model.config), []
        _decode(model, cache=cache)
        for piece in tokens(length=2).split(1, dim=1):
            seen += [cache.layers[0].keys[:, :, -1]] if is_watched else []
            change(cache)
            seen.append(model(piece, **{CACHE: cache}).logits)
        results.append(seen)
    _assert_all_close(*results)
    assert len(runs) == 5
    assert is_watched or len(set(runs)) == 1


def test_a_cache_that_was_sent_to_another_process_may_be_reordered():
    logits = []
    for model in _pair():
        cache = transformers.DynamicCache(config=model.config)
        _decode(model, cache=cache)
        cache.layers[0].values.share_memory_()
        _reorder(cache)
        logits.append([model(tokens(length=1), **{CACHE: cache}).logits for _ in range(2)])
    _assert_all_close(*logits)


def test_pickled_keys_do_not_take_the_values_along():
    model = _pair()[1]
    keys = _decode(model)[3]
    capacity = keys.stride(0) // keys.shape[3]
    assert len(pickle.dumps(keys)) < 1.1 * keys[:, :, 0].nbytes * capacity


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda cache: pickle.loads(pickle.dumps(cache)),
        lambda cache: transformers.Cache(layers=list(map(copy.copy, cache.layers))),
    ],
)
def test_two_copies_of_a_cache_go_on_apart(duplicate):
    results = []
    for model in _pair():
        cache = transformers.DynamicCache(config=model.config)
        with torch.inference_mode():
            _decode(model, cache=cache)
        both = [cache, duplicate(cache)] * 2
        pieces = zip(tokens(length=4).split(1, dim=1), both, strict=True)
        results.append([model(piece, **{CACHE: each}).logits for piece, each in pieces])
    _assert_all_close(*results)
    assert b"infini" not in pickle.dumps(cache)


@pytest.mark.parametrize("settings", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 2}])
def test_beams_and_drafts_keep_one_recording(settings, runs):
    ids = tokens(1, 4).repeat(1, 2)
    stock, ours = (model.generate(ids, max_new_tokens=8, **settings) for model in _pair())
    assert torch.equal(ours, stock)
    assert len(set(runs)) == 1


@pytest.mark.parametrize("settings", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 2}])
def test_beams_and_drafts_go_beyond_a_window(settings):
    ids = tokens(1, 2).repeat(1, 2)
    stock, ours = (model.generate(ids, max_new_tokens=8, **settings) for model in _pair("mistral"))
    assert torch.equal(ours, stock)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: infini.accelerate(model, quantize="q8_0"),
        lambda model: model.double()(tokens()),
    ],
)
def test_an_idle_cache_does_not_keep_old_weights_alive(change):
    model = _pair(hidden_size=64)[1]
    cache = transformers.DynamicCache(config=model.config)
    _decode(model, cache=cache)
    storage = StorageWeakRef(model.model.layers[0].mlp.up_proj.weight.untyped_storage())
    change(model)
    assert storage.expired()


@pytest.mark.parametrize("first", ["cache", "model"])
def test_a_cache_and_a_model_do_not_keep_each_other_alive(first):
    model = _pair()[1]
    cache = transformers.DynamicCache(config=model.config)
    _decode(model, cache=cache)
    weight = weakref.ref(model.model.layers[0].mlp.up_proj.weight)
    room = weakref.ref(caches._ROOMS[cache.layers[0]])
    gc.disable()
    try:
        if first == "cache":
            del cache
        else:
            del model
        assert (room() is None, weight() is None) == (first == "cache", first == "model")
    finally:
        gc.enable()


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
    assert len(runs) == 1


def test_threads_may_share_a_model():
    stock, ours = _pair()
    expected = _decode(stock)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for actual in pool.map(torch.no_grad()(_decode), [ours] * 16):
            _assert_all_close(actual, expected)

"""Other code may patch, inspect and wrap an accelerated model as it would a stock one."""

import copy
import functools
import inspect
import logging
import types
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from transformers.models.cohere import modeling_cohere
from transformers.models.gemma import modeling_gemma
from transformers.models.llama import modeling_llama

import infini
from infini.integrations.acceleration import originals
from tests.support.acceleration import CACHE, assert_close, make_model, operators_run, tokens


def _negated(function):
    """It copies the function's name and module, as careful patches do."""

    @functools.wraps(function, updated=())
    def negated(*arguments, **keywords):
        result = function(*arguments, **keywords)
        return (-result[0], *result[1:]) if type(result) is tuple else -result

    return negated


def _logits(model):
    """Of a prompt, and then of two single tokens."""
    cache = {CACHE: transformers.DynamicCache(config=model.config)}
    return torch.cat([model(piece, **cache).logits for piece in tokens().split([11, 1, 1], 1)], 1)


def _own_interface(shared):
    own = transformers.AttentionInterface()
    own["sdpa"] = _negated(shared["sdpa"])
    return own


_ROTATION = "apply_rotary_pos_emb"
PATCHES = {
    "rotation": ("llama", modeling_llama, _ROTATION, _negated),
    "mock": ("llama", modeling_llama, _ROTATION, lambda f: mock.Mock(side_effect=_negated(f))),
    "Cohere's": ("llama", modeling_llama, _ROTATION, lambda _: vars(modeling_cohere)[_ROTATION]),
    "its helper": ("llama", modeling_llama, "rotate_half", lambda _: torch.neg),
    "F.linear": ("llama", functional, "linear", _negated),
    "F.silu": ("llama", functional, "silu", _negated),
    "F.sdpa": ("llama", functional, "scaled_dot_product_attention", _negated),
    "__call__": ("llama", modeling_llama.LlamaMLP, "__call__", _negated),
    "_call_impl": ("llama", modeling_llama.LlamaMLP, "_call_impl", _negated),
    "Llama's own interface": ("llama", modeling_llama, "ALL_ATTENTION_FUNCTIONS", _own_interface),
    "GPT-2's own interface": (
        "gpt2",
        transformers.models.gpt2.modeling_gpt2,
        "ALL_ATTENTION_FUNCTIONS",
        _own_interface,
    ),
    "the cache": ("llama", transformers.DynamicLayer, "update", _negated),
    "Linear": ("llama", nn.Linear, "forward", _negated),
    "Gemma's norm's method": ("gemma", modeling_gemma.GemmaRMSNorm, "_norm", _negated),
    "Gemma 2's eager": (
        "gemma2",
        transformers.models.gemma2.modeling_gemma2,
        "eager_attention_forward",
        _negated,
    ),
    **{
        part: ("llama", getattr(modeling_llama, f"Llama{part}"), "forward", _negated)
        for part in ("RMSNorm", "MLP", "Attention", "DecoderLayer")
    },
}


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("patch", PATCHES)
def test_a_patch_is_honoured(patch, when, monkeypatch):
    architecture, owner, name, change = PATCHES[patch]
    stock = make_model(architecture)
    ours, unpatched = copy.deepcopy(stock), _logits(stock.double())
    if when == "after":
        _logits(infini.accelerate(ours))
    monkeypatch.setattr(owner, name, change(getattr(owner, name)))
    if when == "before":
        infini.accelerate(ours)
    expected = _logits(stock)
    assert (expected - unpatched).abs().max() > 0.01
    assert_close(_logits(ours), expected)
    monkeypatch.undo()
    assert_close(_logits(ours), unpatched)


def test_our_kernels_return_when_a_patch_is_undone(calls):
    model = infini.accelerate(make_model())
    with mock.patch.object(modeling_llama, "rotate_half", torch.neg):
        model(tokens())
    assert (calls["rotary_embedding"], calls["linear"]) == (0, 15)
    model(tokens())
    assert calls["rotary_embedding"] == 2


def test_the_log_names_a_patch(monkeypatch, caplog):
    norm = modeling_llama.LlamaRMSNorm
    monkeypatch.setattr(norm, "forward", _negated(norm.forward))
    monkeypatch.setattr(functional, "linear", _negated(functional.linear))
    with caplog.at_level(logging.INFO, "infini"):
        infini.accelerate(make_model())
    assert "other code has replaced functional.linear" in caplog.text
    assert "other code has replaced LlamaRMSNorm.forward" in caplog.text


def test_a_method_of_one_module_and_a_class_that_is_swapped_later():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    stock = make_model("gemma")
    ours = infini.accelerate(copy.deepcopy(stock))
    for model in (stock.double(), ours):
        model.model.layers[0].input_layernorm._norm = torch.tanh
        model.model.layers[1].mlp.up_proj.__class__ = Doubled
    assert_close(_logits(ours), _logits(stock))


@pytest.mark.parametrize("name", ["gelu", "gelu_python", "gelu_pytorch_tanh", "gelu_python_tanh"])
def test_the_function_that_a_gelu_module_holds(name, calls):
    module, x = transformers.activations.ACT2FN[name], torch.randn(8)
    expected = module(x)
    assert_close(infini.accelerate(module)(x), expected)
    module.act = torch.tanh
    assert_close(module(x), x.tanh())
    assert calls == {"gelu": 1}


def test_a_forward_that_is_patched_later_still_sees_sdpa():
    name = infini.accelerate(make_model()).model.layers[0].self_attn.config._attn_implementation
    assert name in ("sdpa", "flex_attention")
    assert (name != "sdpa", name == "eager") == (False, False)


def test_a_compiled_model_honours_a_patch(monkeypatch):
    layer, x = infini.accelerate(nn.Linear(8, 5)), torch.randn(3, 8)
    torch.compiler.reset()
    compiled = torch.compile(lambda x: layer(x), fullgraph=True, backend="eager")
    before = compiled(x)
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: x @ self.weight.T)
    assert_close(compiled(x), before - layer.bias)


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gemma3_text", "gpt2", "bert"])
def test_nothing_in_a_stock_model_is_taken_for_a_patch(architecture):
    for module in infini.accelerate(make_model(architecture)).modules():
        assert "forward" not in vars(module) or not originals.objection(module)


def test_forward_looks_like_the_bound_method():
    stock = make_model()
    ours = infini.accelerate(copy.deepcopy(stock))
    names = (*functools.WRAPPER_ASSIGNMENTS, "__defaults__", "__code__")
    for theirs, module in zip(stock.modules(), ours.modules(), strict=True):
        assert module.forward.__self__ is module
        assert inspect.getsource(module.forward) == inspect.getsource(theirs.forward)
        assert inspect.signature(module.forward) == inspect.signature(theirs.forward)
        unbound = (inspect.signature(each.forward.__func__) for each in (module, theirs))
        assert next(unbound) == next(unbound)
        wrapper = functools.wraps(module.forward)(lambda: None)
        assert inspect.signature(wrapper) == inspect.signature(theirs.forward)
        for name in names:
            assert getattr(module.forward, name) == getattr(theirs.forward, name)
        assert wrapper.__qualname__ == theirs.forward.__qualname__


def test_a_wrapper_of_the_function_behind_forward_stays_accelerated(calls):
    layer, x = infini.accelerate(nn.Linear(8, 5)), torch.randn(3, 8)
    layer.forward = types.MethodType(_negated(layer.forward.__func__), layer)
    for _ in range(2):
        assert_close(layer(x), -(x @ layer.weight.T + layer.bias))
        infini.restore(layer)
    assert calls == {"linear": 1}


def test_hugging_faces_accelerate_prepares_and_unwraps_a_model(calls):
    hugging_face = pytest.importorskip("accelerate")
    stock = make_model(loader=transformers.AutoModel)
    ours = infini.accelerate(copy.deepcopy(stock))
    try:
        accelerator = hugging_face.Accelerator(cpu=True, mixed_precision="bf16")
        prepared = accelerator.prepare_model(ours)
        assert prepared(tokens())[0].dtype is torch.float32
        assert calls["linear"] == 14
        unwrapped = accelerator.unwrap_model(prepared, keep_fp32_wrapper=False)
    finally:
        hugging_face.state.AcceleratorState._reset_state(reset_partial_state=True)
    assert_close(unwrapped(tokens())[0], stock(tokens())[0])
    assert calls["linear"] == 28


@pytest.mark.parametrize("is_accelerated_first", [False, True])
def test_a_lora_adapter_is_applied_disabled_and_merged(is_accelerated_first):
    peft = pytest.importorskip("peft")

    def decode(model):
        settings = {"output_logits": True, "return_dict_in_generate": True}
        return torch.stack(model.generate(tokens(), max_new_tokens=3, **settings).logits)

    results = []
    for prepare in (nn.Module.double, infini.accelerate):
        model = make_model()
        if is_accelerated_first and prepare is infini.accelerate:
            prepare(model)
        config = peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
        model = peft.get_peft_model(model, config).eval()
        if not (is_accelerated_first and prepare is infini.accelerate):
            prepare(model)
        adapted, ran = operators_run(decode, model)
        with model.disable_adapter():
            plain = decode(model)
        merged, ran_merged = operators_run(decode, model.merge_and_unload())
        results.append(torch.stack([adapted, plain, merged]))
    assert_close(*results)
    assert not torch.allclose(adapted, plain, atol=0.01)
    assert ran["linear"]
    assert ran_merged["paged_attention"]

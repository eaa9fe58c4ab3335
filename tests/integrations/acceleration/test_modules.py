"""An accelerated model stays an ordinary torch module."""

import copy
import gc
import logging
import pickle
import weakref

import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.flop_counter import FlopCounterMode

import infini
from infini import ops
from infini.core.errors import Refusal
from infini.dispatch.planner import Planner
from infini.integrations.acceleration import originals
from tests.support.acceleration import (
    assert_close,
    assert_same_output,
    make_model,
    make_pair,
    tokens,
)
from tests.support.processes import WITHOUT_TORCH, run_python


def linear_pair():
    torch.manual_seed(0)
    stock = nn.Linear(8, 5)
    return stock, infini.accelerate(copy.deepcopy(stock)), torch.randn(3, 8)


@pytest.mark.parametrize(
    ("make", "operator"),
    [
        (lambda: nn.Linear(8, 5), "linear"),
        (lambda: nn.Linear(8, 5, bias=False), "linear"),
        (lambda: nn.LazyLinear(5), "linear"),
        (lambda: parametrizations.weight_norm(nn.Linear(8, 5)), "linear"),
        (lambda: prune.l1_unstructured(nn.Linear(8, 5), "weight", 0.5), "linear"),
        (lambda: nn.LayerNorm(8, eps=0.5), "layer_norm"),
        (lambda: nn.LayerNorm(8, elementwise_affine=False), "layer_norm"),
        (lambda: nn.LayerNorm((3, 8)), None),
        (lambda: nn.RMSNorm(8), "rms_norm"),
        (lambda: nn.RMSNorm(8, elementwise_affine=False), None),
        (lambda: nn.Conv1d(3, 6, 3, stride=2, padding=1), "conv1d"),
        (lambda: nn.Conv1d(3, 6, 3, padding="same", dilation=2, groups=3, bias=False), "conv1d"),
        (lambda: nn.Conv1d(3, 6, 3, padding=1, padding_mode="reflect"), None),
        (nn.GELU, "gelu"),
        (lambda: nn.GELU("tanh"), "gelu"),
        (nn.SiLU, "silu"),
        (lambda: nn.SiLU(inplace=True), None),
    ],
)
def test_torch_layers(make, operator, calls):
    torch.manual_seed(0)
    layer, x = make(), 3 * torch.randn(2, 3, 8)
    expected = layer(x.clone())
    assert_close(infini.accelerate(layer)(x), expected)
    assert list(calls) == ([operator] if operator else [])


def test_restore_leaves_no_trace(calls):
    model = make_model()
    before = [dict(vars(module)) for module in model.modules()]
    assert infini.restore(infini.accelerate(infini.accelerate(model))) is model
    for module, state in zip(model.modules(), before, strict=True):
        assert vars(module).keys() == state.keys()
        assert all(vars(module)[name] is value for name, value in state.items())
    model(tokens())
    assert not calls


def test_restore_reaches_a_forward_that_was_wrapped_since(calls):
    stock, ours, x = linear_pair()
    inner = ours.forward
    ours.forward = lambda x: inner(x) + 1
    assert_close(infini.restore(ours)(x), stock(x) + 1)
    assert not calls


def test_it_works_beneath_the_wrappers_of_a_device_map(tmp_path, calls):
    hugging_face = pytest.importorskip("accelerate")
    stock, ours = make_model().double(), make_model()
    infini.accelerate(hugging_face.disk_offload(ours, tmp_path, torch.device("cpu")))
    assert_same_output(stock, ours, tokens())
    assert (calls["linear"], calls["rotary_embedding"]) == (15, 2)
    assert_same_output(stock, infini.restore(ours), tokens())
    assert calls["linear"] == 15


def test_a_model_with_the_same_config_is_untouched(calls):
    model = make_model()
    other = type(model)(model.config)
    infini.accelerate(model)
    other(tokens())
    assert not calls
    assert other.config._attn_implementation == "sdpa"


def test_weights_are_neither_copied_nor_untied_nor_kept_alive():
    model = make_model(tie_word_embeddings=True)
    places = {name: tensor.data_ptr() for name, tensor in model.state_dict().items()}
    infini.accelerate(model)(tokens())
    assert {name: tensor.data_ptr() for name, tensor in model.state_dict().items()} == places
    assert model.lm_head.weight is model.model.embed_tokens.weight
    weights = [weakref.ref(parameter) for parameter in model.parameters()]
    gc.disable()
    try:
        del model
        assert all(weight() is None for weight in weights)
    finally:
        gc.enable()


def test_save_pretrained_writes_the_same_files(tmp_path):
    model = make_model(tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "stock")
    infini.accelerate(model).save_pretrained(tmp_path / "ours")
    stock, ours = (
        {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()}
        for name in ("stock", "ours")
    )
    assert ours == stock


@pytest.mark.parametrize("architecture", ["llama", "gemma"])
def test_later_changes_are_seen(architecture):
    pair = make_pair(architecture)
    changes = [
        lambda layer: layer.input_layernorm.weight.mul_(2),
        lambda layer: layer.self_attn.q_proj.weight.data.neg_(),
        lambda layer: setattr(
            layer.mlp.up_proj, "weight", nn.Parameter(layer.mlp.gate_proj.weight)
        ),
        lambda layer: setattr(layer.self_attn, "scaling", 0.7),
        lambda layer: setattr(layer.mlp, "act_fn", nn.Tanh()),
        lambda layer: setattr(layer.self_attn, "k_proj", nn.Sequential(layer.self_attn.k_proj)),
        lambda layer: layer.load_state_dict({k: v / 2 for k, v in layer.state_dict().items()}),
    ]
    for change in changes:
        for model in pair:
            change(model.model.layers[1])
        assert_same_output(*pair, tokens())


def test_to_changes_the_dtype_and_the_device(calls):
    stock, ours = make_pair()
    logits, expected = ours.to(torch.bfloat16)(tokens()).logits, stock(tokens()).logits
    assert logits.dtype == torch.bfloat16
    assert (logits - expected).norm() < 0.05 * expected.norm()
    assert calls["linear"] == 15
    assert ours.to("meta").model.layers[0].mlp(torch.ones(48, device="meta").bfloat16()).is_meta
    assert calls["linear"] == 15


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_a_device_without_autocast_while_another_has_it_on(architecture):
    stock, ours = make_pair(architecture)
    ids, mask = tokens().to("meta"), torch.ones(2, 1, 13, 13, dtype=torch.bool, device="meta")
    with torch.autocast("cpu", torch.bfloat16):
        actual, expected = (m.to("meta")(ids, attention_mask=mask).logits for m in (ours, stock))
    assert (actual.device, actual.shape) == (expected.device, expected.shape)


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text"])
def test_a_hook_on_any_one_module_sees_and_changes_the_same_values(architecture):
    pair = make_pair(architecture)
    for name, _ in pair[0].model.layers[0].named_modules():
        seen = []

        def hook(module, inputs, output, seen=seen):
            seen.append(output[0] if isinstance(output, tuple) else output)
            return None if isinstance(output, tuple) else 2 * output

        modules = [model.model.layers[0].get_submodule(name) for model in pair]
        with modules[0].register_forward_hook(hook), modules[1].register_forward_hook(hook):
            assert_same_output(*pair, tokens())
        assert len(seen) == 2
        assert_close(*seen)


def test_pre_hooks_and_global_hooks_run():
    stock, ours = make_pair()
    for model in (stock, ours):
        model.model.layers[0].mlp.up_proj.register_forward_pre_hook(lambda _, x: (-x[0],))
    assert_same_output(stock, ours, tokens())
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(type(m))):
        stock(tokens())
        count = len(seen)
        ours(tokens())
    assert seen[count:] == seen[:count]


def test_what_is_replaced_and_left_is_logged(caplog, calls):
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    class Renamed(nn.Linear):
        pass

    patched = nn.Linear(8, 8)
    patched.forward = torch.neg
    model = nn.Sequential(Doubled(8, 8), Renamed(8, 8), patched, nn.Tanh(), nn.Tanh())
    x = torch.randn(3, 8)
    expected = model(x)
    with caplog.at_level(logging.INFO, "infini"):
        assert_close(infini.accelerate(model)(x), expected)
    assert calls == {"linear": 1}
    third = " (33.3% of the weights)"
    assert caplog.messages == [
        "accelerate: replaced 1 Renamed: linear",
        "accelerate: left 1 Doubled: it is a subclass of Linear with its own forward" + third,
        "accelerate: left 1 Linear: other code has replaced its forward" + third,
        "accelerate: left 2 Tanh: it is not recognised",
    ]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: make_model("bloom"), "left 2 BloomAttention: its attention is not recognised"),
        (lambda: make_model("gpt2", attn_implementation="eager"), "is eager, not sdpa"),
        (nn.Tanh, "nothing in this Tanh was replaced"),
        (lambda: nn.Linear(2, 2, device="meta"), "layers on meta run as before"),
    ],
)
def test_reasons_for_no_gain_are_logged(make, message, caplog):
    with caplog.at_level(logging.INFO, "infini"):
        infini.accelerate(make())
    assert message in caplog.text


def test_a_version_of_transformers_that_gives_its_cache_positions_is_left(monkeypatch, caplog):
    def forward(self, hidden_states, past_key_values=None, cache_position=None): ...

    kind = transformers.models.llama.modeling_llama.LlamaDecoderLayer
    forward.__module__ = kind.__module__
    monkeypatch.setattr(kind, "forward", forward)
    monkeypatch.setattr(originals, "objection", lambda module: None)
    with caplog.at_level(logging.INFO, "infini"):
        infini.accelerate(make_model())
    assert "left 2 LlamaDecoderLayer: its signature in this version of" in caplog.text


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_gradients_come_from_the_original_path(calls):
    stock = make_model()
    ours = infini.accelerate(copy.deepcopy(stock))
    with torch.enable_grad():
        for model in (stock, ours):
            model.train().gradient_checkpointing_enable()
            model(tokens(), labels=tokens(), use_cache=False).loss.backward()
    assert not calls
    for expected, actual in zip(stock.parameters(), ours.parameters(), strict=True):
        assert torch.equal(actual.grad, expected.grad)


def test_frozen_layers_are_accelerated_until_a_gradient_passes_through(calls):
    pair = make_pair()
    with torch.enable_grad():
        for model in pair:
            model.requires_grad_(False).model.layers[1].self_attn.v_proj.requires_grad_()
            model(tokens()).logits.square().mean().backward()
    assert calls["linear"] == 7 + 2
    assert_close(*(model.model.layers[1].self_attn.v_proj.weight.grad for model in pair))


def test_a_computed_weight_gets_its_gradient():
    _, ours, x = linear_pair()
    del ours.requires_grad_(False).weight
    ours.weight = torch.ones(5, 8, requires_grad=True)
    with torch.enable_grad():
        ours(x).sum().backward()
    assert_close(ours.weight.grad, x.sum(0).expand(5, 8))


def test_autocast_gives_the_same_dtypes(calls):
    exact, ours = make_pair()
    stock = make_model()
    expected = exact(tokens()).logits
    with torch.autocast("cpu", torch.bfloat16):
        rough, actual = (model(tokens(), output_hidden_states=True) for model in (stock, ours))
        assert exact.lm_head(torch.ones(48).double()).dtype == torch.float64
    assert actual.logits.dtype == rough.logits.dtype == torch.bfloat16
    assert actual.hidden_states[-1].dtype == rough.hidden_states[-1].dtype
    assert (actual.logits - expected).norm() <= (rough.logits - expected).norm()
    assert calls == {"linear": 15}


def _tangent(layer, x):
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, x + 1)
        return torch.autograd.forward_ad.unpack_dual(layer(dual)).tangent


def _flops(layer, x):
    with FlopCounterMode(display=False) as counter:
        layer(x)
    return torch.tensor(counter.get_total_flops())


def _under_a_function_mode(layer, x):
    class Negated(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **keywords or {})
            return -result if function is nn.functional.linear else result

    with Negated():
        return layer(x)


class _Tagged(torch.Tensor):
    pass


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "use",
    [
        pytest.param(lambda layer, x: torch.vmap(layer)(x), id="vmap"),
        pytest.param(lambda layer, x: torch.jit.trace(layer, x)(x + 1), id="trace"),
        pytest.param(lambda layer, x: torch.export.export(layer, (x,)).module()(-x), id="export"),
        pytest.param(lambda layer, x: torch.fx.symbolic_trace(layer)(x), id="fx"),
        pytest.param(lambda layer, x: layer(x.as_subclass(_Tagged)), id="subclass"),
        pytest.param(lambda layer, x: layer(x.to_sparse()), id="sparse"),
        pytest.param(lambda layer, x: layer(torch.nested.nested_tensor([x]))[0], id="nested"),
        pytest.param(lambda layer, x: layer(input=x), id="keyword"),
        pytest.param(lambda layer, x: layer(x[:0]), id="empty"),
        pytest.param(lambda layer, x: layer(torch._neg_view(x)), id="negated"),
        _tangent,
        _flops,
        _under_a_function_mode,
    ],
)
def test_other_uses_of_a_layer(use):
    stock, ours, x = linear_pair()
    expected, actual = use(stock, x), use(ours, x)
    assert type(actual) is type(expected)
    assert_close(actual, expected)


def test_a_default_device_does_not_turn_it_off(calls):
    stock, ours, x = linear_pair()
    with torch.device("meta"):
        assert_close(ours(x), stock(x))
    assert calls["linear"] == 1


def test_an_activation_keeps_the_memory_format():
    x = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    assert infini.accelerate(nn.GELU())(x).stride() == x.stride()


@pytest.mark.parametrize("x", [torch.ones(3, 7), torch.ones(3, 8).double(), torch.tensor(1.0), 3])
def test_bad_input_gets_the_original_error(x):
    errors = []
    for layer in linear_pair()[:2]:
        with pytest.raises((RuntimeError, TypeError)) as error:
            layer(x)
        errors.append((error.type, str(error.value)))
    assert errors[0] == errors[1]


@pytest.mark.parametrize("kind", [TypeError, ValueError, NotImplementedError])
def test_a_fault_in_a_planner_is_not_taken_for_a_refusal(kind, monkeypatch):
    def choose(planner, call):
        raise kind("a fault")

    monkeypatch.setattr(Planner, "choose", choose)
    with pytest.raises(kind, match="a fault"):
        infini.accelerate(nn.Linear(131, 3))(torch.ones(7, 1, 131))


@pytest.mark.parametrize(
    ("kind", "call"),
    [
        (TypeError, lambda x: ops.silu(x.long())),
        (TypeError, lambda x: ops.silu(x.to_sparse())),
        (ValueError, lambda x: ops.linear(x, x.T)),
        (IndexError, lambda x: ops.embedding(torch.tensor([2]), x)),
        (NotImplementedError, lambda x: ops.add(x.cfloat(), x.cfloat(), implementation_index=0)),
    ],
)
def test_a_refusal_is_of_the_released_type_and_can_be_pickled(kind, call):
    with pytest.raises(kind) as raised:
        call(torch.ones(2, 3))
    assert isinstance(raised.value, Refusal)
    raised.value.request = 7
    loaded = pickle.loads(pickle.dumps(raised.value))
    assert (type(loaded), loaded.args, loaded.request) == (kind, raised.value.args, 7)


@pytest.mark.parametrize("function", [infini.accelerate, infini.restore])
def test_only_a_module_is_accepted(function):
    with pytest.raises(TypeError, match=r"`model` needs a torch\.nn\.Module, got str"):
        function("gpt2")


def test_without_torch_the_error_names_the_extra():
    _, errors = run_python(WITHOUT_TORCH + "import infini; infini.accelerate(None)", status=1)
    assert 'pip install ".[torch]"' in errors


def test_it_needs_neither_transformers_nor_every_operator():
    code = """
        import logging, sys, infini
        assert "torch" not in sys.modules
        import torch
        logging.basicConfig(level="INFO")
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.GELU())
        infini.accelerate(model.requires_grad_(False))(torch.ones(2))
        assert "transformers" not in sys.modules
    """
    _, errors = run_python(code, INFINI_OPS_OPS="linear", INFINI_OPS_TRACE_CALLS=1)
    assert "left 1 GELU: INFINI_OPS_OPS leaves out gelu" in errors
    assert '"Linear"' in errors

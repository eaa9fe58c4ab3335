"""Copies and pickles of accelerated models are accelerated, and outlive our internal names."""

import copy
import functools
import gc
import gzip
import io
import pickle
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

import infini
from infini.integrations.acceleration import batching, catalogue, replacement
from tests.support.acceleration import (
    DECODERS,
    assert_close,
    assert_same_output,
    make_model,
    make_pair,
    tokens,
)
from tests.support.processes import run_python


class _Noting(pickle.Unpickler):
    def __init__(self, data):
        super().__init__(io.BytesIO(data))
        self.ours = set()

    def find_class(self, module, name):
        if module.startswith("infini"):
            self.ours.add(f"{module}.{name}")
        return super().find_class(module, name)


def _saved(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def _kinds(model):
    return [(type(vars(m).get("forward")), type(vars(m).get("config"))) for m in model.modules()]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, _saved])
def test_a_copy_is_accelerated_and_has_its_own_weights(duplicate, calls):
    stock, ours = make_pair()
    twin = duplicate(duplicate(ours))
    assert [set(vars(m)) for m in twin.modules()] == [set(vars(m)) for m in ours.modules()]
    for parameter in infini.restore(ours).parameters():
        parameter.zero_()
    assert_same_output(stock, twin, tokens())
    assert calls["rotary_embedding"] == 2
    assert infini.restore(twin).model.layers[0].self_attn.config is twin.config


@pytest.mark.parametrize("architecture", [*DECODERS, "gpt2", "bert", "mixtral", "torch"])
def test_a_pickle_names_only_the_entry_point(architecture):
    if architecture == "torch":
        model = nn.TransformerEncoderLayer(64, 2, 32)
    else:
        model = make_model(architecture, transformers.AutoModelForCausalLM, hidden_size=64)
    infini.accelerate(model, quantize="q8_0")
    weight = next(each for each in model.parameters() if hasattr(each, "form"))
    unpickler = _Noting(pickle.dumps((model, weight[1:])))
    twin, rows = unpickler.load()
    assert unpickler.ours == {"infini._rebuild"}
    assert _kinds(twin) == _kinds(model)
    assert (batching._MARK in vars(twin)) == (batching._MARK in vars(model))
    assert torch.equal(rows, weight[1:])
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, _saved])
def test_a_copy_still_skips_padding(duplicate):
    model = infini.accelerate(make_model("bert", transformers.AutoModel), skip_padding=True)
    assert _kinds(duplicate(duplicate(model))) == _kinds(model)
    assert "forward" in vars(model.encoder)


def test_a_pickle_loads_in_a_process_that_has_imported_nothing():
    data = pickle.dumps(infini.accelerate(nn.Linear(32, 2), quantize="q8_0"))
    code = f"import pickle; model = pickle.loads({data!r}); import torch; "
    code += "model.requires_grad_(False)(torch.ones(32))"
    assert '"QuantizedLinear"' in run_python(code, INFINI_OPS_TRACE_CALLS=1)[1]


def test_a_pickle_from_a_later_version_says_so():
    with pytest.raises(pickle.UnpicklingError, match="'novelty', which needs a later InfiniOps"):
        infini._rebuild("novelty")


@pytest.mark.parametrize("duplicate", [copy.deepcopy, _saved])
def test_a_wrapped_or_restored_forward_is_copied_as_it_is(duplicate, calls):
    layer, x = infini.accelerate(nn.Linear(8, 5)), torch.randn(3, 8)
    forward, _ = duplicate((layer.forward, layer))
    assert type(forward) is type(layer.forward)
    layer.forward = functools.update_wrapper(functools.partial(layer.forward), layer.forward)
    twin = duplicate(layer)
    assert_close(twin(x), x @ layer.weight.T + layer.bias)
    assert calls == {"linear": 1}
    duplicate(infini.restore(layer))(x)
    assert calls == {"linear": 1}


def test_a_shallow_copy_has_its_own_attributes_and_outlives_the_first_module(calls):
    pair = make_pair()
    for model in pair:
        layer = model.model.layers[1]
        layer.self_attn = copy.copy(layer.self_attn)
        layer.self_attn.scaling = 2.0
    gc.collect()
    assert_same_output(*pair, tokens())
    assert calls["rotary_embedding"] == 2


@pytest.mark.parametrize(
    ("file", "name", "operator"),
    [
        ("release", "torch", "layer_norm"),
        ("release", "llama", "rotary_embedding"),
        ("release", "qwen3", "rotary_embedding"),
        ("release", "gemma2", "rotary_embedding"),
        ("class_names", "torch", "scaled_dot_product_attention"),
        ("class_names", "llama", "quantized_linear"),
    ],
)
def test_older_pickles_load(file, name, operator):
    """`release` was made by b80923f, and `class_names` by 5a02fdd, both with transformers 5.27."""
    if name != "torch" and batching.transformers_version() < (5, 27):
        pytest.skip("transformers does not run the pickles of its later versions")
    path = Path(__file__).with_name("pickles") / f"{file}.pickle.gz"
    loaded = pickle.loads(pickle.loads(gzip.decompress(path.read_bytes()))[name])
    unpickler = _Noting(pickle.dumps(loaded))
    torch.manual_seed(0)
    x = torch.randn(2, 3, 8) if name == "torch" else torch.tensor([[3, 4, 5]])
    expected = infini.restore(copy.deepcopy(loaded)).double()(x.double() if name == "torch" else x)
    for model in (loaded, unpickler.load()):
        with infini.profile() as profile:
            actual = model(x)[0]
        assert operator in {row.operator for row in profile.rows}
        if operator == "quantized_linear":  # Its activations are rounded too.
            assert (actual - expected[0]).norm() < 0.02 * expected[0].norm()
        else:
            assert_close(actual, expected[0])
    assert unpickler.ours == {"infini._rebuild"}


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("layers", "Linear TransposedLinear RmsNorm GemmaRmsNorm TorchRmsNorm LayerNorm"),
        ("layers", "Silu Gelu TanhGelu"),
        ("blocks", "GatedMlp Attention NormedAttention CappedAttention DecoderLayer SandwichLayer"),
        ("decoding", "Model JoinedLayer"),
        ("replacement", "Replacement"),
    ],
)
def test_the_classes_that_the_release_pickled_take_a_module_with_no_attributes_yet(module, names):
    home = getattr(catalogue, module, replacement)
    for name in names.split():
        empty = object.__new__(transformers.LlamaModel)
        assert getattr(home, name)(empty).__self__ is empty

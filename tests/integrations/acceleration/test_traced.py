"""Modules of unknown classes are replaced by what they compute, and only while they compute it."""

import builtins
import contextlib
import copy
import gc
import itertools
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional

import infini
from infini.integrations.acceleration import symbols
from tests.support.acceleration import assert_close, operators_run

WIDTH = 48
SCALE = 1.0
SEEN = []
IS_A = isinstance


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = (nn.Parameter(torch.randn(WIDTH)) for _ in range(2))
        self.matrix = nn.Parameter(torch.randn(5, WIDTH))
        self.up, self.gate, self.down = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.share = nn.Linear(WIDTH, 1)
        self.act, self.drop, self.eps = nn.GELU(), nn.Dropout(0.5), 0.3

    def rms(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)


class Mlp(Parts):
    def forward(self, x):
        return x + self.drop(self.down(self.act(self.gate(x)) * self.up(x))) * SCALE


class Norm(Parts):
    def forward(self, x):
        return self.weight * self.rms(x.float()).to(x.dtype)


def pair_of(kind):
    torch.manual_seed(0)
    if not isinstance(kind, type):
        kind = type("Custom", (Parts,), {"forward": kind})
    stock = kind().eval()
    return copy.deepcopy(stock).double(), infini.accelerate(stock)


def compare(stock, ours, x=None):
    x = torch.randn(2, 3, WIDTH) + 1 if x is None else x
    actual, counts = operators_run(ours, x.clone())
    assert_close(actual, stock(x.double()))
    return counts


def _centred(self, x):
    mean = x.mean(-1, keepdim=True)
    variance = (x - mean).pow(2).mean(-1, keepdim=True)
    return (x - mean) / torch.sqrt(variance + self.eps) * self.weight + self.bias


def _router(self, x):
    top, _ = torch.topk(functional.softmax(functional.linear(x, self.matrix), dim=-1), 2, dim=-1)
    top /= top.sum(dim=-1, keepdim=True)
    return top


def _reused(self, x):
    hidden = self.up(x)
    return self.act(hidden) + hidden


@pytest.mark.parametrize(
    ("forward", "operators"),
    [
        (Norm, {"rms_norm": 1}),
        (lambda self, x: self.rms(x), {"rms_norm": 1}),
        (lambda self, x: self.rms(x) * (1.0 + self.weight), {"rms_norm": 1}),
        (lambda self, x: x / ((x * x).mean(-1, True) + 0.1).sqrt() * self.weight, {"rms_norm": 1}),
        (lambda self, x: 2 * self.rms(x) + self.bias, {"rms_norm": 1}),
        (_centred, {"layer_norm": 1}),
        (_router, {"linear": 1}),
        (lambda self, x: self.down(self.act(self.up(x))) + x, {"fused_linear": 2}),
        (lambda self, x: functional.relu(self.up(x)) * x + x, {"fused_linear": 1}),
        (lambda self, x: self.up(x) * self.share(x), {"linear": 2}),
        (lambda self, x: self.up(x) * self.weight, {"linear": 1}),
        (_reused, {"linear": 1, "gelu": 1}),
    ],
)
def test_what_a_module_computes_is_recognised(forward, operators):
    assert compare(*pair_of(forward)) == operators


def _by_value(self, x):
    return self.rms(x) if x.mean(-1, keepdim=True).sum() > 1e9 else x


def _by_shape(self, x):
    return self.rms(x) if x.shape[0] == 1 else x


def _catching(self, x):
    try:
        x = x.flip(-1)
    except Exception:
        x = x * 1
    return self.rms(x)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: x * torch.rsqrt(x.pow(2).mean(-2, keepdim=True) + self.eps),
        lambda self, x: x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + self.eps),
        lambda self, x: x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + self.eps),
        lambda self, x: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + self.eps),
        lambda self, x: x * torch.rsqrt((x + 1).pow(2).mean(-1, keepdim=True) + self.eps),
        lambda self, x: self.rms(x).clamp(-1e4, 1e4),
        lambda self, x: self.rms(x) if x.to(x.dtype) is not x else x,
        lambda self, x: x if self.up is (self.up if self.eps else None) else self.rms(x) + x,
        _by_value,
        _by_shape,
        _catching,
    ],
)
def test_what_only_resembles_a_norm_is_left(forward):
    assert not compare(*pair_of(forward))


def test_rounding_to_a_narrower_dtype_is_kept():
    _, ours = pair_of(lambda self, x: self.rms(x).to(torch.bfloat16).float())
    result = ours(torch.randn(3, WIDTH))
    assert torch.equal(result, result.bfloat16().float())


def test_side_effects_happen_once_in_each_call_and_not_before():
    def counting(self, x):
        self.eps += 1
        return self.rms(x)

    def noting(self, x):
        SEEN.append(x)
        return self.rms(x)

    def overwriting(self, x):
        x *= 2
        return self.rms(x)

    modules = [pair_of(forward)[1] for forward in (counting, noting, overwriting)]
    x = torch.ones(WIDTH)
    for module in modules:
        module(x)
    assert (modules[0].eps, [each is x for each in SEEN], x[0]) == (1.3, [True], 2)


def test_state_in_the_class_is_neither_frozen_nor_changed_by_tracing():
    def forward(self, x):
        self.__class__.calls.append(None)
        return self.rms(x) * self.__class__.scale

    kind = type("Custom", (Parts,), {"forward": forward, "calls": [], "scale": 1.0})
    ours, x = infini.accelerate(kind()), torch.ones(WIDTH)
    first = ours(x)
    kind.scale = 2.0
    assert_close(ours(x), 2 * first.double())
    assert len(kind.calls) == 2


def test_random_numbers_are_drawn_in_each_call_and_not_before():
    stock, ours = pair_of(lambda self, x: self.rms(x) * torch.Tensor(1).uniform_().item())
    x, state = torch.ones(WIDTH), torch.get_rng_state()
    infini.accelerate(infini.restore(ours))
    actual = torch.stack([ours(x), ours(x)])
    torch.set_rng_state(state)
    assert_close(actual, torch.stack([stock(x.double()), stock(x.double())]))


def test_isinstance_does_not_stop_the_trace():
    pair = pair_of(lambda self, x: self.rms(x) if isinstance(self.bias, torch.Tensor) else x)
    assert compare(*pair) == {"rms_norm": 1}


def test_an_isinstance_that_is_spelled_otherwise_takes_the_right_branch():
    for forward in (
        lambda self, x: self.rms(x) if builtins.isinstance(x, torch.Tensor) else self.rms(x * 0),
        lambda self, x: self.rms(x) if IS_A(x, torch.Tensor) else self.rms(x * 0),
    ):
        compare(*pair_of(forward))


def test_a_power_that_is_spelled_as_a_function():
    assert compare(*pair_of(lambda self, x: self.rms(torch.pow(x, 3.0)))) == {"rms_norm": 1}


def test_no_function_of_torch_takes_a_symbol_for_a_tensor():
    """torch's argument parser would read a false tensor's memory, and crash."""
    symbol = symbols.Symbol(symbols.Node("input", torch.float32))
    assert not isinstance(symbol, torch.Tensor)
    for function in symbols._COMPILED:
        for arguments in itertools.product((symbol, 2, 3.0, (symbol,)), repeat=2):
            for count in range(3):
                with contextlib.suppress(symbols.Untraceable, TypeError):
                    assert type(function(symbol, *arguments[:count])) in (symbols.Symbol, tuple)


def test_a_class_that_intercepts_attributes_is_obeyed():
    class Intercepting(Norm):
        def __getattribute__(self, name):
            return 5.0 if name == "eps" else super().__getattribute__(name)

    assert not compare(*pair_of(Intercepting))


def _repeated(self, x):
    step = 0
    while step < self.steps:
        x, step = self.rms(self.up(x) + x), step + 1
    return x


def test_a_deep_module_frees_its_activations_as_it_goes(monkeypatch):
    made, alive, empty_like = [], [], torch.empty_like

    def watching(x):
        alive.append(sum(each() is not None for each in made))
        made.append(weakref.ref(out := empty_like(x)))
        return out

    monkeypatch.setattr(Parts, "steps", 6, raising=False)
    pair = pair_of(_repeated)
    monkeypatch.setattr(torch, "empty_like", watching)
    assert compare(*pair) == {"fused_linear": 6, "rms_norm": 6}
    assert alive == [0] * 6


def test_a_module_that_is_too_deep_to_write_out_is_left(monkeypatch):
    monkeypatch.setattr(Parts, "steps", 400, raising=False)
    _, ours = pair_of(_repeated)
    assert operators_run(ours, torch.ones(WIDTH))[1] == {"linear": 400}


def _negating(self, *arguments):
    return -self.forward(*arguments)


@pytest.mark.parametrize(
    "change",
    [
        lambda mlp, patch: setattr(mlp, "act", nn.Tanh()),
        lambda mlp, patch: setattr(mlp.act, "approximate", "tanh"),
        lambda mlp, patch: setattr(mlp.up, "bias", None),
        lambda mlp, patch: setattr(mlp.up, "weight", nn.Parameter(-mlp.up.weight)),
        lambda mlp, patch: setattr(mlp.gate, "forward", torch.neg),
        lambda mlp, patch: mlp.gate.register_forward_hook(lambda _, x, y: -y),
        lambda mlp, patch: mlp.drop.register_forward_pre_hook(lambda _, x: -x[0]),
        lambda mlp, patch: setattr(mlp.train().drop, "p", 1.0),
        lambda mlp, patch: patch.setitem(globals(), "SCALE", 3.0),
        lambda mlp, patch: patch.setattr(functional, "dropout", lambda x, *rest: -x),
        lambda mlp, patch: patch.setattr(Mlp, "forward", lambda self, x: self.up(x) + x),
        lambda mlp, patch: patch.setattr(Mlp.forward, "__code__", Norm.forward.__code__),
        lambda mlp, patch: patch.setattr(nn.Dropout, "__call__", _negating),
        lambda mlp, patch: patch.setattr(nn.Linear, "__call__", _negating),
        lambda mlp, patch: patch.setattr(nn.Module, "__call__", _negating),
        lambda mlp, patch: patch.setattr(nn.Dropout, "_call_impl", _negating),
    ],
)
def test_a_change_after_the_first_call_is_obeyed(change, monkeypatch):
    pair = pair_of(Mlp)
    assert compare(*pair) == {"linear": 2, "fused_linear": 1}
    for module in pair:
        change(module, monkeypatch)
    compare(*pair)


def test_a_norm_follows_its_epsilon_its_methods_and_its_dtype():
    stock, ours = pair_of(Norm)
    compare(stock, ours)
    stock.eps = ours.eps = 5.0
    assert compare(stock, ours) == {"rms_norm": 1}
    assert ours(torch.ones(WIDTH).bfloat16()).dtype is torch.float32
    stock.rms = ours.rms = torch.neg
    assert not compare(stock, ours)


def test_fusion_resumes_when_a_hook_is_removed():
    stock, ours = pair_of(Mlp)
    with ours.act.register_forward_hook(lambda *_: None):
        assert "fused_linear" not in compare(stock, ours)
    assert "fused_linear" in compare(stock, ours)


@pytest.mark.parametrize(
    "kind",
    [
        Norm,
        Mlp,
        lambda self, x: x + self.up(x),
        lambda self, x: self.up(x) + x,
        lambda self, x: x * self.up(x),
        lambda self, x: self.up(x) * x,
    ],
)
def test_the_result_has_the_layout_that_torch_gives(kind):
    stock, ours = pair_of(kind)
    x = torch.randn(3, 2, WIDTH).transpose(0, 1)
    compare(stock, ours, x)
    assert ours(x).stride() == stock(x.double()).stride()


def test_gradients_and_errors_are_the_originals():
    stock, ours = pair_of(Mlp)
    x = torch.randn(3, WIDTH)
    with torch.enable_grad():
        ours(x).sum().backward()
        stock(x.double()).sum().backward()
    assert_close(ours.gate.weight.grad, stock.gate.weight.grad)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        ours(x[:, 1:])


def test_a_computed_weight_of_a_child_gets_its_gradient():
    _, ours = pair_of(Mlp)
    del ours.requires_grad_(False).gate.weight
    ours.gate.weight = torch.ones(WIDTH, WIDTH, requires_grad=True)
    with torch.enable_grad():
        ours(torch.ones(WIDTH)).sum().backward()
    assert ours.gate.weight.grad.any()


@pytest.mark.parametrize("view", [torch._neg_view, lambda x: x[:0], lambda x: x[0, 0]])
@pytest.mark.parametrize("kind", [Norm, Mlp])
def test_unusual_inputs(kind, view):
    stock, ours = pair_of(kind)
    x = torch.randn(2, 3, WIDTH)
    assert_close(ours(view(x)), stock(view(x.double())))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_scripted_and_lazy_children_are_passed_over():
    stock, ours = pair_of(Mlp)
    infini.restore(ours).act = torch.jit.trace(nn.GELU(), torch.ones(1))
    ours.share = nn.LazyLinear(1)
    assert compare(stock, infini.accelerate(ours)) == {"linear": 3}


def test_a_traced_module_can_be_pickled_and_is_freed_at_once():
    stock, ours = pair_of(Mlp)
    compare(stock, ours)
    assert "fused_linear" in compare(stock, pickle.loads(pickle.dumps(ours)))
    weight = weakref.ref(ours.up.weight)
    gc.disable()
    try:
        del ours
        assert weight() is None
    finally:
        gc.enable()

"""Calls that are worded as their upstreams word them, against float64."""

import pytest
import torch
import torch.nn.functional as F

from infini import ops
from infini.core import dtypes
from infini.core.contract import CONTRACTS
from tests.support.calls import assert_refused, each_float, normal
from tests.support.dispatcher import Recorder
from tests.support.operators import each_cpu_slot
from tests.support.triton_workers import SLOT, interpreted

STARTS = torch.tensor([0, 6], dtype=torch.int32)


def tensor(*shape, **options):
    return torch.from_numpy(normal(*shape, **options))


def assert_right(name, actual, expected):
    rtol, atol = CONTRACTS[name].tolerance.of(
        dtypes.BY_NAME[str(actual.dtype).removeprefix("torch.")]
    )
    torch.testing.assert_close(actual.double(), expected, rtol=rtol, atol=atol)


def causal_attention(q, k, v, scale=0.25, left=6, softcap=0.0, slopes=None):
    """Returns the output and the log-sum-exp for one sequence."""
    scores = torch.einsum("qhd,khd->hqk", q.double(), k.double()) * scale
    distance = torch.arange(6)[:, None] - torch.arange(6)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if slopes is not None:
        scores = scores - slopes.double()[:, None, None] * distance
    scores = scores.masked_fill((distance < 0) | (distance > left), -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v.double()), scores.logsumexp(-1)


def check_attention(function, **slot):
    name, (q, k, v) = "flash_attn_varlen_func", tensor(3, 6, 2, 16)
    lengths, slopes = (STARTS, STARTS, 6, 6), torch.tensor([0.5, 0.25])
    expected, out = causal_attention(q, k, v)[0], torch.zeros_like(q)
    assert_right(name, function(q, k, v, *lengths, causal=True, **slot), expected)
    function(q, k, v, *lengths, 0.0, None, True, out=out, **slot)
    assert_right(name, out, expected)

    pages = [x.view(2, 3, 2, 16).flip(0) for x in (k, v)]
    table = torch.tensor([[1, 0]], dtype=torch.int32)
    options = (0.0, 0.5, True, (2, -1), 3.0, slopes, False, True, table)
    out, lse, _ = function(q, *pages, *lengths, *options, **slot)
    for actual, wanted in zip(
        (out, lse), causal_attention(q, k, v, 0.5, 2, 3.0, slopes), strict=True
    ):
        assert_right(name, actual, wanted)


def normalised(x, weight, eps):
    return x.double() * (x.double().square().mean(-1, keepdim=True) + eps).rsqrt() * weight


def check_norm(function, dtype=torch.float32, **slot):
    """The rows are small enough for `eps` to decide the result."""
    is_wide = dtype == torch.float64
    x, weight = tensor(3, 20, scale=1e-8 if is_wide else 3e-4).to(dtype), tensor(20).to(dtype)
    machine, out = torch.finfo(dtype if is_wide else torch.float32).eps, torch.zeros_like(x)
    for actual, expected in (
        (function(x, eps=1e-6, **slot), normalised(x, 1, 1e-6)),
        (function(x, None, 1e-5, **slot), normalised(x, 1, 1e-5)),
        (function(x, weight, eps=None, **slot), normalised(x, weight, machine)),
        (function(x, **slot), normalised(x, 1, machine)),
        (function(x, weight, **slot), normalised(x, weight, 1e-6)),
    ):
        assert_right("rms_norm", actual, expected)
    function(x, None, None, out, **slot)
    assert_right("rms_norm", out, normalised(x, 1, machine))
    assert_right("rms_norm", out, F.rms_norm(x, [20]).double())


def check_convolution(function, axes, **slot):
    x, weight = tensor(1, 2, *[7] * axes), tensor(3, 2, *[3] * axes, scale=0.2)
    for options in (
        {"stride": 2, "padding": 1, "dilation": 1},
        {"stride": 3, "padding": 2, "dilation": 2},
        {"stride": [2] * axes, "padding": 1},
        {"stride": 1, "padding": "same", "dilation": 2},
    ):
        expected = getattr(F, f"conv{axes}d")(x.double(), weight.double(), **options)
        assert_right(f"conv{axes}d", function(x, weight, **options, **slot), expected)


def compiled(function):
    torch.compiler.reset()
    return torch.compile(
        lambda *arguments, **keywords: function(*arguments, **keywords),
        fullgraph=True,
        dynamic=True,
        backend="aot_eager",
    )


@each_cpu_slot
def test_attention_takes_the_order_of_flash_attn(slot):
    check_attention(ops.flash_attn_varlen_func, implementation_index=slot)


@each_float
@each_cpu_slot
def test_a_norm_takes_the_defaults_of_torch(slot, dtype):
    check_norm(ops.rms_norm, getattr(torch, dtype.name), implementation_index=slot)


@pytest.mark.parametrize("axes", [1, 2, 3])
@each_cpu_slot
def test_a_convolution_takes_an_int_for_a_list(slot, axes):
    check_convolution(getattr(ops, f"conv{axes}d"), axes, implementation_index=slot)


@interpreted
def test_the_triton_slot():
    check_attention(ops.flash_attn_varlen_func, implementation_index=SLOT)
    check_norm(ops.rms_norm, implementation_index=SLOT)
    check_convolution(ops.conv2d, 2, implementation_index=SLOT)


def test_compiled_calls():
    check_attention(compiled(ops.flash_attn_varlen_func))
    check_norm(compiled(ops.rms_norm))
    check_convolution(compiled(ops.conv2d), 2)


def test_calls_of_torch_ops():
    check_norm(torch.ops.infini.rms_norm)
    q, k, v = tensor(3, 6, 2, 16)
    out, *_ = torch.ops.infini.flash_attn_varlen_func(q, k, v, STARTS, STARTS, 6, 6, causal=True)
    assert_right("flash_attn_varlen_func", out, causal_attention(q, k, v)[0])


def test_gradients():
    leaf = tensor(3, 6, 2, 16).double().mul(1e-8).requires_grad_()
    incoming = tensor(6, 2, 16).double()
    ours = ops.flash_attn_varlen_func(*ops.rms_norm(leaf), STARTS, STARTS, 6, 6, causal=True)
    theirs = causal_attention(*F.rms_norm(leaf, [16]))[0]
    torch.testing.assert_close(*[torch.autograd.grad(y, leaf, incoming) for y in (ours, theirs)])


def test_the_short_forms_of_a_norm_keep_their_eps():
    x, weight, outs = tensor(3, 20, scale=3e-4), tensor(20), torch.zeros(2, 3, 20)
    ops.rms_norm(x, weight, outs[0])
    ops.rms_norm(x, weight, out=outs[1])
    for actual in (*outs, ops.rms_norm(x, weight, None), ops.rms_norm(input=x, weight=weight)):
        assert_right("rms_norm", actual, normalised(x, weight, 1e-6))


@pytest.mark.parametrize("namespace", [ops, torch.ops.infini], ids=["ops", "torch"])
def test_a_fallback_takes_no_call_from_another_overload(namespace):
    x, weight, out = tensor(6, 2, 16), tensor(16), torch.zeros(6, 2, 16)
    attention = (x, x, x, STARTS, STARTS, 6, 6)
    with Recorder() as recorder:
        for rest in ((), (out,), (0.5,), (0.5, out)):
            namespace.rms_norm(x, weight, *rest)
        for rest in ((), (out,)):
            namespace.flash_attn_varlen_func(*attention, *rest)
    names = [operator._overloadname for operator, *_ in recorder.calls]
    assert names == ["default", "out", "form2", "form2_out", "default", "out"]


def test_an_instance_keeps_the_machine_epsilon_for_its_short_form():
    x, weight, out = tensor(3, 20, scale=3e-4), tensor(20), torch.zeros(3, 20)
    ops.RmsNorm(x, weight, None, out)(x, weight, out)
    assert_right("rms_norm", out, normalised(x, weight, 2.0**-23))


def test_a_norm_without_a_weight_checks_its_input():
    assert_refused(TypeError, "`input` needs the dtype", ops.rms_norm, normal(4).astype(int))
    assert_refused(TypeError, "`input` is missing", ops.rms_norm, eps=None)

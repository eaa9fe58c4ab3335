"""Gradients of output-returning calls, against finite differences and against torch's own."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

from infini import ops
from infini.core import dtypes
from tests.support.dispatcher import as_tuple, copied, tensors_of, torch_cases
from tests.support.operators import TESTED

RETURNING = {name for name, contract in TESTED.items() if contract.returns_outputs}
STEP = 1e-6
MOST_ELEMENTS = 150_000
WITHOUT_FLOAT64_RESULTS = {
    *("awq_marlin_repack", "gptq_marlin_repack", "cutlass_scaled_mm", "moe_wna16_gemm", "cast"),
    *("fused_add_rms_norm", "rotary_embedding", "kv_caching_infinilm", "paged_caching_infinilm"),
    *("reshape_and_cache", "reshape_and_cache_flash", "topk_sigmoid", "topk_softmax"),
    *("get_cutlass_moe_mm_data", "moe_align_block_size", "random_sample_infinilm"),
    *("quantize_and_cache", "quantized_embedding", "sample_tokens", "chain_speculative_sampling"),
    *("top_k_top_p_sample_infinilm", "top_k_top_p_sampler", "top_k_top_p_sampling_from_logits"),
}
"""In their cases. Those that have gradients are compared with torch's own below."""


def leaf(*shape, dtype=torch.float64):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
    return values.to(dtype).requires_grad_()


def floats_of(results):
    return [result for result in as_tuple(results) if result.is_floating_point()]


def is_smooth(arguments):
    """Whether finite differences can tell the gradient."""
    tensors = tensors_of(arguments)
    return (
        sum(tensor.numel() for tensor in tensors) < MOST_ELEMENTS
        and arguments.get("dtype", torch.float64) in (None, torch.float64)
        and all(arguments.get(name) is None for name in ("max_norm", "padding_idx"))
    )


def check_along_a_direction(function, arguments):
    """Returns whether there was a gradient to check."""
    generator = torch.Generator().manual_seed(0)

    def like(tensor):
        return torch.randn(tensor.shape, generator=generator, dtype=torch.float64)

    def doubles(values):
        return [tensor for tensor in tensors_of(values) if tensor.dtype == torch.float64]

    plain = floats_of(function(**copied(arguments)))
    weights = [like(result) * (result.dtype == torch.float64) for result in plain]
    directions = [like(tensor) for tensor in doubles(arguments)]

    def loss(values):
        triples = zip(floats_of(function(**values)), weights, plain, strict=True)
        return sum((got * weight)[usual.isfinite()].sum() for got, weight, usual in triples)

    def moved(step):
        values = copied(arguments)
        for tensor, direction in zip(doubles(values), directions, strict=True):
            tensor += step * direction
        return loss(values)

    if not directions or not any(weight.any() for weight in weights):
        return False
    values = copied(arguments)
    leaves = [tensor.requires_grad_() for tensor in doubles(values)]
    found = torch.autograd.grad(loss(values), leaves, materialize_grads=True)
    slope = sum((g * direction).sum() for g, direction in zip(found, directions, strict=True))
    expected = (moved(STEP) - moved(-STEP)) / (2 * STEP)
    torch.testing.assert_close(slope, expected, rtol=1e-5, atol=1e-6)
    return True


@pytest.mark.parametrize("name", sorted(RETURNING - WITHOUT_FLOAT64_RESULTS))
def test_gradients_match_finite_differences(name):
    function = functools.partial(getattr(ops, name), implementation_index=8)
    cases = filter(is_smooth, torch_cases(name, dtypes.float64))
    assert sum(check_along_a_direction(function, arguments) for arguments in cases)


def assert_same_gradients(ours, theirs, leaves, **tolerance):
    weight = torch.linspace(-1, 2, theirs.numel()).view(theirs.shape)
    found, expected = (torch.autograd.grad((y * weight).sum(), leaves) for y in (ours, theirs))
    torch.testing.assert_close(found, expected, **tolerance)


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-5), (torch.bfloat16, 5e-2)])
def test_a_block_has_the_gradients_of_torch_and_the_values_of_our_kernels(dtype, bound):
    x, scale, weight = leaves = [leaf(*shape, dtype=dtype) for shape in ((3, 8), (8,), (6, 8))]

    def block():
        return ops.silu_and_mul(ops.linear(ops.rms_norm(x, scale, 1e-5), weight))

    gate, up = F.linear(F.rms_norm(x.double(), [8], scale.double(), 1e-5), weight.double()).chunk(
        2, 1
    )
    assert_same_gradients(block(), F.silu(gate) * up, leaves, rtol=bound, atol=bound)
    with torch.no_grad():
        plain = block()
    assert not plain.requires_grad
    assert torch.equal(block(), plain)


def test_a_kept_plan_does_not_detach():
    x = torch.ones(5)
    assert not ops.silu(x).requires_grad
    assert ops.silu(x.requires_grad_()).requires_grad
    assert ops.cat([torch.ones(5), torch.nn.Parameter(torch.ones(5))], 0).requires_grad


def test_an_explicit_output_stays_outside_autograd():
    x, out = leaf(5), torch.empty(5, dtype=torch.float64)
    for call in (ops.silu, torch.ops.infini.silu):
        assert call(x, out.zero_()) is None
        assert not out.requires_grad
        torch.testing.assert_close(out, F.silu(x))


def test_a_returned_output_has_gradients_though_the_call_overwrites_an_input():
    x, weight, residual = leaf(3, 8), leaf(8), leaf(3, 8).detach().flip(0)
    expected = F.rms_norm(x + residual, [8], weight, 1e-6)
    assert_same_gradients(
        ops.add_rms_norm(x, residual, weight, residual_out=residual), expected, [x, weight]
    )
    assert not residual.requires_grad


@pytest.mark.parametrize("name", ["topk_softmax", "topk_sigmoid"])
def test_routing_weights_have_gradients(name):
    logits, ids = leaf(4, 6, dtype=torch.float32), torch.empty(4, 2, dtype=torch.int32)
    scale = [1.0] * (name == "topk_sigmoid")
    weights, sources = getattr(ops, name)(logits, None, None, False, *scale, None, ids)
    scores = logits.sigmoid() if scale else logits.softmax(-1)
    assert_same_gradients(weights, scores.topk(2).values, [logits])
    assert not sources.requires_grad


def test_a_cast_has_gradients():
    x = leaf(5)
    assert_same_gradients(ops.cast(x, torch.float32), x.float(), [x])
    assert not ops.cast(x, torch.int32).requires_grad


@pytest.mark.parametrize(
    ("name", "linear_in"), [("cutlass_scaled_mm", "scale_a"), ("moe_wna16_gemm", "input")]
)
def test_quantised_products_have_gradients(name, linear_in):
    """Euler's identity: the gradient of a linear map's norm, times its input, is its value."""
    arguments = torch_cases(name)[0]
    if "bias" in arguments:
        arguments["bias"] = None
    x = arguments[linear_in].requires_grad_()
    total = getattr(ops, name)(**arguments, implementation_index=8).float().abs().sum()
    assert total > 0
    product = (torch.autograd.grad(total, x)[0].float() * x).sum()
    torch.testing.assert_close(product, total, rtol=4e-3, atol=0)  # The results are float16.


@pytest.mark.parametrize(
    ("padding_idx", "max_norm", "by_frequency"), [(1, None, False), (-2, 0.9, True)]
)
def test_embedding_follows_torch_in_its_attributes(padding_idx, max_norm, by_frequency):
    ids, ours, theirs = torch.tensor([1, 3, 3, 0, 2]), leaf(4, 3), leaf(4, 3)
    for function, weight in ((ops.embedding, ours), (F.embedding, theirs)):
        function(
            ids, weight, padding_idx, max_norm, 2.0, by_frequency, False
        ).square().sum().backward()
    torch.testing.assert_close((ours, ours.grad), (theirs, theirs.grad))


def test_dropout_has_the_gradient_of_the_mask_that_it_drew():
    q, k, v = leaf(1, 2, 6, 4), leaf(1, 2, 7, 4), leaf(1, 2, 7, 5)
    total = ops.scaled_dot_product_attention(q, k, v, dropout_p=0.5).sum()
    torch.testing.assert_close((torch.autograd.grad(total, v)[0] * v).sum(), total)


def test_second_derivatives_forward_mode_and_repeated_or_expanded_tensors():
    def function(x, weight):
        return ops.rms_norm(ops.mul(x, x).expand(2, 4), weight, 1e-3)

    assert torch.autograd.gradcheck(function, (leaf(1, 4), leaf(4)), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, (leaf(1, 4), leaf(4)))


def test_tangents_are_not_dropped_under_no_grad():
    x = leaf(5).detach()
    with torch.no_grad(), forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.ones_like(x))
        ours, theirs = (forward_ad.unpack_dual(f(dual)).tangent for f in (ops.silu, F.silu))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_function_transforms():
    x, func = leaf(3, 4).detach(), torch.func
    for transform in (
        func.vmap,
        func.jacrev,
        func.jacfwd,
        lambda f: func.vmap(func.grad(lambda row: f(row).sum())),
    ):
        torch.testing.assert_close(transform(ops.silu)(x), transform(F.silu)(x))


def test_a_changed_input_is_noticed():
    x = leaf(5) * 2
    y = ops.silu(x)
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_arrays_beside_a_tensor_that_needs_gradients():
    ids, weight = np.array([2, 0, 2])[::-1], leaf(3, 4)
    assert_same_gradients(ops.embedding(ids, weight), weight[[2, 0, 2]], [weight])
    with pytest.raises(TypeError, match=r"^add_rms_norm: `out` needs to be a torch tensor"):
        ops.add_rms_norm(weight, weight, np.ones(4), out=np.empty((3, 4)))

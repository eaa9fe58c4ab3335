"""A call may leave out what its upstream gives a default, and no other call changes for that."""

import inspect

import numpy as np
import pytest
import torch

from infini import conformance, ops, samples
from infini.core import dtypes, signatures
from infini.core.contract import CONTRACTS
from infini.core.errors import InvalidArgument
from infini.runtime import readers
from tests.support.calls import assert_refused, normal
from tests.support.dispatcher import as_tuple, copied, tensors_of, torch_cases
from tests.support.operators import TESTED, cpu_slots, usual_dtype

_SCORING = {"causal": False, "window_size": (-1, -1), "softcap": 0.0}
UPSTREAM = {
    # PyTorch
    "cat": {"dim": 0},
    **{
        f"conv{n}d": {"stride": (1,) * n, "padding": (0,) * n, "dilation": (1,) * n, "groups": 1}
        for n in (1, 2, 3)
    },
    "copy": {"non_blocking": False},
    "embedding": {"norm_type": 2.0, "scale_grad_by_freq": False, "sparse": False},
    "gelu": {"approximate": "none"},
    "layer_norm": {"eps": 1e-5},
    "scaled_dot_product_attention": {"dropout_p": 0.0, "is_causal": False, "enable_gqa": False},
    # flash-attn
    "flash_attn_varlen_func": {
        **_SCORING,
        "dropout_p": 0.0,
        "deterministic": False,
        "return_attn_probs": False,
    },
    "flash_attn_with_kvcache": {
        **_SCORING,
        "rotary_interleaved": True,
        "num_splits": 0,
        "return_softmax_lse": False,
    },
    # vLLM
    "awq_marlin_repack": {"is_a_8bit": False},
    "fused_moe": {"activation": "silu"},
    "gptq_marlin_repack": {"is_a_8bit": False},
    "grouped_topk": {"scoring_func": 0},
    "moe_wna16_marlin_gemm": {"thread_k": -1, "thread_n": -1, "blocks_per_sm": -1},
    "paged_attention": {
        **_SCORING,
        "causal": True,
        "kv_cache_dtype": "auto",
        "return_softmax_lse": False,
    },
    "reshape_and_cache": {"kv_cache_dtype": "auto"},
    "reshape_and_cache_flash": {"kv_cache_dtype": "auto"},
    "rms_norm_gated": {"eps": 1e-6, "norm_before_gate": True, "activation": "swish"},
    "selective_scan": {"dt_softplus": False},
    "rotary_embedding": {"rope_dim_offset": 0, "inverse": False, "mrope_interleaved": False},
    "topk_sigmoid": {"renormalize": False, "routed_scaling_factor": 1.0},
    "topk_softmax": {"renormalize": False},
    # FlashInfer
    "gated_delta_rule": {"use_qk_l2norm_in_kernel": False, "beta_is_logit": False},
    "chain_speculative_sampling": {"deterministic": True},
    "sample_tokens": {"check_nan": False},
    "top_k_renorm_probs": {"is_deterministic": False},
    "top_p_renorm_probs": {"is_deterministic": False},
    "top_k_top_p_sampling_from_logits": {
        "filter_apply_order": "top_k_first",
        "deterministic": True,
        "check_nan": False,
    },
}
RUNNABLE = sorted(set(UPSTREAM) & set(TESTED))


def test_the_defaults_are_those_of_upstream():
    declared = {}
    for name, contract in CONTRACTS.items():
        for parameter in (parameter for form in contract.signatures for parameter in form):
            if parameter.default not in (None, signatures.REQUIRED):
                declared.setdefault(name, {})[parameter.name] = parameter.default
    assert declared == UPSTREAM


def short_calls(name):
    """Yields the cases without the arguments that have defaults, where the defaults suit them."""
    defaults = UPSTREAM[name]
    for case in torch_cases(name):
        short = {key: x for key, x in case.items() if key not in defaults and x is not None}
        if case.get("kv_cache_dtype") == "auto":
            short = {key: x for key, x in short.items() if key not in ("k_scale", "v_scale")}
        if "seed" in case:
            short["seed"] = case["offset"] if hasattr(case["seed"], "shape") else 3
        full = {**case, **short, **defaults}
        try:
            getattr(ops, name)(**copied(full), implementation_index=8)
        except (TypeError, ValueError):  # Such as a grouped convolution's weight, with one group.
            continue
        except IndexError:  # Freed pages, with no window.
            assert case["block_table"].min() < 0
            continue
        yield short, full


def outcome(function, arguments, **keywords):
    """Returns what the call returns, and the tensors afterwards."""
    arguments = copied(arguments)
    results = as_tuple(function(**arguments, **keywords))
    return results, {key: tensors_of({key: x}) for key, x in arguments.items()}


def assert_same(actual, expected):
    shared = {key: expected[1].get(key, []) for key in actual[1]}
    torch.testing.assert_close(actual, (expected[0], shared), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", RUNNABLE)
def test_leaving_the_defaults_out_equals_spelling_them_out(name):
    function, calls = getattr(ops, name), list(short_calls(name))
    assert calls
    for short, full in calls:
        for slot in {0, 8} & set(cpu_slots(name)):
            expected = outcome(function, full, implementation_index=slot)
            assert_same(outcome(function, short, implementation_index=slot), expected)


@pytest.mark.parametrize("name", RUNNABLE)
def test_a_compiled_call_takes_the_defaults(name):
    torch.compiler.reset()
    function, (short, full) = getattr(ops, name), next(short_calls(name))
    fast = torch.compile(lambda **given: function(**given), fullgraph=True, backend="aot_eager")
    assert_same(outcome(fast, short), outcome(function, full))


@pytest.mark.parametrize("name", TESTED)
def test_a_default_never_changes_the_overload_of_a_call_that_needs_none(name):
    contract = CONTRACTS[name]
    forms = contract.matching_order
    spelled_out = [tuple(parameter.spelled_out() for parameter in form) for form in forms]
    for case in conformance.cases(contract, usual_dtype(name, dtypes.float32)):
        for form in forms:
            names = [parameter.name for parameter in form]
            given = {**UPSTREAM.get(name, {}), **case.arguments}
            values = [readers.describe(given.get(key), n) for n, key in enumerate(names)]
            for count in range(len(names) + 1):
                for keywords in ([], names[:count]):
                    try:
                        before = signatures.match(
                            spelled_out, values[:count], keywords, contract.returns_outputs
                        )
                    except InvalidArgument:
                        continue
                    now = contract.match(values[:count], keywords)
                    assert forms.index(now.signature) == spelled_out.index(before.signature)


def test_a_short_form_keeps_its_last_tensor_as_the_output():
    q, k, v = torch.randn(3, 1, 4, 2, 8)
    expected = ops.flash_attn_with_kvcache(q, k, v)
    for function in (ops.flash_attn_with_kvcache, torch.ops.infini.flash_attn_with_kvcache):
        out = torch.zeros_like(q)
        assert function(q, k, v, out) is None
        assert torch.equal(out, expected)


def test_gradients_take_the_defaults():
    x = torch.randn(2, 3, 9, dtype=torch.float64, requires_grad=True)
    weight, incoming = torch.randn(4, 3, 2, dtype=torch.float64), torch.randn(2, 4, 8).double()
    functional = torch.nn.functional
    ours = ops.gelu(ops.layer_norm(ops.conv1d(x, weight)))
    theirs = functional.gelu(functional.layer_norm(functional.conv1d(x, weight), (8,)))
    torch.testing.assert_close(*[torch.autograd.grad(y, x, incoming) for y in (ours, theirs)])


def test_only_a_float8_cache_needs_scales():
    case = next(samples.cases(CONTRACTS["reshape_and_cache"], dtypes.float32))
    caches = {name: case.arguments[name].astype(np.uint8) for name in ("key_cache", "value_cache")}
    arguments = {**case.arguments, **caches, "kv_cache_dtype": "fp8", "v_scale": None}
    message = "`v_scale` needs to be given with the `kv_cache_dtype` 'fp8', got None"
    assert_refused(TypeError, message, ops.reshape_and_cache, **arguments)


def test_an_instance_takes_no_default():
    with pytest.raises(TypeError, match="an instance needs all of"):
        ops.ReshapeAndCache(
            *[normal(1, 1, 1)] * 2, normal(1, 1, 1, 1, 1), normal(1, 1, 1, 1), np.zeros(1, int)
        )


def test_the_python_signature_shows_the_defaults():
    parameters = inspect.signature(ops.reshape_and_cache_flash).parameters
    assert (parameters["k_scale"].default, parameters["kv_cache_dtype"].default) == (None, "auto")

"""The MetaX, Moore and NVIDIA providers, moved to the CPU and run on stand-in libraries."""

import shutil

import numpy as np
import pytest
import torch

from infini import conformance, ops
from infini.backends.linked import providers, resolution
from infini.core import dtypes
from infini.core.contract import CONTRACTS
from tests.backends.linked import support
from tests.backends.linked.support import TEST_SLOT, assert_passed
from tests.support.layouts import Guarded
from tests.support.operators import cases_with_references, check_on_arrays

pytestmark = pytest.mark.usefixtures("vendors")
SLOT = {"implementation_index": TEST_SLOT}
# The parameters of FlashAttention's functions, in order.
FLASH = {
    "mha_varlen_fwd": "Tensor q, Tensor k, Tensor v, Tensor? out, Tensor cu_seqlens_q, "
    "Tensor cu_seqlens_k, Tensor? seqused_k, Tensor? leftpad_k, Tensor? block_table, "
    "Tensor? alibi_slopes, int max_seqlen_q, int max_seqlen_k, float dropout_p, "
    "float softmax_scale, bool zero_tensors, bool causal, int left, int right, float softcap, "
    "bool return_softmax, Generator? generator",
    "mha_fwd_kvcache": "Tensor q, Tensor k_cache, Tensor v_cache, Tensor? k, Tensor? v, "
    "Tensor? cache_seqlens, Tensor? rotary_cos, Tensor? rotary_sin, Tensor? cache_batch_idx, "
    "Tensor? cache_leftpad, Tensor? block_table, Tensor? alibi_slopes, Tensor? out, "
    "float softmax_scale, bool causal, int left, int right, float softcap, "
    "bool rotary_interleaved, int num_splits",
}


@pytest.mark.parametrize("dtype", [dtypes.float32, dtypes.float16, dtypes.bfloat16], ids=str)
@pytest.mark.parametrize("port", ["metax", "moore"])
def test_vllm_ports(port, dtype):
    support.move_to_cpu(port)
    for layout in ("dense", "stepped"):
        for name in ("silu_and_mul", "rms_norm"):
            for case, expected in cases_with_references(name, dtype):
                guarded = Guarded(layout)
                arguments = conformance.map_tensors(guarded, case.arguments)
                weight = arguments.get("weight", arguments["input"])
                if weight is None or weight.dtype != dtype.numpy:
                    rule = "to be a tensor, got None" if weight is None else "the dtype"
                    declined(ops.rms_norm, f"`weight` needs {rule}", **arguments)
                    continue
                getattr(ops, name)(**arguments, **SLOT)
                conformance.compare(CONTRACTS[name], case, dtype, arguments, expected)
                guarded.check()
    with pytest.raises(NotImplementedError, match=r"`input` needs the dtype .* got float64"):
        ops.silu_and_mul(np.ones(2), **SLOT)


def test_an_adapter_gets_the_machine_epsilon_as_a_number():
    support.move_to_cpu("metax")
    x = torch.full((2, 8), 2.0**-12)
    expected = x.double() / (2.0**-24 + 2.0**-23) ** 0.5
    torch.testing.assert_close(ops.rms_norm(x, torch.ones(8), eps=None, **SLOT), expected.float())


@pytest.fixture
def kernel(monkeypatch):
    """`kernel(name, body)` does a vendor's work in Python. It returns the dict that gets the
    arguments, by the names in the schema."""
    support.move_to_cpu("nvidia")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    with torch.library._scoped_library("stand_in", "FRAGMENT") as library:

        def define(name, body):
            if name in FLASH:
                library.define(f"{name}({FLASH[name]}) -> Tensor[]")
                qualified, owner = f"stand_in::{name}", library
            else:
                provider = providers.PROVIDERS[name, "cpu", TEST_SLOT]
                resolution.function(provider)
                qualified = provider.function_name
                owner = torch.library.Library(qualified.partition("::")[0], "IMPL")
                owners.append(owner)
            names = [argument.name for argument in torch._C._get_schema(qualified, "").arguments]
            received = {}

            def run(*values):
                received.update(zip(names, values, strict=True))
                return body(**received)

            owner.impl(name, run, "CPU")
            return received

        owners = []
        yield define
        for owner in owners:
            owner._destroy()


def half(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).half()


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def words(*shape):
    return torch.arange(int(np.prod(shape)), dtype=torch.int32).reshape(shape)


def ignore(**arguments):
    return None


def declined(function, message, *arguments, **keywords):
    with pytest.raises(NotImplementedError, match=f"slot {TEST_SLOT} .*{message}"):
        function(*arguments, **keywords, **SLOT)


@pytest.mark.parametrize("version", ["2.8.3", pytest.param("main", marks=pytest.mark.slow)])
def test_flash_attn_varlen_func(kernel, vendors, site, version):
    if version == "main":
        support.install(site, "flash_attn")
        shutil.copy(vendors / "flash_attn_main.so", site / "flash_attn_2_cuda.so")
    results = [half(5, 4, 16), half(4, 5).float(), half(0), ints(0, 0)]
    received = kernel("mha_varlen_fwd", lambda **_: results)
    q, k, v = half(5, 8, 16).split([4, 2, 2], 1)
    starts = {"cu_seqlens_q": ints(0, 2, 5), "cu_seqlens_k": ints(0, 1, 5)}
    short = {"q": q, "k": k, "v": v, **starts, "max_seqlen_q": 3, "max_seqlen_k": 4}
    fixed = dict.fromkeys(("out", "seqused_k", "leftpad_k", "generator"))
    fixed |= {"dropout_p": 0, "zero_tensors": False, "return_softmax": False}
    assert torch.equal(ops.flash_attn_varlen_func(**short, **SLOT), results[0])
    plain = {"block_table": None, "alibi_slopes": None, "causal": False, "softcap": 0}
    assert_passed(received, **short, **fixed, **plain, softmax_scale=0.25, left=-1, right=-1)
    assert q.shape == (5, 4, 16)
    form = resolution.resolve(providers.PROVIDERS["flash_attn_varlen_func", "cpu", TEST_SLOT]).form
    assert form.symbol.endswith("Tensor>, int)" if version == "main" else "Generator>)")

    pages = {"k": half(2, 256, 2, 16), "v": half(2, 256, 2, 16), "block_table": words(2, 1)}
    long = {**short, **pages, "alibi_slopes": torch.ones(4), "softmax_scale": 0.5, "softcap": 30.0}
    ours = {"dropout_p": 0.0, "deterministic": True, "return_attn_probs": True, "causal": True}
    ours["window_size"] = [7, 2]
    returned = ops.flash_attn_varlen_func(**long, **ours, **SLOT)
    assert all(map(torch.equal, returned, results[:3]))
    assert len(returned) == 3
    assert_passed(received, **long, **fixed, causal=True, left=7, right=2)

    ops.flash_attn_varlen_func(*short.values(), causal=True, **SLOT)
    causal = {**plain, "causal": True}
    assert_passed(received, **short, **fixed, **causal, softmax_scale=0.25, left=-1, right=-1)

    for message, changes in {
        "page size": {"k": half(2, 16, 2, 16), "v": half(2, 16, 2, 16)},
        "one head size": {"v": half(2, 256, 2, 8)},
        "multiple of 8": {name: long[name][..., :12] for name in "qkv"},
        "`q` needs the dtype": {name: long[name].float() for name in "qkv"},
        "`cu_seqlens_k` needs the dtype int32": {"cu_seqlens_k": torch.tensor([0, 1, 5])},
        "`softmax_scale` needs to be positive": {"softmax_scale": -0.5},
        "1 to 65535 sequences and heads, got 0 and 4": {
            "cu_seqlens_q": ints(0),
            "cu_seqlens_k": ints(0),
            "block_table": words(0, 1),
        },
    }.items():
        declined(ops.flash_attn_varlen_func, message, **{**long, **changes}, **ours)


@pytest.mark.parametrize(
    ("starts", "tokens", "keys", "given", "passed"),
    [
        ((0, 1, 2), 2, 8, (1, 8), (1, 8)),
        ((0, 1, 2), 3, 8, (1, 8), (2, 8)),
        ((0, 0, 1), 1, 8, (1, 8), (2, 8)),
        ((0, 0, 0), 3, 8, (0, 0), (2, 0)),
        ((0, 6, 6), 6, 2, (6, 2), (6, 6)),
        ((0, 2, 5), 5, 8, (2**40, 2**40), (5, 8)),
    ],
)
def test_flash_attn_gets_bounds_that_it_handles(kernel, starts, tokens, keys, given, passed):
    q, k = half(tokens, 4, 16), half(keys, 2, 16)
    received = kernel("mha_varlen_fwd", lambda **_: [q])
    lengths = ints(*starts), ints(0, 0, min(keys, given[1]))
    ops.flash_attn_varlen_func(q, k, k, *lengths, *given, window_size=(2**40, 3), **SLOT)
    assert (received["max_seqlen_q"], received["max_seqlen_k"]) == passed
    assert (received["left"], received["right"]) == (2**31 - 1, 3)


def kvcache_call(queries=1, heads=4, length=256, **others):
    """It appends one token to each of two sequences."""
    caches = {name: half(2, length, 2, 16) for name in ("k_cache", "v_cache")}
    new = {"k": half(2, 1, 2, 16), "v": half(2, 1, 2, 16), "cache_seqlens": ints(0, 0)}
    return {"q": half(2, queries, heads, 16), **caches, **new, **others}


def rotary(positions):
    return {"rotary_cos": half(positions, 8), "rotary_sin": half(positions, 8)}


PAGES, TWO_PAGES = {"block_table": words(2, 1)}, {"block_table": words(2, 2) % 2}
NO_NEW = {"k": None, "v": None}


@pytest.mark.parametrize(
    ("message", "refused", "served"),
    [
        ("`cache_batch_idx` needs to be None", {**PAGES, "cache_batch_idx": ints(1, 0)}, PAGES),
        ("`cache_leftpad` needs to be None", {**PAGES, "cache_leftpad": ints(0, 0)}, PAGES),
        ("one row for each of 2 sequences, got 3", {"block_table": words(3, 1) % 2}, PAGES),
        ("cache's 256 keys, got 255", rotary(255), rotary(256)),
        ("cache's 512 keys, got 511", {**TWO_PAGES, **rotary(511)}, {**TWO_PAGES, **rotary(512)}),
        ("room for at least 5 keys", {"queries": 5, "length": 4}, {"queries": 4, "length": 4}),
        (
            "room for at least 8 keys",
            {"heads": 16, "length": 4},
            {"heads": 16, "length": 4, "window_size": (2, 0)},
        ),
        (
            "room for at least 9 keys",
            {**NO_NEW, "queries": 9, "length": 4, "window_size": (-1, 5)},
            {**NO_NEW, "queries": 9, "length": 4},
        ),
        (
            "`window_size` needs a bound below 256",
            {**rotary(256), "queries": 2, "window_size": (256, -1)},
            {**rotary(256), "queries": 2, "window_size": (255, -1)},
        ),
        ("`q` must not be empty", {"queries": 0}, {}),
        ("needs to be positive, got 0.0", {"softmax_scale": 0.0}, {"softmax_scale": 1e-3}),
        ("sequences and heads, got 2 and 65536", {"heads": 65536}, {"heads": 512}),
    ],
)
def test_what_flash_attn_refuses_is_declined(kernel, message, refused, served):
    received = kernel("mha_fwd_kvcache", lambda q, **_: [q])
    declined(ops.flash_attn_with_kvcache, message, **kvcache_call(**refused))
    assert not received
    ops.flash_attn_with_kvcache(**kvcache_call(**served), **SLOT)
    assert received


def test_flash_attn_needs_ampere(kernel, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    message, x = "compute capability 8.0 or later, and cpu has 7.5", half(1, 2, 16)
    declined(ops.flash_attn_with_kvcache, message, **kvcache_call())
    declined(ops.flash_attn_varlen_func, message, x, x, x, ints(0, 1), ints(0, 1), 1, 1)


def test_flash_attn_gets_hints_and_tables_that_it_accepts(kernel):
    received = kernel("mha_fwd_kvcache", lambda q, **_: [q])
    ops.flash_attn_with_kvcache(**kvcache_call(num_splits=129, block_table=words(1, 2).T), **SLOT)
    assert (received["num_splits"], received["block_table"].stride(-1)) == (128, 1)
    ops.flash_attn_with_kvcache(**kvcache_call(**NO_NEW, heads=32768, num_splits=2), **SLOT)
    assert received["num_splits"] == 0
    padded = kvcache_call(**NO_NEW, cache_seqlens=None, cache_leftpad=ints(1, 2))
    ops.flash_attn_with_kvcache(**padded, **SLOT)
    assert received["cache_seqlens"].tolist() == [256, 256]


def test_flash_attn_with_kvcache(kernel):
    results = [half(2, 1, 4, 16), half(2, 4, 1).float()]

    def attend(k_cache, k, **_):
        if k is not None:
            k_cache[0, 0] = 9
        return results

    received = kernel("mha_fwd_kvcache", attend)
    k_cache, v_cache = half(2, 2, 2, 256, 16).transpose(2, 3)
    short = {"q": half(2, 1, 4, 16), "k_cache": k_cache, "v_cache": v_cache}
    assert torch.equal(ops.flash_attn_with_kvcache(**short, **SLOT), results[0])
    tensors = {
        "k": half(2, 1, 2, 16),
        "v": half(2, 1, 2, 16),
        "cache_seqlens": ints(5, 3),
        **rotary(256),
        "cache_batch_idx": ints(1, 0),
        "cache_leftpad": ints(0, 1),
        "block_table": None,
        "alibi_slopes": torch.ones(4),
    }
    plain = {"softmax_scale": 0.25, "causal": False, "softcap": 0, "rotary_interleaved": False}
    absent = dict.fromkeys([*tensors, "out"])
    assert_passed(received, **short, **absent, **plain, left=-1, right=-1, num_splits=0)

    options = {"softmax_scale": 0.5, "causal": False, "softcap": 30.0, "rotary_interleaved": True}
    long = {**short, **tensors, **options, "num_splits": 6}
    ours = {"window_size": (7, 2), "return_softmax_lse": True}
    out, lse = ops.flash_attn_with_kvcache(**long, **ours, **SLOT)
    assert torch.equal(out, results[0])
    assert torch.equal(lse, results[1])
    assert_passed(received, **long, out=None, left=7, right=2)
    paged = {**long, **PAGES, "cache_batch_idx": None, "cache_leftpad": None}
    ops.flash_attn_with_kvcache(**paged, **ours, **SLOT)
    assert_passed(received, **paged, out=None, left=7, right=2)

    stepped = half(2, 256, 2, 32)[..., ::2]
    for length in (4, np.int64(6)):
        changes = {"cache_seqlens": length, "k_cache": stepped}
        ops.flash_attn_with_kvcache(**{**long, **changes}, **ours, **SLOT)
        torch.testing.assert_close(received["cache_seqlens"], ints(length, length))
    assert received["k_cache"].stride(-1) == 1
    assert (stepped[0, 0] == 9).all()
    narrow = {"rotary_cos": half(256, 4), "rotary_sin": half(256, 4)}
    declined(
        ops.flash_attn_with_kvcache, "`rotary_cos` needs a width", **{**long, **narrow}, **ours
    )


@pytest.mark.parametrize("name", ["awq_marlin_repack", "gptq_marlin_repack"])
def test_marlin_repacks(kernel, name):
    kernel(name, lambda **given: getattr(ops, name)(**given, implementation_index=8))
    for layout in ("dense", "transposed"):
        check_on_arrays(name, dtypes.int32, TEST_SLOT, layout)


def test_get_cutlass_moe_mm_data(kernel, monkeypatch):
    function, received = ops.get_cutlass_moe_mm_data, kernel("get_cutlass_moe_mm_data", ignore)
    arguments = {"topk_ids": words(2, 2), "num_experts": 4, "n": 96, "k": 40}
    shapes = {
        "expert_offsets": (5,),
        "problem_sizes1": (4, 3),
        "problem_sizes2": (4, 3),
        "input_permutation": (4,),
        "output_permutation": (4,),
        "blockscale_offsets": (5,),
    }
    outputs = {name: words(*shape) for name, shape in shapes.items()}
    function(**arguments, **outputs, **SLOT)
    assert_passed(received, **arguments, **outputs)
    declined(function, "`is_gated` to be true", **arguments, is_gated=False)
    declined(function, "must not be empty", **{**arguments, "topk_ids": words(0, 2)})
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 9))
    declined(function, "compute capability 9.0 or later, and cpu has 8.9", **arguments)


@pytest.mark.parametrize(("name", "factor"), [("topk_softmax", ()), ("topk_sigmoid", (1.0,))])
def test_gating(kernel, name, factor):
    function, received = getattr(ops, name), kernel(name, ignore)
    scores, bias = half(3, 8), torch.ones(8)
    outputs = torch.empty(3, 2), words(3, 2), words(3, 2)
    function(half(0, 8), bias, None, True, *factor, *(out[:0] for out in outputs), **SLOT)
    assert not received
    function(scores, bias, None, True, *factor, *outputs, **SLOT)
    named = zip(("topk_weights", "topk_indices", "token_expert_indices"), outputs, strict=True)
    assert_passed(received, gating_output=scores, bias=bias, renormalize=True, **dict(named))
    declined(function, "`is_padding`", scores, bias, torch.ones(3).bool(), True, *factor, *outputs)
    declined(function, "bias` needs the dtype", scores, bias.half(), None, True, *factor, *outputs)
    if factor:
        declined(function, "to be 1, got 2.5", scores, bias, None, True, 2.5, *outputs)


def test_the_legacy_topk_softmax(kernel):
    def choose(gating_output, topk_weights, topk_indices, token_expert_indices, renormalize, bias):
        outputs = topk_weights, topk_indices, token_expert_indices
        ops.topk_softmax(gating_output, bias, None, renormalize, *outputs, implementation_index=8)

    kernel("topk_softmax", choose)
    check_on_arrays("topksoftmax_infinilm", dtypes.float32, TEST_SLOT, "transposed")


@pytest.mark.parametrize("scoring_func", [0, 1])
def test_grouped_topk(kernel, scoring_func):
    results = half(3, 4), words(3, 4)
    received = kernel("grouped_topk", lambda **_: results)
    scores, bias = half(3, 72), half(72).float()
    values, indices = ops.grouped_topk(scores, bias, 3, 2, 4, True, 2.5, scoring_func, **SLOT)
    torch.testing.assert_close((values, indices), (results[0].float(), results[1]))
    scored = (1 / (1 + (-scores.double()).exp())).half() if scoring_func else scores
    torch.testing.assert_close(received.pop("scores"), scored)
    torch.testing.assert_close(received.pop("scores_with_bias"), scored + bias.half())
    numbers = {"n_group": 3, "topk_group": 2, "topk": 4, "routed_scaling_factor": 2.5}
    assert received == {**numbers, "renormalize": True}
    declined(ops.grouped_topk, "at most 32, got 36", scores, bias, 36, 2, 4, True, 2.5, 0)
    declined(ops.grouped_topk, "at most 32, got 33", scores, bias, 3, 2, 33, True, 2.5, 0)


def test_moe_wna16_gemm(kernel):
    received = kernel("moe_wna16_gemm", lambda **_: half(1))
    arguments = {
        "input": half(1, 128),
        "b_qweight": words(2, 16, 64).byte(),
        "b_scales": half(2, 16, 4),
        "b_qzeros": words(2, 8, 4).byte(),
        "topk_weights": torch.ones(1, 2),
        "sorted_token_ids": ints(0, 2, 2, 1, 2, 2),
        "expert_ids": ints(0, 1),
        "num_tokens_post_pad": ints(6),
        "top_k": 2,
        "bit": 4,
        "output": half(1, 2, 16),
    }
    tiles = {"block_size_m": 3, "block_size_n": 16, "block_size_k": 64}
    ops.moe_wna16_gemm(**arguments, **tiles, **SLOT)
    assert_passed(received, **arguments, **{name.upper(): size for name, size in tiles.items()})
    for name, size in (("block_size_m", 65), ("block_size_n", 12), ("block_size_k", 96)):
        declined(ops.moe_wna16_gemm, f"`{name}` needs", **arguments, **{**tiles, name: size})


def test_moe_wna16_marlin_gemm(kernel):
    returned = []
    received = kernel("moe_wna16_marlin_gemm", lambda **_: returned[0])
    arguments = {
        "a": words(3, 32).char(),
        "b_q_weight": words(2, 2, 128),
        "b_bias_or_none": half(2, 64),
        "b_scales": half(2, 1, 64),
        "a_scales": torch.ones(3, 1),
        "global_scale": None,
        "b_zeros_or_none": words(2, 1, 8),
        "g_idx_or_none": words(2, 32),
        "perm_or_none": words(2, 32),
        "workspace": words(4),
        "sorted_token_ids": words(16),
        "expert_ids": ints(0, 1),
        "num_tokens_past_padded": ints(16),
        "topk_weights": torch.ones(3, 2),
        "b_type_id": 1125899906843648,
        "moe_block_size": 8,
        "top_k": 2,
        "size_m": 3,
        "size_n": 64,
        "size_k": 32,
        "thread_k": 128,
        "thread_n": 256,
        "blocks_per_sm": -1,
    }
    flags = ("mul_topk_weights", "is_full_k", "use_atomic_add", "use_fp32_reduce")
    function, out = ops.moe_wna16_marlin_gemm, half(6, 64)
    returned.append(out)
    for chosen in flags:
        arguments |= {"is_zp_float": False, **{flag: flag == chosen for flag in flags}}
        function(**arguments, out=out, **SLOT)
        assert_passed(received, **arguments, c_or_none=out)
    with pytest.raises(RuntimeError, match="another tensor than `out`"):
        function(**arguments, out=out.clone(), **SLOT)
    declined(function, "`global_scale`", **{**arguments, "global_scale": half(1)})
    float4 = {"b_type_id": 562949953487106, "b_zeros_or_none": None}
    declined(function, "float4_e2m1f", **{**arguments, **float4})

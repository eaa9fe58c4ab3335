"""What shared code does around an adapter, and the glue under it."""

import itertools
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import infini
from infini import conformance, ops
from infini.backends import REGISTRY
from infini.backends.linked import glue, prototypes, providers, resolution, toolchain
from infini.backends.linked.shipped.cpu.torch_cpu import TORCH_CPU
from infini.core import dtypes, settings
from infini.core.platforms import CPU, PLATFORMS
from infini.dispatch.selection import LINKED_SLOTS
from tests.backends.linked import support
from tests.backends.linked.support import TEST_SLOT
from tests.support.operators import TESTED, cases_with_references, check_on_arrays

SILU = {"symbol": "at::cpu::silu_out(at::Tensor&, at::Tensor const&)", "returns": "at::Tensor&"}
SLOT = {"implementation_index": TEST_SLOT}


def link(operator, **others):
    """With the signature of the shipped example, whose glue it therefore shares."""
    return infini.link(
        operator, platform="cpu", slot=TEST_SLOT, library=TORCH_CPU, **SILU, **others
    )


def spy(**others):
    seen = []

    @link("silu", **others)
    def adapter(silu_out, input, out):
        seen[:] = input, out
        silu_out(out, input)

    return seen


def test_an_adapter_gets_the_defaults_and_each_calls_numbers():
    seen = []

    @link("top_k_top_p_sampling_from_logits")
    def adapter(unused, top_k, top_p, filter_apply_order, deterministic, out):
        seen.append((top_k, top_p, filter_apply_order, deterministic))
        out.zero_()

    filters = (5, 0.5), (7, 0.25), (None, None)
    for logits in (torch.ones(2, 9), np.ones((2, 9))):
        seen.clear()
        for k, p in filters:
            ops.top_k_top_p_sampling_from_logits(logits, k, p, **SLOT)
        assert seen == [(k, p, "top_k_first", True) for k, p in filters]


def test_the_example_of_the_docs():
    page = (Path(__file__).parents[3] / "docs/linking.md").read_text()
    names, x = {"__name__": "example"}, torch.linspace(-5, 5, 11)
    try:
        exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
        with infini.profile() as profile:
            assert torch.equal(ops.relu(x), x.relu())
    finally:
        infini.prefer()
    assert [row.slot for row in profile.rows if row.operator == "relu"] == [21]
    assert torch.equal(ops.sigmoid(x, implementation_index=16), x.sigmoid())
    assert names["declines"](x.double().numpy())
    assert names["declines"](x.numpy()) is None


def test_active_providers_pass_the_cases_that_they_accept(platform):
    """On any machine those are the CPU's, and on a vendor's also the vendor's libraries."""
    passed = set()
    for name, contract in TESTED.items():
        slots = [slot for slot in REGISTRY.slots(contract, platform) if slot in LINKED_SLOTS]
        for slot, dtype in itertools.product(slots, contract.tested_dtypes):
            for case, expected in cases_with_references(name, dtype):
                try:
                    actual = conformance.run_on_device(contract, case, slot, platform.device_type)
                except NotImplementedError as error:
                    if name == "silu" or not conformance.is_declined(error):
                        raise
                else:
                    conformance.compare(contract, case, dtype, actual, expected)
                    passed.add(name)
    assert platform is not CPU or {"silu", "gemm", "matmul", "linear"} <= passed


@pytest.mark.parametrize("layout", ["padded", "transposed", "reversed"])
def test_the_cpu_example_on_strided_arrays_with_guard_bytes(layout):
    check_on_arrays("silu", dtypes.bfloat16, 16, layout, misalignment=1)


def test_dense_torch_tensors_are_handed_over_as_they_are():
    seen, x, out = spy(), torch.randn(4, 1, 8)[1:], torch.empty(3, 1, 8)
    ops.silu(x, out, **SLOT)
    assert seen[0] is x
    assert seen[1] is out
    assert ops.silu(input=x, **SLOT) is seen[1]


def test_dense_arrays_are_not_copied():
    seen, x, out = spy(), np.ones(5, np.float32), np.zeros(5, np.float32)
    ops.silu(x, out, **SLOT)
    assert [tensor.data_ptr() for tensor in seen] == [x.ctypes.data, out.ctypes.data]


@pytest.mark.parametrize("strided", [(), ("input", "out")])
@pytest.mark.parametrize("step", [1, 2])
def test_strided_tensors_are_staged_unless_the_library_takes_them(strided, step):
    seen, buffer = spy(strided=strided), torch.full((3, 20), 7.0)
    x, out = torch.randn(3, 20)[:, :8:step], buffer[:, :8:step]
    expected = buffer.clone()
    expected[:, :8:step] = F.silu(x)
    ops.silu(x, out, **SLOT)
    torch.testing.assert_close(buffer, expected)
    assert [tensor.is_contiguous() for tensor in seen] == [not strided or step == 2] * 2


def test_what_an_adapter_leaves_of_a_strided_output_is_kept():
    link("silu")(lambda silu_out, input, out: silu_out(out[0], input[0]))
    out = torch.full((4, 2), 7.0).T
    ops.silu(torch.zeros(2, 4), out, **SLOT)
    assert out.tolist() == [[0] * 4, [7] * 4]


@pytest.mark.parametrize("shift", [0, 1])
def test_an_input_that_the_output_overlaps_is_read_first(shift):
    link("silu")(lambda silu_out, input, out: silu_out(out.fill_(9), input))
    buffer = torch.arange(9.0)
    ops.silu(buffer[:8], buffer[shift:][:8], **SLOT)
    torch.testing.assert_close(buffer[shift:][:8], F.silu(torch.arange(8.0)))


def test_numbers_change_without_a_new_plan_and_constants_keep_their_places():
    seen, planned = [], []

    @link("rms_norm", declines=lambda device, weight: planned.append((device, weight)))
    def adapter(function, eps, out):
        seen.append(eps)

    x, weight, out = torch.ones(2, 4), torch.ones(4).half(), torch.ones(2, 4)
    for eps in ((0.5,), (3.0,), ()):
        ops.rms_norm(x, weight, *eps, out, **SLOT)
    assert seen == [0.5, 3.0, 1e-6]
    assert [(str(d), w.shape, w.dtype, w.is_meta) for d, w in planned] == [
        ("cpu", (4,), torch.float16, True)
    ] * 2


def test_a_call_that_one_provider_declines_goes_to_the_next(monkeypatch):
    seen = spy(declines=lambda input: "it is too long" if len(input) > 2 else None)
    infini.link("silu", platform="cpu", slot=31, library=TORCH_CPU, **SILU)(
        lambda function, out: out.fill_(31)
    )
    monkeypatch.setattr(REGISTRY._selection, "has_slot", lambda name, slot: slot >= TEST_SLOT)
    ops.Silu.clear_cache()
    assert ops.silu(torch.zeros(3)).tolist() == [31] * 3
    assert ops.silu(torch.zeros(2)) is seen[1]
    with pytest.raises(NotImplementedError, match=r"slot 30 \(torch_cpu\): it is too long"):
        ops.silu(torch.zeros(3), **SLOT)


def test_float8_reaches_only_an_adapter_that_names_its_scales():
    seen = []
    infini.link("reshape_and_cache_flash", platform="cpu", slot=TEST_SLOT)(
        lambda key, key_cache: seen.append("copies")
    )
    infini.link("reshape_and_cache_flash", platform="cpu", slot=31)(
        lambda k_scale, v_scale, kv_cache_dtype, key_cache: seen.append(kv_cache_dtype)
    )
    key, scale = np.ones((1, 1, 4), "f"), np.ones(1, "f")
    tokens = key, key, np.array([0]), scale, scale
    floats, codes = (np.zeros((2, 1, 1, 1, 4), dtype) for dtype in ("f", "u1"))
    ops.reshape_and_cache_flash(*tokens, "auto", *floats, **SLOT)
    with pytest.raises(NotImplementedError, match="its adapter does not name `k_scale`"):
        ops.reshape_and_cache_flash(*tokens, "fp8", *codes, **SLOT)
    ops.reshape_and_cache_flash(*tokens, "fp8", *codes, implementation_index=31)
    assert seen == ["copies", "fp8"]


def test_a_provider_meets_no_mixed_dtypes_and_no_mask_that_it_does_not_name():
    adapters = {"reshape_and_cache_flash": lambda key_cache: 0, "paged_attention": lambda out: 0}
    for name, adapter in adapters.items():
        infini.link(name, platform="cpu", slot=TEST_SLOT)(adapter)
    token, (keys, values) = np.ones((1, 1, 4), "f"), np.zeros((2, 1, 1, 1, 4), np.float16)
    tables = np.array([0, 1]), np.array([1]), np.array([[0]])
    with pytest.raises(NotImplementedError, match="`key` is float32 and `key_cache` float16"):
        ops.reshape_and_cache_flash(
            token, token, np.array([0]), key_cache=keys, value_cache=values, **SLOT
        )
    with pytest.raises(NotImplementedError, match="`q` is float32 and `key_cache` float16"):
        ops.paged_attention(token, keys, values, *tables, **SLOT)
    with pytest.raises(NotImplementedError, match="its adapter does not name `mask`"):
        ops.paged_attention(keys[0], keys, values, *tables, mask=np.ones((1, 1), bool), **SLOT)


def test_a_provider_meets_no_number_for_a_tensor_and_no_wider_residual():
    x = np.ones((1, 4), np.float16)
    for name, arguments, reason in (
        ("mul", (x, 0.5), "`other` is a number"),
        ("where", (x > 0, 0.5, x, x), "`input` is a number"),
        ("fused_add_rms_norm", (x, x.astype("f"), None, 0.1), "`residual` has another dtype"),
    ):
        adapter = (lambda input, residual: 0) if "norm" in name else lambda out: 0
        infini.link(name, platform="cpu", slot=TEST_SLOT)(adapter)
        with pytest.raises(NotImplementedError, match=reason):
            getattr(ops, name)(*arguments, **SLOT)


def test_rotary_sections_do_not_reach_an_adapter_that_knows_none():
    infini.link("rotary_embedding", platform="cpu", slot=TEST_SLOT)(lambda query: query.fill(1))
    query = np.zeros((3, 6), "f")
    arguments = query, None, np.ones((1, 6), "f"), 6, True
    with pytest.raises(NotImplementedError, match="its adapter does not name `mrope_section`"):
        ops.rotary_embedding(np.zeros((3, 3), int), *arguments, mrope_section=[1, 1, 1], **SLOT)
    ops.rotary_embedding(np.zeros(3, int), *arguments, **SLOT)
    assert query.all()


def test_a_legacy_name_gets_every_linked_slot_of_its_target():
    for slot in (TEST_SLOT, 31):
        infini.link("silu_and_mul", platform="cpu", slot=slot, library=TORCH_CPU, **SILU)(
            lambda function, out: out.fill_(5)
        )
    assert ops.SiluAndMulInfinilm.active_implementation_indices("cpu")[-2:] == [TEST_SLOT, 31]
    assert ops.silu_and_mul_infinilm(torch.zeros(1, 2), **SLOT) == 5


def test_lists_of_tensors_and_rules_on_contents():
    link("cat")(lambda function, tensors, dim, out: torch.cat(tensors, dim, out=out))
    assert ops.cat([torch.ones(1), torch.zeros(4)[::2]], 0, **SLOT).tolist() == [1, 0, 0]
    link("embedding")(lambda function, out: out.fill_(1))
    out = torch.zeros(1, 2)
    with pytest.raises(IndexError, match="embedding: `input`"):
        ops.embedding(torch.tensor([3]), torch.ones(3, 2), out, **SLOT)
    assert not out.any()


def test_an_empty_call_does_not_reach_the_library():
    seen = spy()
    assert ops.silu(torch.empty(0, 4), **SLOT).shape == (0, 4)
    assert not seen


@pytest.mark.parametrize("autocast", [False, True])
def test_autograd_and_autocast_are_not_involved(autocast):
    link("linear")(lambda function, input, weight, out: out.copy_(input @ weight.T))
    x, weight = torch.full((1, 1), 1 + 2**-12), torch.nn.Parameter(torch.ones(1, 1))
    with torch.inference_mode():
        inference_tensor = torch.empty(1, 1)
    for out in (torch.empty(1, 1), torch.empty(1, 1, requires_grad=True), inference_tensor):
        with torch.autocast("cpu", enabled=autocast):
            ops.linear(x, weight, None, out, **SLOT)
        assert torch.equal(out, x)
        assert out.grad_fn is None
    assert torch.is_grad_enabled()


@pytest.fixture
def describe(vendors, monkeypatch):
    """Both of its glue's sources include Neuware's half types, so they need the forced header."""
    monkeypatch.setenv("NEUWARE_HOME", str(support.NEUWARE))
    library = infini.Library("types", distribution="flash-attn", glob="flash_attn_2*.so")
    where = {"platform": "cambricon", "slot": TEST_SLOT, "library": library}
    where["headers"] = ["vendor_types.h"]
    infini.link("relu", **where, symbol="describe(bool)", returns="VendorMode")(lambda f: None)
    infini.link(
        "silu",
        **where,
        symbol="describe(std::__cxx11::basic_string<char, std::char_traits<char>, "
        "std::allocator<char> > const&, c10::ArrayRef<long>, std::optional<double>, "
        "std::vector<at::Tensor, std::allocator<at::Tensor> >, c10::ScalarType, unsigned char, "
        "VendorMode, __half, float const*, c10::Device, c10::SymInt, c10::Scalar const&, "
        "std::basic_string_view<char, std::char_traits<char> >, "
        "std::optional<c10::ArrayRef<long> >)",
        returns="std::tuple<std::string, bool>",
    )(lambda function: None)
    provider, x = providers.PROVIDERS["silu", "cambricon", TEST_SLOT], torch.tensor([2.5])

    def call(text, scale=None, small=200):
        function = resolution.function(provider)
        rest = (1, 6.0, x.data_ptr(), x.device, 11, 0.25, "view", [5])
        return function(text, (3, 4), scale, [x, x], torch.int8, small, *rest)

    return call


def test_threads_that_call_first_together_pass_every_type_without_the_gil(describe):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(describe, "abcd", (None, 0.5, 2, None)))
    lines = [
        f"{start} 2 Char 200 1 6 2.5 cpu 11 0.25 view [5]"
        for start in ("a [3, 4] -1", "b [3, 4] 0.5", "c [3, 4] 2")
    ]
    assert results[:3] == [(line, False) for line in lines]


def test_an_overload_that_returns_an_enum(describe):
    mode = resolution.function(providers.PROVIDERS["relu", "cambricon", TEST_SLOT])
    assert [repr(mode(is_fast)) for is_fast in (False, True)] == ["0", "1"]


def test_cpp_exceptions_arrive_as_pythons(describe):
    with pytest.raises(RuntimeError, match=r"thrown in C\+\+"):
        describe("throw")
    with pytest.raises(RuntimeError, match="unknown exception"):
        describe("throw an int")
    for small in (256, -1):
        with pytest.raises(
            ValueError, match=rf"{small} does not fit its C\+\+ parameter of 8 bits"
        ):
            describe("a", small=small)


def silu_glue(platform=CPU, headers=(), root=Path()):
    return glue.Glue([prototypes.parse(*SILU.values(), headers)], platform, root)


def test_cached_glue_needs_no_compiler_unless_it_is_damaged(tmp_path, monkeypatch):
    ops.silu(torch.ones(1), implementation_index=16)
    key = silu_glue()._key
    entry = (settings.cache_directory() / key).read_bytes()
    monkeypatch.setenv("INFINI_OPS_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CXX", "absent++")
    monkeypatch.setattr(glue, "_loaded", {})
    (tmp_path / key).touch(0o600)
    (tmp_path / key).write_bytes(entry)
    silu_glue().check_obtainable()
    (tmp_path / key).write_bytes(entry[:-1])
    with pytest.raises(providers.Inactive, match=r"no C\+\+ compiler"):
        silu_glue().check_obtainable()


def test_glue_is_keyed_by_torch_abi_flags_and_headers(tmp_path, monkeypatch):
    keys = [silu_glue()._key, silu_glue(PLATFORMS["cambricon"])._key]
    for text in ("// one", "// two"):
        (tmp_path / "theirs.h").write_text(text)
        keys.append(silu_glue(CPU, ("theirs.h",), tmp_path)._key)
    monkeypatch.setenv("CXXFLAGS", "-g")
    keys.append(silu_glue()._key)
    monkeypatch.setattr(torch, "__version__", "9.0")
    keys.append(silu_glue()._key)
    abi = torch.compiled_with_cxx11_abi()
    monkeypatch.setattr(torch, "compiled_with_cxx11_abi", lambda: not abi)
    assert len({*keys, silu_glue()._key}) == 7


@pytest.mark.usefixtures("nothing_compiled")
def test_signatures_compile_apart_and_at_once_and_a_failure_is_not_retried(tmp_path, monkeypatch):
    compiler = tmp_path / "compiler.py"
    compiler.write_text("""if True:
    import os, sys, time
    started = os.path.join(os.path.dirname(__file__), "started")
    open(os.path.join(started, str(os.getpid())), "w").close()
    for _ in range(6000):
        if len(os.listdir(started)) > 1:
            sys.exit("error: both have started")
        time.sleep(0.01)""")
    (tmp_path / "started").mkdir()
    monkeypatch.setenv("CXX", f"{sys.executable} {compiler}")
    monkeypatch.setattr(toolchain.threads, "get_num_threads", lambda: 4)
    link("sigmoid")(lambda function: None)
    other = {"symbol": "at::cpu::silu(at::Tensor const&)", "returns": "at::Tensor"}
    infini.link("silu", platform="cpu", slot=TEST_SLOT, library=TORCH_CPU, **other)(lambda f: None)
    for function in (ops.silu, ops.sigmoid):
        with pytest.raises(NotImplementedError, match=r"compiling the glue fails .*\nerror: both"):
            function(torch.ones(1), **SLOT)
    assert len(list((tmp_path / "started").iterdir())) == 2

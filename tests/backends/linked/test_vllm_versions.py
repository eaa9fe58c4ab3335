"""The vLLM providers against each version's schemas, with kernels that slot 8 stands in for.

One process cannot load two versions, so each is defined from Python, in a scope of its own.
"""

import contextlib
import dataclasses
import json
import shutil

import pytest
import torch

from infini import cli, conformance, ops
from infini.backends.linked import providers, resolution, schema_probe, schemas
from infini.cli.commands import info
from infini.core import dtypes
from infini.core.contract import CONTRACTS
from tests.backends.linked import support
from tests.backends.linked.support import TEST_SLOT
from tests.support.layouts import Guarded
from tests.support.operators import cases_with_references

pytestmark = pytest.mark.usefixtures("nothing_compiled")
SLOT, TORCH = {"implementation_index": TEST_SLOT}, {"implementation_index": 8}


def repack(name):
    def kernel(b_q_weight, size_k, size_n, num_bits, is_a_8bit=False, **order):
        if name == "gptq_marlin_repack":
            order.setdefault("perm", torch.empty(0, dtype=torch.int32))
        sizes = {"size_k": size_k, "size_n": size_n, "num_bits": num_bits, "is_a_8bit": is_a_8bit}
        return getattr(ops, name)(b_q_weight, **order, **sizes, **TORCH)

    return kernel


def gating(name):
    def kernel(gating_output, renormalize, bias=None, is_padding=None, **others):
        assert is_padding is None or is_padding.dtype == torch.bool
        factor = [others.get("routed_scaling_factor", 1.0)] * (name == "topk_sigmoid")
        outputs = map(others.get, ("topk_weights", "topk_indices", "token_expert_indices"))
        getattr(ops, name)(gating_output, bias, is_padding, renormalize, *factor, *outputs, **TORCH)

    return kernel


def grouped_topk(scores, bias, n_group, is_padding=None, **others):
    assert is_padding is None
    assert bias.dtype == scores.dtype
    return ops.grouped_topk(scores, bias, num_expert_group=n_group, **others, **TORCH)


def get_cutlass_moe_mm_data(is_gated=True, **given):
    is_recent = "sorted_expert_ids" in given
    assert given.pop("sorted_expert_ids", None) is None
    ops.get_cutlass_moe_mm_data(**given, is_gated=is_gated, **TORCH)
    if is_recent:
        routes = given["topk_ids"].flatten()
        given["output_permutation"][routes < 0] = len(routes)


def rms_norm(result, input, weight, epsilon):
    assert 2 <= input.ndim <= 4
    ops.rms_norm(input, weight, epsilon, result, **TORCH)


KERNELS = {
    **{name: repack(name) for name in ("awq_marlin_repack", "gptq_marlin_repack")},
    **{name: gating(name) for name in ("topk_softmax", "topk_sigmoid")},
    "grouped_topk": grouped_topk,
    "get_cutlass_moe_mm_data": get_cutlass_moe_mm_data,
    "silu_and_mul": lambda result, input: ops.silu_and_mul(input, result, **TORCH),
    "rms_norm": rms_norm,
}


@pytest.fixture
def install(site, plain, monkeypatch):
    """`install(operators)` makes them vLLM's, and gives the CPU a platform's providers."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.ops, "load_library", lambda path: None)
    scope = "stand_in_vllm"

    def rescoped(form):
        return form._replace(schema=form.schema and f"{scope}::{form.schema.partition('::')[2]}")

    def run(operators, platform="nvidia", **kernels):
        support.install(site, "vllm")
        (site / "vllm").mkdir()
        library = stack.enter_context(torch.library._scoped_library(scope, "FRAGMENT"))
        for name, (file, schema) in operators.items():
            shutil.copy(plain, site / "vllm" / f"{file}.abi3.so")
            library.define(schema)
            for key in ("CPU", "CUDA", "PrivateUse1"):
                library.impl(name, by_name(f"{scope}::{name}", (KERNELS | kernels).get(name)), key)

        def probe(file, platform, expected):
            here = {
                name for name, each in operators.items() if file.name.startswith(f"{each.file}.")
            }
            return [
                schema_probe.problem(torch, schema, key)
                if (name := schema.partition("(")[0]).partition("::")[2] in here
                else f"{schema_probe.NOT_REGISTERED} {name}"
                for schema, key in expected
            ]

        monkeypatch.setattr(schemas, "_probe", probe)
        for provider in providers.declared(platform):
            if provider.library.distribution == "vllm":
                moved = {"platform": "cpu", "slot": TEST_SLOT}
                forms = tuple(map(rescoped, provider.forms))
                providers.add(dataclasses.replace(provider, **moved, forms=forms))

    with contextlib.ExitStack() as stack:
        yield run


def by_name(qualified, kernel):
    """The dispatcher leaves out the last arguments where they have their defaults."""
    arguments = torch._C._get_schema(qualified, "").arguments
    defaults = {argument.name: argument.default_value for argument in arguments}
    return lambda *values: kernel(**defaults | dict(zip(defaults, values, strict=False)))


def inactive():
    moved = [each for each in providers.declared("cpu") if each.slot == TEST_SLOT]
    return {each.operator: reason for each in moved if (reason := support.reason(each.operator))}


TOO_OLD = {
    11: {"topk_softmax", "topk_sigmoid", "moe_wna16_marlin_gemm"},
    12: {"topk_sigmoid", "moe_wna16_marlin_gemm"},
    14: {"topk_sigmoid"},
}


@pytest.mark.parametrize("minor", [11, 12, 14, 16, 19, 20, 24, 26, 27, 30, 36])
def test_each_version_is_found(install, minor):
    operators = support.vllm_schemas(minor)
    install(operators)
    assert inactive().keys() == TOO_OLD.get(minor, set())
    for name in operators.keys() - inactive().keys() - {"silu_and_mul", "rms_norm"}:
        found = resolution.resolve(providers.PROVIDERS[name, "cpu", TEST_SLOT])
        assert found.file.name == f"{operators[name].file}.abi3.so"
        assert found.form.schema.endswith(f"::{operators[name].schema}")


def run_cases(name, dtype):
    """Compares the calls that are served with float64. Returns why the others are declined."""
    served, reasons = 0, set()
    for case, expected in cases_with_references(name, dtype):
        guarded = Guarded("dense")
        arguments = conformance.map_tensors(guarded, case.arguments)
        try:
            getattr(ops, name)(**arguments, **SLOT)
        except NotImplementedError as error:
            reasons.add(str(error))
            continue
        served += 1
        conformance.compare(CONTRACTS[name], case, dtype, arguments, expected)
        guarded.check()
    assert served
    return reasons


@pytest.mark.parametrize(
    ("name", "minor", "lacking"),
    [
        ("awq_marlin_repack", 33, set()),
        ("awq_marlin_repack", 36, {"is_a_8bit"}),
        ("gptq_marlin_repack", 11, {"is_a_8bit"}),
        ("gptq_marlin_repack", 29, set()),
        ("gptq_marlin_repack", 30, {"perm"}),
        ("gptq_marlin_repack", 36, {"perm", "is_a_8bit"}),
        ("get_cutlass_moe_mm_data", 18, {"is_gated"}),
        ("get_cutlass_moe_mm_data", 20, set()),
        ("get_cutlass_moe_mm_data", 36, set()),
        ("topk_softmax", 36, set()),
        ("topk_sigmoid", 36, set()),
        ("grouped_topk", 12, set()),
        ("grouped_topk", 36, set()),
    ],
)
def test_a_version_serves_all_but_what_it_lacks(install, name, minor, lacking):
    install(support.vllm_schemas(minor))
    dtype = dtypes.float16 if "topk" in name else dtypes.int32
    reasons = [
        reason.partition("this version of vLLM needs `") for reason in run_cases(name, dtype)
    ]
    assert {rest.partition("`")[0] for _, found, rest in reasons if found} == lacking


@pytest.mark.parametrize(
    ("name", "minor", "lacking"),
    [
        ("topk_softmax", 14, {"bias", "is_padding"}),
        ("topk_softmax", 26, {"is_padding"}),
        ("topk_softmax", 27, set()),
        ("topk_sigmoid", 25, {"routed_scaling_factor", "is_padding"}),
        ("topk_sigmoid", 26, {"is_padding"}),
        ("topk_sigmoid", 27, set()),
    ],
)
def test_each_option_of_gating(install, name, minor, lacking):
    install(support.vllm_schemas(minor))
    logits, is_sigmoid = torch.tensor([[0.0, 1], [2, 0]]), name == "topk_sigmoid"
    scores = logits.double().sigmoid() if is_sigmoid else logits.double().softmax(1)
    marks = torch.tensor([2, 0], dtype=torch.uint8)
    for option, bias, padding, factor, experts in [
        (None, None, None, 1.0, [1, 0]),
        ("bias", torch.tensor([0.0, 5]), None, 1.0, [1, 1]),
        ("is_padding", None, marks, 1.0, [1, 0]),
        ("routed_scaling_factor", None, None, 2.5, [1, 0]),
    ][: 3 + is_sigmoid]:
        weights, (indices, sources) = torch.empty(2, 1), torch.empty(2, 2, 1, dtype=torch.int32)
        arguments = logits, bias, padding, False, *[factor] * is_sigmoid, weights, indices, sources
        if option in lacking:
            with pytest.raises(NotImplementedError, match=f"this version of vLLM needs `{option}`"):
                getattr(ops, name)(*arguments, **SLOT)
            continue
        getattr(ops, name)(*arguments, **SLOT)
        assert indices[:, 0].tolist() == (experts if padding is None else [-1, 0])
        torch.testing.assert_close(weights[:, 0], (factor * scores[[0, 1], experts]).float())


@pytest.mark.parametrize("minor", [33, 36])
def test_a_dropped_route_gets_the_place_after_the_last(install, minor):
    install(support.vllm_schemas(minor))
    ids = torch.tensor([[1, -1], [-1, 0]], dtype=torch.int32)
    assert ops.get_cutlass_moe_mm_data(ids, 2, 8, 8, **SLOT)[4].tolist() == [1, 2, 2, 0]


@pytest.mark.parametrize("minor", [29, 30, 36])
def test_moe_wna16_marlin_gemm(install, minor):
    received = {}
    install(
        support.vllm_schemas(minor),
        moe_wna16_marlin_gemm=lambda **given: received.update(given) or given["c_or_none"],
    )
    ints = {"b_q_weight": (2, 2, 128), "b_zeros_or_none": (2, 1, 8), "workspace": (4,)}
    ints |= {"sorted_token_ids": (16,), "expert_ids": (2,), "num_tokens_past_padded": (1,)}
    ints |= {"g_idx_or_none": (2, 0), "perm_or_none": (2, 0)}
    halves = {"a": (3, 32), "b_bias_or_none": (2, 64), "b_scales": (2, 1, 64)}
    arguments = {name: torch.zeros(shape, dtype=torch.int32) for name, shape in ints.items()}
    arguments |= {name: torch.zeros(shape, dtype=torch.float16) for name, shape in halves.items()}
    arguments |= {"topk_weights": torch.ones(3, 2), "a_scales": None, "global_scale": None}
    arguments |= {"b_type_id": 1125899906843648, "moe_block_size": 8, "top_k": 2}
    arguments |= {"size_m": 3, "size_n": 64, "size_k": 32, "is_zp_float": False}
    arguments |= {"thread_k": 128, "thread_n": 256, "blocks_per_sm": -1}
    flags = ("mul_topk_weights", "is_full_k", "use_atomic_add", "use_fp32_reduce")
    for chosen in flags:
        arguments |= {flag: flag == chosen for flag in flags}
        out = ops.moe_wna16_marlin_gemm(**arguments, **SLOT)
        assert len(received) == {29: 29, 30: 26, 36: 25}[minor]
        passed = {**arguments, "c_or_none": out}
        support.assert_passed(received, **{name: passed[name] for name in received})

    order = dict.fromkeys(("g_idx_or_none", "perm_or_none"), torch.zeros(2, 32, dtype=torch.int32))
    int8 = {"a": torch.zeros(3, 32, dtype=torch.int8), "a_scales": torch.ones(3, 1)}
    for last, changes, rule in ((29, order, "`g_idx_or_none`"), (33, int8, "`a` needs the dtype")):
        refused = pytest.raises(NotImplementedError, match=f"this version of vLLM.* {rule}")
        with refused if minor > last else contextlib.nullcontext():
            ops.moe_wna16_marlin_gemm(**{**arguments, **changes}, **SLOT)


@pytest.mark.parametrize(("port", "minor"), [("metax", 22), ("moore", 36)])
def test_a_port_with_no_exported_functions(install, port, minor):
    install(support.vllm_schemas(minor), port)
    assert not run_cases("silu_and_mul", dtypes.float32)
    assert all("`weight` needs" in reason for reason in run_cases("rms_norm", dtypes.float32))
    for shape in ((8,), (2, 1, 2, 1, 8)):
        result = ops.rms_norm(torch.full(shape, 3.0), torch.arange(8.0), 0.0, **SLOT)
        torch.testing.assert_close(result, torch.arange(8.0).expand(shape))


def with_unknown_repack():
    operators = support.vllm_schemas(36)
    known = operators["awq_marlin_repack"]
    unknown = known._replace(schema=known.schema.replace("num_bits", "num_bits, int layout"))
    return {**operators, "awq_marlin_repack": unknown}


def test_a_stale_library_is_not_taken_for_an_unknown_version(install, site, plain, monkeypatch):
    install(with_unknown_repack())
    shutil.copy(plain, site / "vllm/_C.abi3.so")
    probe = schemas._probe

    def with_stale(file, platform, expected):
        is_stale = file.name == "_C.abi3.so"
        return [None] * len(expected) if is_stale else probe(file, platform, expected)

    monkeypatch.setattr(schemas, "_probe", with_stale)
    assert inactive().keys() == {"awq_marlin_repack"}


def test_link_says_why_an_installed_vllm_is_not_used(install, capsys):
    operators = with_unknown_repack()
    install({name: each for name, each in operators.items() if "moe_C" not in each.file})
    differs = "the schema differs: the library has stand_in_vllm::awq_marlin_repack(Tensor"
    absent = "no file matches vllm/_moe_C*.so in "

    assert cli.main(["link", "--json", "--platform=cpu"]) == 0
    rows = {row["operator"]: row for row in json.loads(capsys.readouterr().out)["providers"]}
    assert rows["awq_marlin_repack"]["reason"].startswith(differs)
    assert rows["awq_marlin_repack"]["reason"].count("the schema differs") == 1
    assert rows["topk_softmax"]["reason"].startswith(absent)
    assert rows["gptq_marlin_repack"]["schema"].endswith(operators["gptq_marlin_repack"].schema)


def test_info_names_the_inactive_providers_of_an_installed_package(site, capsys):
    info._print_inactive(["cpu", "nvidia"])
    assert not capsys.readouterr().out
    support.install(site, "vllm")
    resolution.resolve.cache_clear()
    info._print_inactive(["cpu", "nvidia"])
    assert sorted(capsys.readouterr().out.splitlines()) == [
        "nvidia 16 (vllm) is inactive for awq_marlin_repack, get_cutlass_moe_mm_data, "
        f"gptq_marlin_repack: no file matches vllm/_C_stable_libtorch.*.so in {site}; "
        f"no file matches vllm/_C.*.so in {site}",
        "nvidia 16 (vllm_moe) is inactive for grouped_topk, moe_wna16_gemm, moe_wna16_marlin_gemm, "
        f"topk_sigmoid, topk_softmax: no file matches vllm/_moe_C*.so in {site}",
    ]

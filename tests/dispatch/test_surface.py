"""The module, its functions and classes, and call tracing."""

import inspect
import json
import pickle
import pydoc

import numpy as np
import pytest
import torch

from infini import conformance, ops, samples
from infini.backends.aten import derived
from infini.core.contract import CONTRACTS
from infini.core.signatures import TENSOR_TYPES
from infini.samples.generators import InputGenerator
from tests.support.operators import TESTED
from tests.support.processes import WITHOUT_TORCH, run_python

OUR_ADDITIONS = {
    "causal_conv1d",
    "chain_speculative_sampling",
    "fused_moe",
    "gated_delta_rule",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "layer_norm",
    "merge_attn_states",
    "paged_attention",
    "quantize_and_cache",
    "quantized_embedding",
    "quantized_linear",
    "rms_norm_gated",
    "sample_tokens",
    "selective_scan",
    "top_k_renorm_probs",
    "top_p_renorm_probs",
}


def test_the_operators_of_the_cpp_library_are_all_there():
    functions = {name for name in dir(ops) if name[0].islower()}
    assert len(set(CONTRACTS) - OUR_ADDITIONS - derived.names()) == 64
    assert set(CONTRACTS) - functions == {"moe_wna16_marlin_gemm"}
    assert len(functions - OUR_ADDITIONS) == 548 - 1
    assert len([name for name in dir(ops) if name[0].isupper()]) == len(functions)
    for name in ("TopKTopPSampler", "MoeWna16Gemm", "SpecialI0e", "InternalLinalgDet", "Conv1d"):
        assert getattr(ops, name).active_implementation_indices("cpu")


def test_an_absent_operator_says_why():
    assert not hasattr(ops, "MoeWna16MarlinGemm")
    with pytest.raises(AttributeError, match="needs a package that is not installed"):
        _ = ops.moe_wna16_marlin_gemm
    with pytest.raises(AttributeError, match="did you mean 'rms_norm'"):
        _ = ops.rmsnorm


def test_importing_and_calling_load_no_more_than_they_need():
    code = """
        import sys, numpy, infini.ops
        print(*{"torch", "llvmlite", "rich", "ml_dtypes"} & sys.modules.keys(), end="|")
        assert "infini.jit" not in sys.modules
        infini.ops.silu(numpy.ones(3))
        print(*{"torch", "llvmlite", "rich", "ml_dtypes"} & sys.modules.keys())
    """
    assert run_python(code)[0] == "|llvmlite"


def test_only_the_first_bfloat16_array_is_read_in_python():
    code = """
        import cProfile, numpy, infini.ops, ml_dtypes
        x = numpy.ones(3, ml_dtypes.bfloat16)
        infini.ops.add(x, x, x)
        with cProfile.Profile() as profile:
            infini.ops.add(x, x, x)
        print(x[0], any("readers" in str(entry.code) for entry in profile.getstats()))
    """
    assert run_python(code)[0] == "4 False"


def test_without_torch_only_the_native_operators_exist():
    code = "from infini import ops; print(*dir(ops), ops.Add.active_implementation_indices('cpu'))"
    output, _ = run_python(WITHOUT_TORCH + code)
    assert {"rms_norm", "Gemm", "[0]"} <= set(output.split())
    assert "abs" not in output.split()


def test_functions_describe_themselves():
    assert "rms_norm(input, weight, eps: float, out)" in pydoc.render_doc(ops.rms_norm)
    expected = "(input, weight, bias=None, out=None, *, stream=None, implementation_index=None)"
    assert str(inspect.signature(ops.linear)) == expected
    assert pickle.loads(pickle.dumps(ops.linear)) is ops.linear


def test_the_cpu_ignores_a_stream():
    for stream in (0, 2**47 + 16):
        assert ops.mul(np.full(1, 2.0), np.full(1, 3.0), stream=stream) == 6


def test_slots_by_device():
    assert ops.Gemm.active_implementation_indices("cpu") == [0, 2, 8, 16]  # 16 is OpenBLAS.
    assert ops.Add.active_implementation_indices("cpu") == [0, 1, 8]
    assert ops.Abs.active_implementation_indices("cpu") == [8]
    for name in ("cpu:0", "abacus", ""):
        assert ops.Add.active_implementation_indices(name) == []


def test_a_slot_that_declines_is_passed_over_unless_it_is_named():
    x = torch.ones(2, dtype=torch.complex64)
    assert ops.add(x, x).tolist() == [2, 2]
    with pytest.raises(NotImplementedError, match=r"slot 0 \(native\): `input` is complex64"):
        ops.add(x, x, implementation_index=0)


def test_profiling_hooks_are_those_of_an_ordinary_build():
    assert ops._host_range_profile_compiled() is False
    with pytest.raises(RuntimeError, match="not compiled in"):
        ops._host_range_profile_start()


@pytest.mark.parametrize("name", TESTED)
def test_every_overload_gives_the_same_by_position_by_keyword_and_as_an_instance(name):
    contract = CONTRACTS[name]
    dtype = min(contract.tested_dtypes, key=lambda dtype: dtype.name != "float32")
    cases = {}
    for case in samples.cases(contract, dtype):
        full = conformance.with_outputs(contract, case.arguments, InputGenerator(dtype, name))
        # A short form may be reachable by position only, when a longer one has the same keywords.
        exact = [form for form in contract.signatures if {p.name for p in form} == set(full)]
        arrays = {key for key, value in full.items() if isinstance(value, np.ndarray)}
        if len(exact) > 1 and "other" in full:  # It is a tensor in one form, and a number in one.
            exact = [
                form for form in exact if {p.name for p in form if p.type in TENSOR_TYPES} == arrays
            ]
        for signature in (conformance.bound(contract, full).signature, *exact * (len(exact) == 1)):
            cases.setdefault(signature, case._replace(arguments=full))
        # So may a fallback, when another form has its keywords in another order.
        if contract.fallback in exact and any(
            set(form) == set(contract.fallback) for form in exact if form != contract.fallback
        ):
            cases.setdefault(contract.fallback, case._replace(arguments=full))
    assert set(cases) == set(contract.signatures)

    for signature, case in cases.items():
        built, called, placed, expected = (
            conformance.map_tensors(np.copy, case.arguments) for _ in range(4)
        )
        prepared = getattr(ops, contract.class_name)(*by_position(signature, built))
        assert prepared(*by_position(signature, called)) is None
        assert getattr(ops, name)(*by_position(signature, placed)) is None
        assert getattr(ops, name)(**expected) is None
        np.testing.assert_equal(as_bytes(built), as_bytes(case.arguments))
        for after in (called, placed, expected):
            if case.judge:
                case.judge(after)
            else:
                np.testing.assert_equal(as_bytes(after), as_bytes(expected))


def by_position(signature, arguments):
    return [arguments.get(parameter.name, parameter.default) for parameter in signature]


def as_bytes(arguments):
    return conformance.map_tensors(np.ndarray.tobytes, arguments)


def test_an_instance_keeps_its_eps_for_the_short_form():
    x, out = np.ones((1, 4)), np.zeros((1, 4))
    ops.RmsNorm(x, x[0], 3.0, out)(x, x[0], out)
    assert (out == 0.5).all()


def test_an_instance_takes_all_arguments_by_position():
    x = np.ones((2, 2))
    with pytest.raises(TypeError, match="`out` is missing"):
        ops.Silu(x)
    with pytest.raises(TypeError, match="keyword"):
        ops.Silu(x, out=x)
    with pytest.raises(ValueError, match="silu: `out` needs shape"):
        ops.Silu(x, np.ones(3))


def test_each_function_call_is_traced():
    code = """
        import numpy
        from infini import ops
        x, out = numpy.ones((2, 2)), numpy.ones((2, 2))
        for slot in (None, None, 8):
            ops.rms_norm(x, x[0], out, implementation_index=slot)
        ops.Silu(x, out)(x, out)
        ops.special_erf(x, out)
        ops.internal_linalg_det(x, numpy.ones(()), out, numpy.ones(2, "int32"))
        ops.internal_fft_r2c(x, [1], 0, True, numpy.ones((2, 2), complex))
    """
    lines = run_python(code, INFINI_OPS_TRACE_CALLS="yes")[1].splitlines()
    assert lines[0] == (
        '[INFINI_OPS_TRACE_CALLS] {"operator_name": "RmsNorm", "device_type": "cpu", '
        '"implementation": 0}'
    )
    calls = [json.loads(line.partition(" ")[2]) for line in lines]
    assert [(call["operator_name"], call["implementation"]) for call in calls] == [
        *[("RmsNorm", slot) for slot in (0, 0, 8)],
        ("special::Erf", 8),
        ("internal::linalg::Det", 8),
        ("internal::fft::R2c", 8),
    ]
    code = "import numpy, infini; infini.ops.silu(numpy.ones(2))"
    assert not run_python(code, INFINI_OPS_TRACE_CALLS="0n")[1]

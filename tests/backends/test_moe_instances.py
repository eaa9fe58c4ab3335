"""An instance of a MoE or Marlin class serves only the metadata that it was built with."""

import numpy as np
import pytest

from infini import conformance, ops
from infini.core.contract import CONTRACTS
from tests.support.layouts import Guarded
from tests.support.operators import cases_with_references

# Each with a change that the function accepts.
CHANGES = [
    ("topk_softmax", "renormalize", False),
    ("topk_softmax", "bias", np.zeros(8, np.float32)),
    ("topk_sigmoid", "routed_scaling_factor", 3.5),
    ("grouped_topk", "scoring_func", 0),
    ("grouped_topk", "bias", np.zeros(2, np.float16)),
    ("moe_align_block_size", "num_experts", 255),
    ("get_cutlass_moe_mm_data", "n", 7),
    ("moe_sum", "input", np.zeros((1, 3, 7168), np.float16)),
    ("gptq_marlin_repack", "perm", np.arange(208, dtype=np.int32)),
    ("awq_marlin_repack", "b_q_weight", np.zeros((88, 208), np.int32).T),
]


@pytest.mark.parametrize(
    ("name", "changed", "value"), CHANGES, ids=[f"{row[0]}-{row[1]}" for row in CHANGES]
)
def test_an_instance_runs_on_new_tensors_and_refuses_new_metadata(name, changed, value):
    contract = CONTRACTS[name]
    dtype = contract.tested_dtypes[0]
    case, expected = cases_with_references(name, dtype)[0]
    signature = conformance.bound(contract, case.arguments).signature

    def in_order(arguments):
        return [arguments.get(parameter.name) for parameter in signature]

    first, second, third = (conformance.map_tensors(Guarded(), case.arguments) for _ in range(3))
    instance = getattr(ops, contract.class_name)(*in_order(first))
    assert instance(*in_order(second)) is None
    conformance.compare(contract, case, dtype, second, expected)
    with pytest.raises(ValueError, match=f"`{changed}` needs to be .* when the instance was built"):
        instance(*in_order({**third, changed: value}))
    for untouched in (first, third):
        np.testing.assert_equal(untouched, case.arguments)


def test_the_marlin_product_is_strict_too():
    assert CONTRACTS["moe_wna16_marlin_gemm"].has_strict_instances

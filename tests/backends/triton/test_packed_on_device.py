"""Packed products at sizes whose loops are pipelined, which only a real device runs as such."""

import numpy as np
import pytest
import torch

import infini
from infini import conformance, ops
from infini.contracts.fused_moe import Sizes
from infini.core import dtypes, platforms
from infini.core.contract import CONTRACTS
from infini.samples.fused_moe import moe_arguments
from infini.samples.generators import InputGenerator
from infini.samples.packed import random_weight
from infini.samples.registry import Case

pytestmark = pytest.mark.on_device


def check(platform, name, arguments, draw):
    contract = CONTRACTS[name]
    case = Case(name, conformance.with_outputs(contract, arguments, draw))
    actual = conformance.run_on_device(contract, case, 0, platform.device_type)
    conformance.compare(contract, case, draw.dtype, actual, conformance.reference(contract, case))


@pytest.fixture
def draw(platform):
    if platform is platforms.CPU:
        pytest.skip("needs an accelerator")
    return InputGenerator(dtypes.bfloat16, "on a device")


@pytest.mark.parametrize(
    ("format", "tokens"),
    [
        *[(format, tokens) for format in ("q4_0", "q4_k", "q6_k", "bf16") for tokens in (3, 131)],
        *[("q5_0", 35), ("uint8_g256_float32", 35), ("iq4_xs", 3), ("fp8_g128", 131), ("f32", 3)],
    ],
)
def test_each_tile_and_kind_of_format(platform, draw, format, tokens):
    weight = random_weight(draw, format, 144, 2304)
    check(
        platform, "quantized_linear", {"input": draw.normal(tokens, 2304), "weight": weight}, draw
    )


@pytest.mark.parametrize(("formats", "tokens"), [(("q4_0", "f16"), 1), (None, 200)])
def test_experts(platform, draw, formats, tokens):
    check(platform, "fused_moe", moe_arguments(draw, formats, tokens, 2, Sizes(4, 512, 256)), draw)


def test_a_graph_follows_new_ids_and_drops_wild_ones(platform, draw):
    if platform.device_type != "cuda":
        pytest.skip("the plugins each have graphs of their own")
    arrays = moe_arguments(draw, None, 9, 2, Sizes(4, 512, 256))
    arguments = conformance.on_device(CONTRACTS["fused_moe"], arrays, "cuda")
    arguments |= {name: infini.quantize(arguments[name], "q4_0") for name in ("w1", "w2")}
    out, graph = ops.fused_moe(**arguments), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ops.fused_moe(**arguments, out=out)
    arguments["topk_ids"].copy_(torch.from_numpy(np.resize(np.int32([3, 4, -9, 1]), (9, 2))))
    graph.replay()
    arguments["topk_ids"].copy_(torch.from_numpy(np.resize(np.int32([3, -1, -1, 1]), (9, 2))))
    assert out.any(1).all()
    assert torch.equal(out, ops.fused_moe(**arguments))

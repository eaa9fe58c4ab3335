"""What the products of packed weights compile to, at a language model's sizes."""

import re
import subprocess
import tempfile

import numpy as np
import pytest

import infini
from infini.core import dtypes
from infini.formats.table import FORMATS
from tests.backends.triton.test_bandwidth import empty
from tests.support.triton_targets import TARGETS, compile_launch, launches_on
from tests.support.triton_workers import compiling


def weight(format, rows, columns):
    data = empty(*FORMATS[format].layout.data_shape(rows, columns), dtype=np.uint8)
    return infini.PackedWeight(data, None, format, rows, columns)


def linear(format, tokens, target, dtype=dtypes.bfloat16):
    x, out = (empty(tokens, 4096, dtype=dtype.numpy) for _ in range(2))
    arguments = {"input": x, "weight": weight(format, 4096, 4096), "out": out}
    return launches_on("quantized_linear", arguments, target)


def experts(format, tokens, target):
    """A layer of granite-3.1-1b-a400m."""
    arguments = {
        "hidden_states": empty(tokens, 1024),
        "w1": weight(format, 32 * 1024, 1024) if format else empty(32, 1024, 1024),
        "w2": weight(format, 32 * 1024, 512) if format else empty(32, 1024, 512),
        "topk_weights": empty(tokens, 8, dtype=np.float32),
        "topk_ids": empty(tokens, 8, dtype=np.int32),
        "out": empty(tokens, 1024),
    }
    return launches_on("fused_moe", arguments, target)


def products(launches):
    return [launch for launch in launches if launch.kernel.__name__ == "_product"]


def spilled_bytes(kernel):
    import triton

    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def check_loop(launch, target):
    kernel, is_integer = compile_launch(launch, target), launch.arguments["FLOATS"] is None
    if target == "gfx942":
        assert re.search(r"v_mfma_i32" if is_integer else r"v_mfma_f32", kernel.asm["amdgcn"])
        assert "load_dwordx4" in kernel.asm["amdgcn"]
        return
    ptx, loop = kernel.asm["ptx"], re.search(r"scf\.for.*scf\.yield", kernel.asm["ttgir"], re.S)[0]
    assert re.search(r"mma.*\.s32\.s8\.s8" if is_integer else r"mma.*\.f32\.bf16\.bf16", ptx)
    assert ("wgmma" in ptx) == (target == "sm_90" and launch.arguments["TOKENS"] == 128)
    # Every load is fetched ahead, and no operand passes through shared memory a second time.
    assert not re.findall(r"tt\.load|ttg\.local_alloc", loop)
    # The weight and the input each come in wide copies. In prefill, a step has too few bytes of
    # a 4-bit weight for each thread to take 16.
    copies = re.findall(r"async_copy_global_to_local.*contiguity = (\d+).*?ptr<\D+(\d+)>", loop)
    widths = sorted(int(count) * int(bits) for count, bits in copies)
    assert widths[-2:] >= [64 if launch.arguments["SLICES"] == 1 else 128, 128]
    assert spilled_bytes(kernel) <= 16


@compiling
def test_decode_unpacks_in_registers():
    check_loop(*products(linear("q4_0", 1, "sm_90")), "sm_90")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "tokens", "target"),
    [
        *[("q4_k", tokens, target) for tokens in (1, 512) for target in TARGETS],
        ("q4_0", 64, "sm_80"),
        ("q4_0", 512, "sm_90"),
        ("q6_k", 1, "sm_90"),
        ("q8_0", 1, "sm_80"),
        ("uint4_g128_bfloat16", 512, "sm_90"),
        ("iq4_nl", 1, "sm_90"),
        ("fp8_g128", 1, "sm_90"),
        ("bf16", 512, "sm_90"),
    ],
)
@compiling
def test_the_loop_has_matrix_instructions_wide_loads_and_hardly_a_spill(format, tokens, target):
    check_loop(*products(linear(format, tokens, target)), target)


@pytest.mark.slow
@pytest.mark.parametrize(("format", "tokens"), [("q4_0", 1), (None, 512)])
@compiling
def test_the_loops_of_experts(format, tokens):
    for launch in products(experts(format, tokens, "sm_90")):
        check_loop(launch, "sm_90")


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [1, 512])
@compiling
def test_the_widest_operands_fit_the_smallest_shared_memory(tokens):
    compile_launch(*linear("f32", tokens, "gfx942", dtypes.float64), "gfx942")


@compiling
def test_there_are_programs_for_every_multiprocessor():
    for tokens in (1, 16, 64, 128, 512):
        found = products(linear("q4_0", tokens, "sm_90") + experts("q4_0", tokens, "sm_90"))
        assert min(launch.tasks for launch in found) >= TARGETS["sm_90"].processors, tokens


@compiling
def test_token_counts_fall_into_a_few_classes():
    for plan, classes in (
        (linear, [(1, 2, 15, 16), (17, 32, 128), (129, 256, 4099)]),
        (experts, [(2, 16, 63, 64), (65, 256), (257, 512, 4099)]),
    ):
        for format in ("q4_k", "bf16"):
            for counts in classes:
                found = {tuple(x.variant() for x in plan(format, n, "sm_90")) for n in counts}
                assert len(found) == 1, (plan.__name__, format, counts)

"""Every kernel compiles for every instruction set, and the cores run on each, or on stand-ins."""

import collections
import re
import sys

import numpy as np
import pytest

import infini
from infini import conformance, jit, lang
from infini.backends import REGISTRY
from infini.backends.cpu.drivers import custom
from infini.backends.cpu.drivers.layout import Batches
from infini.backends.cpu.drivers.planners import PLANNERS
from infini.backends.cpu.drivers.program import Program
from infini.backends.cpu.gemm import panels
from infini.backends.cpu.kernels import packing, quantizers
from infini.core import dtypes, platforms
from infini.core.errors import Declined
from infini.dispatch import surface
from infini.jit import compiler
from infini.jit.kernel import Compiled
from infini.jit.targets import TARGETS, host_targets
from infini.runtime import readers
from scripts import inner_loops
from tests.support.emulation import running_as
from tests.support.operators import TESTED, check_on_arrays, usual_dtype

VECTOR_INSTRUCTIONS = {
    ("x86_64", 64): r"%zmm",
    ("x86_64", 32): r"%ymm",
    ("x86_64", 16): r"\t(p\w+|\w+p[sd]|movdq[ua])\t.*%xmm",
    ("aarch64", 16): r"\bv\d+\.\d+[bhsd]\b|\bq\d+\b",
}
# A feature's dot instruction, and the kernels that need to have it in a loop.
PRODUCTS = {"large._blocked", "product._gemv_dot"}
PAIRS = {"product._gemv_dot", "decode._decode", "experts._gemm", "prefill._prefill"}
DOT_INSTRUCTIONS = {
    "amx-int8": {"tdpbs": {"panels._gemm"}},
    "amx-bf16": {"tdpbf16ps": {"panels._gemm", "fused_moe._gate_and_up", "fused_moe._down"}},
    "avx512vnni": {r"\n\tvpdpbusd": PRODUCTS | {"panels._gemv"}},
    "avxvnni": {r"\{vex\}\tvpdpbusd": PRODUCTS | {"panels._gemv"}},
    "avx512bf16": {
        "vdpbf16ps": PAIRS | {"large._blocked", "im2col._convolve", "indirect._convolve"}
    },
    "dotprod": {"\tsdot": PRODUCTS | {"panels._gemv"}},
    "i8mm": {"smmla": {"large._blocked", "panels._gemm"}},
    "bf16": {
        "bfdot": PAIRS | {"panels._gemv"},
        # The cases have too few tokens for a packed tile, which the test of inner loops covers.
        "bfmmla": {"large._blocked", "im2col._convolve"},
    },
}
FMAS = {"aarch64": "fmla", "x86_64": "vfmadd"}
# These walk small tables of indices, one at a time.
SCALAR_KERNELS = {
    "grouped._sort",
    "indices._indices_within",
    "moe_layout._count",
    "moe_layout._describe_products",
    "moe_layout._list_routes",
    "moe_layout._permute",
    "operators._tables_are_valid",
    "ragged._list_sequences",
    "routing._schedule",
    "direct._list_distances",
    "indirect._list_distances",
    "decode_schedule.fill_schedule",
    "prefill._count_tasks",
    "sampling._setting_within",
}
# These move squares of a fixed size, which need not fill the widest register.
NARROW_KERNELS = {"kv_cache._scatter_split", "mapping._transpose", "marlin._repack"}
# float16 has no instructions on plain x86-64, which is where LLVM would call its helpers.
DTYPES = {"x86-64": dtypes.float16}


def all_kernels():
    modules = [m for name, m in sys.modules.items() if name.startswith("infini.backends.cpu.")]
    return {x for module in modules for x in vars(module).values() if isinstance(x, jit.Kernel)}


def plan_every_case(dtype):
    for contract in TESTED.values():
        native = next(REGISTRY.implementations(contract, platforms.CPU))
        for case in conformance.cases(contract, usual_dtype(contract.name, dtype)):
            try:
                native.plan(conformance.bound(contract, case.arguments))
            except Declined:
                continue
    # With Arm's matrix instructions, bfloat16 never takes the indirect convolution.
    for case in conformance.cases(TESTED["conv2d"], dtypes.float32):
        native = next(REGISTRY.implementations(TESTED["conv2d"], platforms.CPU))
        native.plan(conformance.bound(TESTED["conv2d"], case.arguments))
    floats, data = (readers.describe(np.empty((16, 256), d), 0) for d in (dtype.numpy, "u1"))
    program, rows = Program(), readers.describe(np.arange(16), 0)
    for format in ("q4_0", "q4_k"):
        program.run(quantizers._quantize, 1, floats, data, Batches(1, 1), cost=1, format=format)
        program.run(packing._pack, 1, data, rows, data, Batches(1, 1), cost=1, format=format)
    square = np.empty((64, 64), dtype.numpy)
    PLANNERS["copy"](
        conformance.bound(
            TESTED["copy"], {"src": square.T, "non_blocking": False, "out": square.copy()}
        )
    )


def plan_users_operators(dtype):
    @infini.operator
    def rows(x):
        return lang.sum(x // 3 + x**x + lang.erf(x).to(int) % 5) * x / lang.max(x)

    @infini.operator(tasks=1)
    def full(task, x, out):
        total = lang.Sum()
        for span in lang.spans(x.shape[0]):
            total.add(lang.floor(x[span]) * x[span])
        out[0] = total.total()

    x = np.empty(64, dtype.numpy)
    for made in (rows, full):
        custom.plan(conformance.bound(surface.contract_of(made), {"x": x, "out": x.copy()}))


def loops_of(assembly):
    labels = {found[1]: found.start() for found in re.finditer(r"^(\.LBB\w+):", assembly, re.M)}
    jumps = re.finditer(r"[\t ](\.LBB\w+)$", assembly, re.M)
    return [assembly[labels[jump[1]] : jump.end()] for jump in jumps]


@pytest.mark.slow
@pytest.mark.parametrize("name", TARGETS)
def test_every_kernel_compiles_to_vector_loops_that_call_nothing(name, monkeypatch):
    variants = {}

    def note(kernel, variant, target):
        constants = dict(variant.constants)
        traits = map(constants.get, ("formula", "microkernel", "format"))
        # A formula of `infini.lang` is the first operand that the elementwise kernel compiles in.
        variants.setdefault((kernel, *traits, *constants.get("fixed", ())[:1]), variant)
        return Compiled(0, 0)

    monkeypatch.setattr(jit.Kernel, "compiled", note)
    target = TARGETS[name]
    with jit.using_target(target):
        plan_every_case(DTYPES.get(name, dtypes.bfloat16))
        plan_users_operators(DTYPES.get(name, dtypes.bfloat16))
    assert {k.name for k in all_kernels() - {kernel for kernel, *_ in variants}} == set()

    scalar, loops = set(), collections.defaultdict(str)
    for (kernel, *_), variant in variants.items():
        assembly = compiler.assembly(kernel.trace(variant, target)[0], target)
        assert not re.findall(r"^\t(?:callq?|bl|blr)\t.*", assembly, re.M), kernel.name
        is_narrow = kernel.name in NARROW_KERNELS and name.startswith("avx")
        wanted = (
            r"%[xyz]mm"
            if is_narrow
            else VECTOR_INSTRUCTIONS[target.architecture, target.vector_bytes]
        )
        if not any(re.search(wanted, loop) for loop in loops_of(assembly)):
            scalar.add(kernel.name)
        loops[kernel.name] += "".join(loops_of(assembly))
    assert scalar - SCALAR_KERNELS == set()
    for feature, instructions in DOT_INSTRUCTIONS.items():
        for instruction, kernels in instructions.items():
            users = {kernel for kernel, code in loops.items() if re.search(instruction, code)}
            assert users >= kernels if target.has(feature) else not users, instruction


@pytest.mark.parametrize(
    ("name", "instruction"),
    [("avx512-amx", "tdpbs"), ("avx512-vnni", "vpdpbusd"), ("avx2", "vpmaddubsw")],
)
@pytest.mark.parametrize("format", ["q4_0", "q4_k"])
def test_the_tile_of_a_packed_product_spills_no_vector(name, instruction, format, monkeypatch):
    variants = {}

    def note(kernel, variant, target):
        variants[kernel] = variant
        return Compiled(0, 0)

    x, contract = np.ones((32, 256), np.float32), TESTED["quantized_linear"]
    native = next(REGISTRY.implementations(contract, platforms.CPU))
    arguments = {"input": x, "weight": infini.quantize(x, format)}
    monkeypatch.setattr(jit.Kernel, "compiled", note)
    with jit.using_target(target := TARGETS[name]):
        native.plan(conformance.bound(contract, arguments))
    assembly = compiler.assembly(panels._gemm.trace(variants[panels._gemm], target)[0], target)
    blocks = re.split(r"^\.LBB\w+:", assembly, flags=re.M)
    tile = max(blocks, key=lambda block: (instruction in block, block.count("vfmadd")))
    assert instruction in tile
    assert not re.findall(r"%[yz]mm\d+, -?\d*\(%rsp\)", tile)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "bytes_by", "bfloat16_by"),
    [
        ("neon-bf16", ("sdot", "smmla"), ("bfdot", "bfmmla")),
        ("neon-dotprod", ("sdot", "sdot"), ("fmla", "fmla")),
        ("neon", ("smull", "smull"), ("fmla", "fmla")),
        ("avx-vnni", ("vpdpbusd", "vpdpbusd"), ("vfmadd", "vfmadd")),
    ],
)
def test_inner_loops_have_their_instruction_and_spill_nothing(name, bytes_by, bfloat16_by):
    for work in inner_loops.WORK:
        kind, stage = work.split()
        wanted = bfloat16_by if kind in ("bf16", "bfloat16") else bytes_by
        wanted = (
            FMAS[TARGETS[name].architecture]
            if kind == "float32"
            else wanted[stage in ("prefill", "matrices")]
        )
        loop = inner_loops.inner_loop(work, TARGETS[name])
        assert loop.instruction == wanted, work
        # That loop trades registers for a third stream, as `packed_tuning` explains.
        assert not loop.spills or (name, stage) == ("avx-vnni", "decode"), work
        assert len(loop.multiplies) >= 16, work


DOTS = ["cutlass_scaled_mm", "quantized_linear"]
CORES = ["linear", "moe_wna16_gemm", "scaled_dot_product_attention"]
# Every target with dot instructions runs, on stand-ins where this processor lacks them.
RUNS = {target.name: DOTS for target in host_targets()} | {
    "avx512-amx": DOTS,
    "avx512-bf16": [*CORES, "conv2d", "quantized_linear"],
    "avx512-vnni": DOTS,
    "avx-vnni": DOTS,
    "avx2": DOTS + CORES,
    "neon-bf16": [*DOTS, *CORES, "conv2d"],
    "neon-dotprod": DOTS,
}
if "neon" in RUNS:
    RUNS["neon"] = DOTS + CORES


@pytest.mark.slow
@pytest.mark.parametrize(("name", "target"), [(n, target) for target in RUNS for n in RUNS[target]])
def test_the_cores_are_right_and_in_bounds_with_each_set_of_dot_instructions(name, target):
    with running_as(target, checked=True):
        check_on_arrays(name, dtypes.bfloat16)

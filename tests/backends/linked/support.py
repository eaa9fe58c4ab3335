"""Stand-ins for vendors' packages."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import torch

from infini.backends.linked import providers, resolution, toolchain
from infini.core import cache, platforms
from tests.support import processes

STAND_INS = Path(__file__).with_name("stand_ins")
NEUWARE = STAND_INS / "neuware"
NEUWARE_FLAGS = [f"-I{NEUWARE}/include", f"-idirafter{NEUWARE}/lib/clang/11.1.0/include"]
TEST_SLOT = 30

_GATING = (
    "(Tensor! topk_weights, Tensor! topk_indices, Tensor! token_expert_indices, "
    "Tensor gating_output, bool renormalize, Tensor? bias) -> ()"
)
SCHEMAS = {
    "_C": [
        "awq_marlin_repack(Tensor b_q_weight, SymInt size_k, SymInt size_n, int num_bits, "
        "bool is_a_8bit) -> Tensor",
        "gptq_marlin_repack(Tensor b_q_weight, Tensor perm, SymInt size_k, SymInt size_n, "
        "int num_bits, bool is_a_8bit) -> Tensor",
        "get_cutlass_moe_mm_data(Tensor topk_ids, Tensor! expert_offsets, Tensor! problem_sizes1, "
        "Tensor! problem_sizes2, Tensor! input_permutation, Tensor! output_permutation, "
        "int num_experts, int n, int k, Tensor? blockscale_offsets) -> ()",
    ],
    "_moe_C": [
        f"topk_softmax{_GATING}",
        f"topk_sigmoid{_GATING}",
        "grouped_topk(Tensor scores, Tensor scores_with_bias, int n_group, int topk_group, "
        "int topk, bool renormalize, float routed_scaling_factor) -> (Tensor, Tensor)",
        "moe_wna16_gemm(Tensor input, Tensor! output, Tensor b_qweight, Tensor b_scales, "
        "Tensor? b_qzeros, Tensor? topk_weights, Tensor sorted_token_ids, Tensor expert_ids, "
        "Tensor num_tokens_post_pad, int top_k, int BLOCK_SIZE_M, int BLOCK_SIZE_N, "
        "int BLOCK_SIZE_K, int bit) -> Tensor",
        "moe_wna16_marlin_gemm(Tensor! a, Tensor? c_or_none, Tensor! b_q_weight, "
        "Tensor? b_bias_or_none, Tensor! b_scales, Tensor? a_scales, Tensor? global_scale, "
        "Tensor? b_zeros_or_none, Tensor? g_idx_or_none, Tensor? perm_or_none, Tensor! workspace, "
        "Tensor sorted_token_ids, Tensor! expert_ids, Tensor! num_tokens_past_padded, "
        "Tensor! topk_weights, int moe_block_size, int top_k, bool mul_topk_weights, "
        "int b_type_id, int size_m, int size_n, int size_k, bool is_full_k, bool use_atomic_add, "
        "bool use_fp32_reduce, bool is_zp_float, int thread_k, int thread_n, int blocks_per_sm) "
        "-> Tensor",
    ],
}
# By file: the mangled names that it exports, and the scope of the operators that it registers.
_LIBRARIES = {
    "glu_activation.cpython-310-x86_64-linux-gnu.so": ("_Z15bias_swiglu_fwdRKN2at6TensorES2_", ""),
    "fused_layer_norm_cuda.abi3.so": ("_Z15rms_norm_affineRKN2at6TensorES2_S2_dl", ""),
    "flash_attn_2_cuda.abi3.so": ("_ZN5flash*; _Z8describe*", ""),
    "vllm/_C.abi3.so": ("_Z12silu_and_mulRN2at6TensorES1_; _Z8rms_normRN2at6TensorES1_S1_d", "_C"),
    "vllm/_moe_C.abi3.so": ("define_for_cuda", "_moe_C"),
}


def install(site, name, **files):
    """The metadata of a distribution, whose RECORD is empty unless it is among `files`."""
    folder = site / f"{name}-1.0.dist-info"
    folder.mkdir(parents=True)
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n"
    for file, text in {"METADATA": metadata, "RECORD": "", **files}.items():
        (folder / file).write_text(text)


def compile_cpp(output, text, *flags):
    output.parent.mkdir(parents=True, exist_ok=True)
    command = [*toolchain.compiler(), "-fPIC", "-o", output, "-xc++", "-", "-xnone", *flags]
    subprocess.run(command, input=text, text=True, check=True)
    return output


def install_vendors(site):
    source = (STAND_INS / "vendors.cpp").read_text()
    flags = [*toolchain.compile_flags(platforms.CPU), *NEUWARE_FLAGS, "-O0", "-c"]
    headers = [path.read_text() for path in sorted(NEUWARE.rglob("*.h"))]
    key = cache.key_of(source, headers, flags, torch.__version__)
    code = site / "vendors.o"
    if cached := cache.read(key):
        code.write_bytes(cached)
    else:
        cache.write(key, compile_cpp(code, source, *flags).read_bytes())

    for file, (exports, scope) in _LIBRARIES.items():
        text = 'extern "C" int define_for_cuda(const char*, const char*, const char*);'
        for schema in SCHEMAS.get(scope, ()):
            name = schema.partition("(")[0]
            text += f'static int {name} = define_for_cuda("{scope}", "{name}", "{schema}");'
        script = site / "exports.map"
        script.write_text(f"V1 {{ global: {exports}; local: *; }};")
        linking = [f"-Wl,--version-script={script}", *toolchain.TORCH_LIBRARIES]
        compile_cpp(site / file, text, "-shared", code, *linking)
    for distribution in ("apex", "vllm", "flash_attn"):
        install(site, distribution)


def shipped(operator, platform):
    providers.declared()
    return providers.PROVIDERS[operator, platform, 16]


def move_to_cpu(platform):
    """Gives the CPU a platform's providers, in `TEST_SLOT`."""
    for provider in providers.declared():
        if provider.platform == platform:
            providers.add(dataclasses.replace(provider, platform="cpu", slot=TEST_SLOT))


def reason(operator, platform="cpu", slot=TEST_SLOT):
    return resolution.resolve(providers.PROVIDERS[operator, platform, slot]).reason


def run_python(code, paths=(), **variables):
    """With the distributions that the test has installed, and those in `paths`."""
    search_path = os.pathsep.join(map(str, [*paths, *sys.path]))
    return processes.run_python(code, PYTHONPATH=search_path, **variables)

"""Stand-ins for vendors' packages."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch

from infini.backends.linked import providers, resolution, toolchain
from infini.core import cache, platforms
from tests.support import processes

STAND_INS = Path(__file__).with_name("stand_ins")
NEUWARE = STAND_INS / "neuware"
NEUWARE_FLAGS = [f"-I{NEUWARE}/include", f"-idirafter{NEUWARE}/lib/clang/11.1.0/include"]
TEST_SLOT = 30


class Registered(NamedTuple):
    file: str
    schema: str


def vllm_schemas(minor):
    """What vLLM 0.`minor` registers, by operator."""
    lines = (STAND_INS / "vllm_schemas.txt").read_text().splitlines()
    rows = (line.split(" ", 3) for line in lines if not line.startswith("#"))
    return {
        schema.partition("(")[0]: Registered(file, schema)
        for first, last, file, schema in rows
        if int(first) <= minor <= int(last)
    }


# The compiled stand-in has the oldest form of `grouped_topk`, and the others as of vLLM 0.17.
_COMPILED = vllm_schemas(17) | {"grouped_topk": vllm_schemas(11)["grouped_topk"]}
SCHEMAS = {
    scope: {name: each.schema for name, each in _COMPILED.items() if each.file == scope}
    for scope in ("_C", "_moe_C")
}
# By file: the mangled names that it exports, and the scope of the operators that it registers.
_LIBRARIES = {
    "glu_activation.cpython-310-x86_64-linux-gnu.so": ("_Z15bias_swiglu_fwdRKN2at6TensorES2_", ""),
    "fused_layer_norm_cuda.abi3.so": ("_Z15rms_norm_affineRKN2at6TensorES2_S2_dl", ""),
    "flash_attn_2_cuda.abi3.so": ("_ZN5flash14*GeneratorEE; _ZN5flash15*; _Z8describe*", ""),
    "flash_attn_main.so": ("_ZN5flash14*i", ""),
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
        for name, schema in SCHEMAS.get(scope, {}).items():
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


def assert_passed(received, **expected):
    """Tensors must be the same memory, not only equal."""

    def identity(value):
        is_tensor = isinstance(value, torch.Tensor)
        return (value.data_ptr(), value.shape, value.stride()) if is_tensor else value

    assert {n: identity(v) for n, v in received.items()} == {
        name: identity(value) for name, value in expected.items()
    }


def run_python(code, paths=(), **variables):
    """With the distributions that the test has installed, and those in `paths`."""
    search_path = os.pathsep.join(map(str, [*paths, *sys.path]))
    return processes.run_python(code, PYTHONPATH=search_path, **variables)

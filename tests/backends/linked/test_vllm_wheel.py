"""Our vLLM providers, resolved against the libraries of a real wheel.

The libraries need only torch's stable ABI and CUDA. With empty functions in place of CUDA's they
load, and register their operators and kernels as they would on a GPU. No kernel is run.
"""

import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile

from infini.backends.linked import loader
from tests.backends.linked import support

pytestmark = pytest.mark.slow
VERSION = "0.36.0"
OPERATORS = {
    "nvidia": {
        "awq_marlin_repack": "_C",
        "gptq_marlin_repack": "_C",
        "get_cutlass_moe_mm_data": "_C",
        "grouped_topk": "_moe_C",
        "moe_wna16_gemm": "_moe_C",
        "moe_wna16_marlin_gemm": "_moe_C",
        "topk_sigmoid": "_moe_C",
        "topk_softmax": "_moe_C",
    },
    "metax": {"rms_norm": "_C", "silu_and_mul": "_C"},
}


@pytest.fixture(scope="module")
def installed():
    """A folder in the user's cache, with the wheel's metadata and its top-level libraries."""
    import platformdirs

    tag = f"manylinux_2_28_{platform.machine()}"
    cache = platformdirs.user_cache_path("infini-ops-tests", ensure_exists=True)
    site = cache / f"vllm-{VERSION}-{tag}"
    if not site.exists():
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-cache-dir"]
            only = ["--no-deps", "--only-binary=:all:", "--python-version=3.11", "--platform", tag]
            subprocess.run([*pip, *only, "--dest", scratch, f"vllm=={VERSION}"], check=True)
            with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
                wanted = re.compile(r"vllm/[^/]*\.so|[^/]*\.dist-info/.*")
                wheel.extractall(f"{scratch}/site", filter(wanted.fullmatch, wheel.namelist()))
            if not site.exists():  # Another run may have been quicker.
                os.rename(f"{scratch}/site", site)
    return site


@pytest.fixture(scope="module")
def empty_cuda(installed, tmp_path_factory):
    """A folder with each CUDA library that vLLM's need and that torch has not loaded."""
    folder = tmp_path_factory.mktemp("cuda")
    needed, functions = set(), set()
    for file in installed.glob("vllm/*_C_stable_libtorch*.so"):
        with file.open("rb") as stream:
            elf = ELFFile(stream)
            needed |= {
                tag.needed for tag in elf.get_section_by_name(".dynamic").iter_tags("DT_NEEDED")
            }
            symbols = elf.get_section_by_name(".dynsym").iter_symbols()
            functions |= {each.name for each in symbols if each["st_shndx"] == "SHN_UNDEF"}
    of_cuda = filter(re.compile(r"(?!_Z).*cuda|cu[A-Z]").match, functions)
    source = "".join(f'extern "C" long {name}() {{ return 0; }}\n' for name in of_cuda)
    for soname in needed:
        if "cuda" in soname and not loader._loaded(soname):
            (script := folder / "versions.map").write_text(f"{soname} {{ global: *; }};")
            flags = f"-Wl,-soname,{soname},--version-script={script}"
            support.compile_cpp(folder / soname, source, "-shared", flags)
    return folder


@pytest.mark.parametrize("name", OPERATORS)
def test_every_provider_is_active(installed, empty_cuda, name):
    code = f"from infini import cli; cli.main(['link', '--json', '--platform={name}'])"
    search_path = os.pathsep.join(filter(None, (str(empty_cuda), os.getenv("LD_LIBRARY_PATH"))))
    output, _ = support.run_python(code, [installed], LD_LIBRARY_PATH=search_path)
    rows = [row for row in json.loads(output)["providers"] if row["distribution"] == "vllm"]
    assert {row["operator"]: row["reason"] or Path(row["file"]).name for row in rows} == {
        operator: f"{scope}_stable_libtorch.abi3.so" for operator, scope in OPERATORS[name].items()
    }
    # The stand-ins of this version have the same schemas.
    recorded = support.vllm_schemas(int(VERSION.split(".")[1]))
    for row in rows:
        assert row["schema"].partition("::")[2] == recorded[row["operator"]].schema

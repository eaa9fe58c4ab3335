"""The CMake packages, in a copy of the prefix whose path has a space."""

import shutil
from importlib.metadata import version

import pytest

from infini.cpp import PREFIX
from tests.support import cpp

pytestmark = pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")

VERSION = version("infini-ops")
ACCELERATORS = "NVIDIA ILUVATAR HYGON THEAD METAX MARS MOORE CAMBRICON ASCEND"


@pytest.fixture
def prefix(tmp_path):
    (tmp_path / "moved prefix").mkdir()
    shutil.copytree(PREFIX / "lib", tmp_path / "moved prefix/lib")
    (tmp_path / "moved prefix/include").symlink_to(PREFIX / "include")
    return tmp_path / "moved prefix"


def configure(folder, languages, lines, *options):
    """Returns the project's own messages."""
    start = ["cmake_minimum_required(VERSION 3.19)", f"project(consumer {languages})"]
    (folder / "CMakeLists.txt").write_text("\n".join([*start, *lines]))
    return cpp.run("cmake", "-S", folder, "-B", folder / "build", *options).stderr.splitlines()


def test_infinirt_names_its_version_and_back_ends(prefix, tmp_path):
    expected = {"VERSION": VERSION, "ENABLED_BACKENDS": "cpu", "WITH_CPU": "ON"}
    expected |= {f"WITH_{name}": "OFF" for name in ACCELERATORS.split()}
    lines = [f"find_package(InfiniRT {VERSION} EXACT CONFIG REQUIRED)"]
    lines += [f'message("${{InfiniRT_{name}}}")' for name in expected]
    messages = configure(tmp_path, "NONE", lines, f"-DCMAKE_PREFIX_PATH={prefix}")
    assert messages == list(expected.values())


@pytest.mark.parametrize("package", ["InfiniRT", "InfiniOps"])
def test_a_request_agrees_in_major_and_minor_version(package, prefix, tmp_path):
    accepted = ["", "0.1", "0.1.0", "0.1 EXACT", "0.1...<0.2", "0.0...0.1.0"]
    refused = ["0", "0.0", "0.1.1", "0.2", "1.1", "0.0...<0.1", "0.2...0.3"]
    lines = [
        f'find_package({package} {request} CONFIG QUIET)\nmessage("${{{package}_FOUND}}")'
        for request in accepted + refused
    ]
    messages = configure(tmp_path, "NONE", lines, f"-DCMAKE_PREFIX_PATH={prefix}")
    assert messages == ["1"] * len(accepted) + ["0"] * len(refused)


def test_a_project_builds_and_runs(prefix, tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/tensor.h").write_text("constexpr int kOwn = 7;\n")
    (tmp_path / "main.cc").write_text(
        """
        #include <infini/ops_c.h>
        #include <infini/rt/runtime.h>
        #include <tensor.h>
        static_assert(WITH_CPU == 1);
        int main() {
          InfiniOpsOperator* silu;
          return kOwn + infini::rt::runtime::SetDevice(0) + infini_ops_find("silu", &silu);
        }
        """
    )
    lines = [
        "set(CMAKE_CXX_STANDARD 11)",
        *["find_package(InfiniOps CONFIG REQUIRED)"] * 2,
        "find_package(InfiniRT CONFIG REQUIRED)",
        "add_library(own INTERFACE)",
        "target_include_directories(own INTERFACE own)",
        "add_executable(main main.cc)",
        "target_link_libraries(main InfiniOps::infiniops own)",
    ]
    assert configure(tmp_path, "CXX", lines, f"-DInfiniOps_DIR={prefix}/lib/cmake/InfiniOps") == []
    cpp.run("cmake", "--build", tmp_path / "build")
    cpp.run(tmp_path / "build/main", status=7)

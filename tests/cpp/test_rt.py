"""`infini::rt`, checked by the C++ in rt/. Each source there includes another header first."""

import importlib.util
import re
import sys
import sysconfig
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from tests.support import cpp

SOURCES = Path(__file__).parent / "rt"
EXTENSION = SOURCES / "extension.cc"
UNITS = sorted(set(SOURCES.glob("*.cc")) - {EXTENSION})
CASES = [name for path in UNITS for name in re.findall(r"^TEST\((\w+)\)", path.read_text(), re.M)]
STRICT = ["-Wpedantic", "-Wshadow", "-Wconversion", "-Wsign-conversion", "-fvisibility=hidden"]
LIBRARIES = [flag for flag in cpp.LIBRARIES if flag != "-linfiniops"]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    sanitizers = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    path = tmp_path_factory.mktemp("rt") / "checks"
    return cpp.build(path, *UNITS, *STRICT, *sanitizers, libraries=LIBRARIES)


@pytest.mark.parametrize("case", CASES)
def test_a_case(case, program):
    assert cpp.run(program, case).stderr == ""


def test_the_optimiser_warns_of_nothing(tmp_path):
    cpp.build(tmp_path / "view.s", SOURCES / "tensor_view.cc", "-O2", "-S", *STRICT, libraries=[])


def floats_to_round(dtype):
    """Returns each value of `dtype`, each tie, the floats next to those, and random floats."""
    values = np.arange(2**15, dtype=np.uint16).view(dtype).astype(np.float64)
    finite = values[np.isfinite(values)]
    above = np.append(finite[1:], 2 * finite[-1] - finite[-2])
    words = np.concatenate([values, (finite + above) / 2]).astype(np.float32).view(np.uint32)
    drawn = np.random.default_rng(0).integers(2**32, size=50_000, dtype=np.uint32)
    words = np.concatenate([words - 1, words, words + 1, drawn])
    return np.concatenate([words, words ^ np.uint32(2**31)]).view(np.float32)


def assert_same_floats(actual, expected):
    """Compares bits, except for a NaN's payload."""
    is_nan = np.isnan(expected)
    np.testing.assert_array_equal(np.isnan(actual), is_nan)
    bits = f"u{expected.itemsize}"
    np.testing.assert_array_equal(actual[~is_nan].view(bits), expected[~is_nan].view(bits))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@np.errstate(over="ignore", invalid="ignore")
def test_16_bit_floats_convert_as_in_numpy(dtype, program, tmp_path):
    floats = floats_to_round(dtype)
    floats.tofile(tmp_path / "in")
    cpp.run(program, dtype.__name__, INPUT=tmp_path / "in", OUTPUT=tmp_path / "out")
    widened, narrowed = np.split(np.fromfile(tmp_path / "out", np.uint8), [4 * 2**16])
    every_value = np.arange(2**16, dtype=np.uint16).view(dtype)
    assert_same_floats(widened.view(np.float32), every_value.astype(np.float32))
    assert_same_floats(narrowed.view(dtype), floats.astype(dtype))


def test_pybind11_turns_shapes_and_strides_into_lists(tmp_path):
    torch = importlib.util.find_spec("torch") or pytest.skip("pybind11's headers come with torch")
    folders = [Path(torch.origin).parent / "include", sysconfig.get_path("include")]
    flags = ["-shared", "-fPIC", *STRICT, *(f"-isystem{folder}" for folder in folders)]
    cpp.build(tmp_path / "extension.so", EXTENSION, *flags, libraries=LIBRARIES)
    script = "import extension; print(extension.items)"
    done = cpp.run(sys.executable, "-c", script, PYTHONPATH=tmp_path)
    expected = {"shape": [2, 3], "strides": [-1, 2], "owned": [3, 2], "scalar": []}
    assert done.stdout == f"{expected}\n"


def test_c_calls_the_runtime(tmp_path):
    source = tmp_path / "main.c"
    source.write_text(
        "#include <infini/rt.h>\n#include <infini/rt_c.h>\n"
        "int main(void) { return infini_rt_set_device_type(INFINI_RT_CPU + 1); }\n"
    )
    cpp.build(tmp_path / "c", source, *STRICT, compiler="cc", standard="c99", libraries=LIBRARIES)
    cpp.run(tmp_path / "c", status=1)

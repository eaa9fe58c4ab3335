"""The shipped products on the system's OpenBLAS, which these tests need: Debian's libopenblas0."""

import itertools

import numpy as np
import pytest
import torch

from infini import conformance, ops
from infini.backends.linked import resolution
from infini.backends.linked.shipped.cpu import openblas
from infini.core import dtypes
from infini.core.contract import CONTRACTS
from tests.backends.linked import support
from tests.support.layouts import LAYOUTS, Guarded
from tests.support.operators import cases_with_references

SLOT = {"implementation_index": 16}
each_dtype = pytest.mark.parametrize("dtype", [dtypes.float32, dtypes.float64], ids=str)


def normal(*shape, dtype=np.float64):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


@each_dtype
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["gemm", "matmul", "linear"])
def test_the_contracts_cases(name, layout, dtype):
    for case, expected in cases_with_references(name, dtype):
        guarded = Guarded(layout, misalignment=1)
        arguments = conformance.map_tensors(guarded, case.arguments)
        if "bfloat16 weight" in case.label:
            with pytest.raises(NotImplementedError, match=r"`weight` needs the dtype .* like"):
                ops.linear(**arguments, **SLOT)
            continue
        getattr(ops, name)(**arguments, **SLOT)
        conformance.compare(CONTRACTS[name], case, dtype, arguments, expected)
        guarded.check()


@pytest.mark.parametrize("sizes", [*itertools.product((1, 3), (1, 4), (0, 1, 5))], ids=str)
def test_every_mixture_of_layouts_and_transposes(sizes, capfd):
    m, n, k = sizes
    a, b, c = normal(m, k), normal(k, n), normal(n)
    for *layouts, trans_a, trans_b in itertools.product(LAYOUTS, LAYOUTS, LAYOUTS, (0, 1), (0, 1)):
        places = list(map(Guarded, layouts))
        matrices = a.T if trans_a else a, b.T if trans_b else b, np.full((m, n), np.nan)
        left, right, y = (place(matrix) for place, matrix in zip(places, matrices, strict=True))
        ops.gemm(left, right, c, 2.0, -0.5, trans_a, trans_b, y, **SLOT)
        assert abs(y - (2 * (a[:, :, None] * b).sum(1) - 0.5 * c)).max() < 1e-12, layouts
        places[2].check()
    assert capfd.readouterr() == ("", "")  # That is where OpenBLAS reports a bad parameter.


def test_rows_that_repeat_or_overlap():
    row, b = normal(9), normal(4, 3)
    for a in (np.broadcast_to(row[:4], (6, 4)), np.lib.stride_tricks.sliding_window_view(row, 4)):
        np.testing.assert_allclose(ops.matmul(a, b, **SLOT), a @ b, atol=1e-12)
        np.testing.assert_allclose(ops.matmul(b.T, a.T, **SLOT), (a @ b).T, atol=1e-12)


def test_outputs_that_are_inputs_and_batches_that_only_the_output_has():
    a, y = normal(3, 3), normal(2, 3, 3)
    expected = a @ a + 2 * y
    ops.gemm(a, a, y, 1, 2, 0, 0, y, **SLOT)
    np.testing.assert_allclose(y, expected, atol=1e-12)
    expected = a @ a
    ops.matmul(a, a, a, **SLOT)
    np.testing.assert_allclose(a, expected, atol=1e-12)


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("depth", [0, 2])
def test_a_beta_of_0_reads_neither_c_nor_y(rows, depth):
    c, y = np.full((2, rows, 40), np.nan)
    ops.gemm(np.ones((rows, depth)), np.ones((depth, 40)), c, 1.0, 0.0, 0, 0, y, **SLOT)
    assert (y == depth).all()


def test_a_dense_or_transposed_operand_is_not_copied(monkeypatch):
    provider, calls = support.shipped("linear", "cpu"), []
    monkeypatch.setattr(resolution.function(provider), "cblas_sgemm", lambda *x: calls.append(x))
    x, weight, out = torch.ones(2, 3, 4), torch.ones(5, 9)[:, :4], torch.ones(2, 3, 5)
    ops.linear(x, weight, None, out, **SLOT)
    (call,) = calls
    addresses = [value.ctypes.data if hasattr(value, "ctypes") else value for value in call]
    a, b, c = (tensor.data_ptr() for tensor in (x, weight, out))
    assert addresses == [101, 111, 112, 6, 5, 4, 1, a, 4, b, 9, 0, c, 5]


@pytest.mark.parametrize("stride", [2**31 - 1, 2**31, 2**32 + 2])
@pytest.mark.parametrize("place", range(3))
def test_leading_dimensions_around_32_bits(stride, place, tmp_path):
    memory = np.memmap(tmp_path / "sparse", np.float32, "w+", shape=stride + 2)
    (tmp_path / "sparse").unlink()
    far = np.ndarray((2, 2), np.float32, memory, strides=(4 * stride, 4))
    matrices = [np.array(rows, np.float32) for rows in ([[1, 2], [3, 4]], [[5, 6], [7, 8]])]
    matrices.append(np.zeros((2, 2), np.float32))
    far[...], matrices[place] = matrices[place], far
    ops.matmul(*matrices, **SLOT)
    assert matrices[2].tolist() == [[19, 22], [43, 50]]


def test_what_it_declines():
    long = np.broadcast_to(np.float32(1), (1, openblas.LARGEST_SIZE + 1))
    with pytest.raises(NotImplementedError, match="`input` needs sizes that fit 32 bits, got"):
        ops.linear(long, long, None, **SLOT)
    with pytest.raises(NotImplementedError, match="`a` needs the dtype float32 or float64, got bf"):
        ops.gemm(torch.ones(1, 1).bfloat16(), torch.ones(1, 1).bfloat16(), **SLOT)
    with pytest.raises(NotImplementedError, match="`out` needs the dtype float32 like `input`"):
        ops.matmul(torch.ones(1, 1), torch.ones(1, 1), torch.ones(1, 1).half(), **SLOT)


def test_it_is_listed_without_being_loaded_and_needs_no_torch():
    program = """if True:
    import numpy as np, pathlib, infini.ops as ops
    def is_loaded(): return "/libopenblas" in pathlib.Path("/proc/self/maps").read_text()
    is_numpys = is_loaded()
    print(ops.Gemm.active_implementation_indices("cpu"), is_loaded() != is_numpys)
    print(ops.matmul(np.ones(3), np.ones(3), implementation_index=16), is_loaded())"""
    output, _ = support.run_python(support.processes.WITHOUT_TORCH + program)
    assert output.splitlines() == ["[0, 16] False", "3.0 True"]


def test_forks_beside_a_thread_that_multiplies():
    program = """if True:
    import os, threading, numpy as np, infini.ops as ops
    a, stop, right = np.ones((400, 400), np.float32), threading.Event(), []
    def multiply():
        while not stop.is_set() or not right:
            right.append((ops.matmul(a, a, implementation_index=16) == 400).all())
    (thread := threading.Thread(target=multiply)).start()
    for _ in range(30):
        os.waitpid(os.fork() or os._exit(0), 0)
        stop.wait(0.01)
    stop.set()
    thread.join()
    print(all(right))"""
    assert support.run_python(program, OPENBLAS_NUM_THREADS=2)[0] == "True"


DECLINED = """if True:
    import mmap, resource, numpy as np, infini.ops as ops
    a = np.ones((300, 300), np.float32)
    ops.Matmul.active_implementation_indices("cpu")
    used = int(open("/proc/self/statm").read().split()[0]) * mmap.PAGESIZE
    {}
    try:
        ops.matmul(a, a, implementation_index=16)
    except NotImplementedError as error:
        print(error)"""


def test_it_declines_under_a_tight_memory_limit():
    limit = "resource.setrlimit(resource.RLIMIT_AS, (used + (100 << 20),) * 2)"
    program = support.processes.WITHOUT_TORCH + DECLINED.format(limit)
    assert "the memory limit leaves less" in support.run_python(program)[0]


def test_it_declines_on_a_build_with_wide_integers(tmp_path):
    functions = "".join(f"void cblas_{x}gemm() {{}} void cblas_{x}gemv() {{}}" for x in "sd")
    config = 'const char* openblas_get_config() { return "OpenBLAS 0.3.21 USE64BITINT"; }'
    file = tmp_path / "libopenblas.so.0"
    support.compile_cpp(file, f'extern "C" {{ {functions} {config} }}', "-shared")
    program = support.processes.WITHOUT_TORCH + DECLINED.format("")
    output, _ = support.run_python(program, LD_LIBRARY_PATH=tmp_path)
    assert output.endswith("this OpenBLAS was built with 64-bit integers")

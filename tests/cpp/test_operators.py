"""C++ programs on the real library."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import infini
from infini import ops
from tests.support.cpp import LIBRARIES, build, run

SOURCES = Path(__file__).parent / "ops"
TESTS = re.findall(r"^TEST\((\w+)", (SOURCES / "results.cc").read_text(), re.M)
STATUSES = {ValueError: 1, TypeError: 2, IndexError: 3, RuntimeError: 7}

X, ROW, SCALAR = (np.zeros(shape, np.float32) for shape in ((2, 3), (4,), ()))
REFUSED_IN_PYTHON = {
    "shape": lambda y: ops.add(X, ROW, y),
    "shape in Make": lambda y: ops.Add(X, ROW, y),
    "dtype": lambda y: ops.silu(X.astype(np.int32), y),
    "index": lambda y: ops.embedding(np.int64([0, 2]), X, y),
    "slot": lambda y: ops.relu(X, y, implementation_index=5),
    "slot in Make": lambda y: ops.relu(X, y, implementation_index=5),
    "slot 0 of ATen": lambda y: ops.abs(X, y, implementation_index=0),
    "ATen": lambda y: ops.mm(X, X, y),
    "format": lambda y: infini.quantize(X, "q9"),
    "returned add": lambda y: ops.add(X, ROW),
    "returned gemm a": lambda y: ops.gemm(ROW, X),
    "returned gemm b": lambda y: ops.gemm(X, ROW),
    "returned gemm batch": lambda y: ops.gemm(np.zeros((2, 3, 3)), np.zeros((4, 3, 3))),
    "returned gemm depth": lambda y: ops.gemm(X, X),
    "returned silu_and_mul": lambda y: ops.silu_and_mul(SCALAR),
    "returned embedding": lambda y: ops.embedding(X, ROW),
    "returned query": lambda y: ops.scaled_dot_product_attention(ROW, X, X),
    "returned value": lambda y: ops.scaled_dot_product_attention(X, X, SCALAR),
}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Runs all the tests in one process, since each process has to import torch."""
    path = tmp_path_factory.mktemp("operators") / "program"
    program = build(path, SOURCES / "results.cc", SOURCES / "check.cc")
    return run(program, *TESTS, INFINI_OPS_TRACE_CALLS=1)


@pytest.fixture(scope="module")
def refusals(finished):
    return dict(line.split(": ", 1) for line in finished.stdout.splitlines())


def test_results_match_sums_in_double(finished):
    assert "failed:" not in finished.stdout


@pytest.mark.parametrize("label", REFUSED_IN_PYTHON)
def test_a_refusal_is_that_of_python(refusals, label):
    with pytest.raises(tuple(STATUSES)) as raised:
        REFUSED_IN_PYTHON[label](np.empty_like(X))
    status = next(status for kind, status in STATUSES.items() if raised.errisinstance(kind))
    assert refusals[label] == f"{status} {raised.value}"


def test_what_python_cannot_pass_is_refused(refusals):
    assert refusals["null"] == "1 relu: `input` cannot be used: it has no data"
    assert re.fullmatch(r"2 relu: `input` .*dtype.*", refusals["no such dtype"])


def test_every_call_is_traced_and_no_instance_is(finished):
    marked = re.findall(r"^\[INFINI_OPS_TRACE_CALLS\] (.*)", finished.stderr, re.M)
    lines = [json.loads(line) for line in marked]
    expected = [*[("Relu", 0)] * 3, ("Abs", 8), ("internal::Softmax", 8)]
    assert TESTS[-1] == "make_traced_calls"
    assert lines[-5:] == [
        {"operator_name": name, "device_type": "cpu", "implementation": slot}
        for name, slot in expected
    ]
    # The other tests call `Relu` once, and reach these two only through instances.
    names = [line["operator_name"] for line in lines]
    assert (names.count("Relu"), names.count("RmsNorm"), names.count("Cat")) == (4, 0, 0)


def test_an_error_crosses_shared_objects_that_hide_their_symbols(tmp_path):
    (tmp_path / "library.cc").write_text("""
        #include <base/relu.h>
        __attribute__((visibility("default"))) void Fail() {
          const infini::ops::Tensor null(nullptr, {1});
          infini::ops::Relu::Call(null, null);
        }
    """)
    (tmp_path / "main.cc").write_text("""
        #include <infini/ops/error.h>
        void Fail();
        int main() {
          try {
            Fail();
          } catch (const infini::ops::OperatorError& error) {
            return 40 + error.status();
          }
        }
    """)
    hidden = "-fvisibility=hidden"
    library = build(tmp_path / "library.so", tmp_path / "library.cc", hidden, "-shared", "-fPIC")
    flags = [hidden, "-D_GLIBCXX_USE_CXX11_ABI=0"]
    main = build(tmp_path / "main", tmp_path / "main.cc", *flags, libraries=[library, *LIBRARIES])
    run(main, status=41)

"""Calls that need a new kernel when the address space is used up."""

import pytest

from tests.support.processes import run_python

SWEEP = """
import os, resource, signal, tempfile, threading, warnings
import numpy as np
from infini import ops
warnings.simplefilter("ignore", DeprecationWarning)  # About a fork with threads.
X = np.arange(-3.0, 4.0)
UNLIMITED = resource.getrlimit(resource.RLIMIT_AS)

def limited(margin):
    with open("/proc/self/statm") as file:
        used = int(file.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + int(margin * 2**20), UNLIMITED[1]))

def call():
    assert ops.relu(X).tolist() == [0, 0, 0, 0, 1, 2, 3]

def attempt():
    try:
        call()
        outcome = "right"
    except MemoryError as error:
        outcome = "refused" if str(error).startswith("relu: ") else repr(error)
    resource.setrlimit(resource.RLIMIT_AS, UNLIMITED)
    if outcome != "right":
        call()
    print(outcome, flush=True)

def on_this_thread(margin):
    limited(margin)
    attempt()

def on_a_thread_with_no_heap(margin):
    threading.stack_size(1 << 20)
    limited(margin + 2)
    thread = threading.Thread(target=attempt)
    thread.start()
    thread.join()

def sweep(function, margins):
    for margin in margins:
        with tempfile.TemporaryDirectory() as cache:
            if not (child := os.fork()):
                signal.alarm(60)
                os.environ["INFINI_OPS_CACHE_DIR"] = cache
                function(margin)
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0, margin
"""
LLVM_LOADED = "ops.mul(X, X); ops.relu"


@pytest.mark.parametrize(
    ("before", "function", "margins"),
    [
        ("", "on_this_thread", [0, 4, 400]),
        ("ops.relu", "on_this_thread", [0, 9, 100, 162, 226, 400]),
        ("ops.relu", "on_a_thread_with_no_heap", [162, 500]),
        (LLVM_LOADED, "on_this_thread", [0, 1, 8, 9, 33, 100, 170, 300]),
        (LLVM_LOADED, "on_a_thread_with_no_heap", [1, 33, 300]),
    ],
)
def test_a_call_works_or_raises_and_works_once_the_limit_is_lifted(before, function, margins):
    output, errors = run_python(f"{SWEEP}\n{before}\nsweep({function}, {margins})")
    outcomes = output.splitlines()
    assert (set(outcomes), len(outcomes), errors) == ({"refused", "right"}, len(margins), "")
    assert outcomes[-1] == "right"


def test_a_thread_that_dies_before_it_runs_is_not_waited_for():
    code = """
        import _thread, numpy, infini
        from infini.jit import exclusive
        exclusive._START_SECONDS = 0.01
        _thread.start_new_thread = lambda *arguments: 1
        print(infini.ops.relu(numpy.arange(-1.0, 2.0)).tolist())
    """
    assert run_python(code)[0] == "[0.0, 0.0, 1.0]"


def test_a_library_that_cannot_be_mapped_is_a_lack_of_memory():
    code = """
from infini.jit import exclusive
exclusive._LIBRARY_BYTES = 0
ops.relu
on_this_thread(40)
"""
    assert run_python(SWEEP + code) == ("refused", "")


def test_torch_is_not_half_imported():
    code = """
import sys
limited(100)
try:
    ops.abs
except MemoryError as error:
    print(str(error).startswith("abs: "), [name for name in sys.modules if name[:5] == "torch"])
"""
    assert run_python(SWEEP + code) == ("True []", "")


def test_a_limit_on_data_leaves_out_the_code_of_libraries():
    code = """
        import re, resource, numpy as np
        from infini import ops
        used = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
        resource.setrlimit(resource.RLIMIT_DATA, (used + (120 << 20), resource.RLIM_INFINITY))
        print(ops.relu(np.ones(1)).item())
    """
    assert run_python(code)[0] == "1.0"

"""Calls at each stage of the interpreter's shutdown. Each is right or raises, and nothing hangs."""

import textwrap

import pytest

from tests.support.processes import run_python

# `attempt` needs no global and no built-in, since either may be gone when it runs.
PRELUDE = """
import atexit, os, signal, sys, threading, time, types
import numpy as np
signal.alarm(120)
X = np.arange(-3, 4)
ARRAYS = [X.astype(dtype) for dtype in ("f4", "f8", "f2")]

def attempt(ops, name="relu", x=ARRAYS[0], write=os.write, Exception=Exception):
    try:
        result = ops.relu(x) if name == "relu" else ops.mul(x, x)
        wanted = [0, 0, 0, 0, 1, 2, 3] if name == "relu" else [9, 4, 1, 0, 1, 4, 9]
        write(1, b"right " if result.tolist() == wanted else b"wrong ")
    except Exception:
        write(1, b"raised ")

def attempt_all(ops, attempt=attempt, arrays=ARRAYS):
    attempt(ops)
    attempt(ops, "relu", arrays[1])
    attempt(ops, "mul")

def importing():
    from infini import ops
    attempt_all(ops)

class Finaliser:
    def __init__(self, function, *arguments):
        self.function, self.arguments = function, arguments
    def __del__(self):
        self.function(*self.arguments)
"""
LOADED = "from infini import ops; attempt(ops)\n"
STAGES = {
    "thread": """
        threading.Thread(target=lambda: (threading.main_thread().join(), attempt_all(ops))).start()
    """,
    "atexit": "atexit.register(attempt_all, ops)",
    "garbage": """
        import gc
        gc.set_threshold(1 << 30)
        garbage = [Finaliser(attempt_all, ops)]
        garbage.append(garbage)
        del garbage
    """,
    "generator": """
        def generate():
            try:
                yield
            finally:
                attempt_all(ops)
        generator = generate()
        next(generator)
    """,
}


def outcomes(*pieces, **variables):
    output, errors = run_python("\n".join(map(textwrap.dedent, (PRELUDE, *pieces))), **variables)
    assert errors == ""
    return output.split()


@pytest.mark.parametrize("stage", STAGES)
def test_loaded_and_new_kernels_work(stage, tmp_path):
    assert outcomes(LOADED, STAGES[stage], INFINI_OPS_CACHE_DIR=tmp_path) == ["right"] * 4
    assert len(list(tmp_path.iterdir())) == 3


def test_torch_tensors_are_still_known_as_such():
    code = """
        import torch
        from infini import ops
        x = torch.arange(-3.0, 4.0)
        attempt(ops, "relu", x)
        new = Finaliser(attempt, ops, "mul", x)
        negated = Finaliser(attempt, ops, "relu", torch._neg_view(-x))
    """
    assert sorted(outcomes(code)) == ["raised", "right", "right"]


def test_a_first_call_raises_once_python_can_import_nothing():
    found = outcomes("from infini import ops; ops.relu", STAGES["generator"])
    assert found == ["raised"] * 3


def test_a_first_import_in_the_final_collection_works():
    assert outcomes(STAGES["garbage"].replace("attempt_all, ops", "importing")) == ["right"] * 3


def test_code_that_an_exit_handler_first_loads_stays_mapped():
    """llvmlite's own handler then comes too late to run, so it frees what it can."""
    code = """
        def handler():
            from infini import ops
            attempt(ops)
            global finaliser
            finaliser = Finaliser(attempt_all, ops)
        atexit.register(handler)
    """
    assert outcomes(code) == ["right"] * 4


def test_calls_are_never_wrong_while_modules_are_emptied():
    """Python empties the modules that outlive the last collection, the newest first."""
    code = """
        functions = types.SimpleNamespace(relu=ops.relu, mul=ops.mul)
        sys.kept = []
        for size, (name, module) in enumerate(list(sys.modules.items())):
            if name.startswith(("infini", "llvmlite")):
                probe = types.ModuleType("probe")
                probe.new = Finaliser(attempt, functions, "mul", ARRAYS[size % 3])
                probe.loaded = Finaliser(attempt, functions)
                probe.clear = Finaliser(sys.modules["infini"]._launcher.clear_plans, ops.mul)
                sys.modules[name] = sys.modules.pop(name)
                sys.modules[f"probe{size}"] = probe
                sys.kept += [module, probe]
    """
    found = outcomes(LOADED, code)
    assert set(found) == {"right", "raised"}
    assert found.count("right") > found.count("raised") > 50


def test_an_exit_handler_may_wait_for_a_daemon_thread_that_compiles():
    code = """
        go = threading.Event()
        thread = threading.Thread(target=lambda: (go.wait(), attempt_all(ops)), daemon=True)
        thread.start()
        atexit.register(lambda: (go.set(), thread.join()))
    """
    assert outcomes(code, LOADED) == ["right"] * 4


def test_a_compile_that_a_daemon_thread_begins_during_the_last_handler_ends(tmp_path):
    before = """
        go, compiling = threading.Event(), threading.Event()
        atexit.register(lambda: (go.set(), compiling.wait()))
    """
    after = """
        from infini.jit import compiler
        optimised = compiler._optimised
        compiler._optimised = lambda *arguments: (compiling.set(), optimised(*arguments))[1]
        def work():
            go.wait()
            ops.silu(ARRAYS[0])
            while True:
                ops.Silu.clear_cache()
                ops.silu(ARRAYS[0])
        threading.Thread(target=work, daemon=True).start()
        sys.modules["kept"] = types.ModuleType("kept")
        sys.modules["kept"].finaliser = Finaliser(attempt_all, ops)
    """
    found = outcomes(before, LOADED, after, INFINI_OPS_CACHE_DIR=tmp_path)
    assert len(found) == 4
    assert "wrong" not in found
    assert len(list(tmp_path.iterdir())) >= 2


def test_a_daemon_thread_that_is_stuck_with_a_lock_makes_new_calls_raise():
    code = """
        from infini.jit import compiler
        from infini.runtime import forking
        forking._EXIT_SECONDS = 0
        stuck = threading.Event()
        compiler.load = lambda *arguments: (stuck.set(), threading.Event().wait())
        threading.Thread(target=ops.silu, args=ARRAYS[:1], daemon=True).start()
        stuck.wait()
    """
    assert outcomes(LOADED, code, STAGES["garbage"]) == ["right", "right", "raised", "raised"]


def test_forgetting_the_exit_handlers_does_not_stop_other_threads():
    code = """
        atexit._clear()
        threading.Thread(target=attempt_all, args=[ops]).start()
    """
    assert outcomes(LOADED, code) == ["right"] * 4

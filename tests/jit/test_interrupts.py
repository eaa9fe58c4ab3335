"""Ctrl-C during a first compile, and the end of a process that is still at work."""

import collections
import signal
from pathlib import Path

import pytest

from tests.support.processes import run_python


@pytest.mark.slow
def test_the_library_is_usable_after_an_interrupt_at_any_stage():
    code = f"""
        import sys
        sys.path.append({str(Path(__file__).parent)!r})
        import interrupted
        interrupted.main(7)
    """
    rows = [line.split("\t") for line in run_python(code)[0].splitlines()]
    assert [row for row in rows if row[-1] not in ("interrupted", "ignored", "not reached")] == []
    reached = collections.Counter(stage for stage, _, outcome in rows if outcome == "interrupted")
    assert len(reached) == 7
    assert min(reached.values()) >= 4, reached


def test_a_process_that_an_interrupt_ends_lets_the_compile_finish(tmp_path):
    code = """
        import signal, threading, numpy, infini
        from infini.jit import compiler
        optimised = compiler._optimised
        def interrupting(*arguments):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            return optimised(*arguments)
        compiler._optimised = interrupting
        infini.ops.relu(numpy.ones(3))
    """
    errors = run_python(code, status=-signal.SIGINT, INFINI_OPS_CACHE_DIR=tmp_path)[1]
    assert errors.endswith("KeyboardInterrupt\n")
    assert [entry.suffix for entry in tmp_path.iterdir()] == [""]


def test_kernels_compile_where_no_thread_can_be_started():
    code = """
        import _thread, numpy, infini
        def refuse(*arguments):
            raise RuntimeError("can't start new thread")
        _thread.start_new_thread = refuse
        print(infini.ops.relu(numpy.arange(-1.0, 2.0)).tolist())
    """
    assert run_python(code)[0] == "[0.0, 0.0, 1.0]"


def test_kernels_compile_whatever_stack_size_threads_are_given(tmp_path):
    code = """
        import threading, numpy, infini
        x = numpy.ones((64, 64), "f")
        threading.stack_size(64 << 10)
        infini.ops.linear(x, x, None, x)
        print(x[0, 0], threading.stack_size() >> 10)
    """
    assert run_python(code, INFINI_OPS_CACHE_DIR=tmp_path)[0] == "64.0 64"


def test_a_process_may_end_while_daemon_threads_are_in_kernels():
    code = """
        import threading, numpy, infini
        x, started = numpy.ones(1 << 20), threading.Semaphore(0)
        def work():
            while True:
                infini.ops.relu(x)
                started.release()
        for _ in range(3):
            threading.Thread(target=work, daemon=True).start()
        print(all(started.acquire() for _ in range(20)))
    """
    assert run_python(code) == ("True", "")

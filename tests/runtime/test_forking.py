"""A fork while another thread is in its first lookup or call."""

import textwrap

import pytest

from tests.support.processes import run_python

PRELUDE = """
import os, signal, sys, threading, warnings
import numpy as np
import infini
from infini import ops
warnings.simplefilter("ignore", DeprecationWarning)  # About a fork with threads.
X = np.arange(-3.0, 4.0)

def call():
    assert (ops.relu(X) == X.clip(0)).all()

def status_in_child(function):
    if not (child := os.fork()):
        signal.alarm(60)
        function()
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

def fork_at(place, work, meanwhile=lambda: None):
    '''Holds a thread at `place` in `work` until a fork begins. The child does `work` too.'''
    reached, forking = threading.Event(), threading.Event()
    os.register_at_fork(before=forking.set)

    def profile(frame, event, argument):
        if f"{frame.f_code.co_filename}:{frame.f_code.co_name}".endswith(place):
            sys.setprofile(None)
            reached.set()
            forking.wait()
            meanwhile()

    thread = threading.Thread(target=lambda: (sys.setprofile(profile), work()))
    thread.start()
    assert reached.wait(60)
    print(status_in_child(work))
    thread.join()
"""


def run(code):
    output, errors = run_python(PRELUDE + textwrap.dedent(code))
    assert errors == ""
    return output


@pytest.mark.parametrize(
    ("place", "work"),
    [
        ("backends/__init__.py:load", "call"),
        ("jit/values.py:<module>", "call"),
        ("contract.py:matching_order", "call"),
        ("infini/quantization.py:<module>", "lambda: infini.quantize(np.ones((1, 32)), 'q8_0')"),
    ],
)
def test_the_child_can_do_what_the_thread_was_doing(place, work):
    assert run(f"fork_at({place!r}, {work})") == "0"


def test_the_thread_may_use_and_import_modules_that_have_fork_handlers():
    code = """
        import logging
        def meanwhile():
            logging.getLogger("new")
            import concurrent.futures.thread
        infini.runtime.forking._FORK_SECONDS = 600
        signal.alarm(120)
        fork_at("jit/values.py:<module>", call, meanwhile)
    """
    assert run(code) == "0"


def test_the_thread_may_wait_for_another_that_begins_a_call():
    code = """
        def meanwhile():
            other = threading.Thread(target=lambda: ops.Relu.active_implementation_indices("no"))
            other.start()
            other.join()
        infini.runtime.forking._GIVE_WAY_SECONDS = 0.01
        ops.relu
        fork_at("kernel.py:trace", call, meanwhile)
    """
    assert run(code) == "0"


def test_a_fork_goes_ahead_if_the_thread_waits_for_it():
    code = """
        forked = threading.Event()
        os.register_at_fork(after_in_parent=forked.set)
        infini.runtime.forking._FORK_SECONDS = 0.01
        fork_at("kernel.py:trace", call, forked.wait)
    """
    assert run(code) == "0"


def test_threads_that_plan_without_a_pause_let_a_fork_through():
    code = """
        call()
        done = threading.Event()
        def work():
            while not done.is_set():
                ops.Relu.clear_cache()
                call()
        for _ in range(3):
            threading.Thread(target=work, daemon=True).start()
        infini.runtime.forking._FORK_SECONDS = 600
        signal.alarm(120)
        print({status_in_child(lambda: ops.mul(X, X)) for _ in range(3)})
        done.set()
    """
    assert run(code) == "{0}"

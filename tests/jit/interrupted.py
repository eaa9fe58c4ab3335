"""Presses Ctrl-C at one point after another of a first call, each time in a fresh child.

    python interrupted.py COUNT

It tries up to COUNT points in each stage, and prints the stage, the point and the outcome.
A point is where Python looks for signals: on entering a function, and on leaving a C function.
"""

import _thread
import collections
import os
import re
import signal
import sys
import tempfile
import threading
import traceback

import numpy as np

from infini import ops

X = np.arange(-40.0, 40.0)
# Python's own import locks are not safe from an interrupt, whatever is being imported.
UNSAFE = "<frozen importlib._bootstrap>"
STAGES = {
    "LLVM's lock": r"llvmlite/binding/ffi.py:__(enter|exit)__",
    "LLVM": r"llvmlite/",
    "compiling": r"infini/jit/(compiler|exclusive)",
    "the cache": r"infini/core/cache",
    "tracing": r"infini/jit/",
    "planning": r"infini/",
    "other libraries": r"",
}


def call():
    assert (ops.relu(X) == X.clip(0)).all()


def watched(function, on_point):
    """Runs `function`, and shows `on_point` the points of every thread."""
    start = _thread.start_new_thread

    def profile(frame, event, argument):
        if event in ("call", "c_return") and frame.f_code.co_filename not in (UNSAFE, __file__):
            on_point(frame.f_code, frame.f_lineno, event)

    def start_watched(target, arguments):
        return start(lambda: (sys.setprofile(profile), target(*arguments)), ())

    _thread.start_new_thread = start_watched
    sys.setprofile(profile)
    try:
        function()
    finally:
        sys.setprofile(None)
        _thread.start_new_thread = start


def in_child(function, *arguments):
    """What `function` returns, or how it failed."""
    reading, writing = os.pipe()
    with tempfile.TemporaryDirectory() as cache, open(reading) as answer:
        if not (child := os.fork()):
            signal.alarm(30)
            os.environ["INFINI_OPS_CACHE_DIR"] = cache
            try:
                result = function(*arguments)
            except BaseException:
                result = traceback.format_exc()
            with open(writing, "w") as pipe:
                pipe.write(result)
            os._exit(0)
        os.close(writing)
        result = answer.read()
        status = os.waitpid(child, 0)[1]
    return f"ended by signal {os.WTERMSIG(status)}" if status else result


def label(code, line, event):
    return f"{code.co_filename}:{code.co_name}:{line}:{event}"


def list_points():
    points = {}
    watched(call, lambda *point: points.setdefault(label(*point)))
    return "\n".join(points)


def interrupt(wanted):
    sent = []

    def on_point(*point):
        if not sent and label(*point) == wanted:
            sent.append(True)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    try:
        watched(call, on_point)
    except KeyboardInterrupt:
        outcome = "interrupted"
    except RuntimeError as error:  # Before Python 3.12, from a `__set_name__`.
        outcome = "interrupted" if type(error.__cause__) is KeyboardInterrupt else repr(error)
    else:
        outcome = "ignored" if sent else "not reached"  # Python ignores an error in a finaliser.

    # Another thread would wait for ever on a lock that was left held.
    results = []
    other = threading.Thread(target=lambda: results.append(ops.mul(X, X)))
    other.start()
    other.join()
    assert (results[0] == X * X).all()
    call()
    return outcome


def main(count):
    stages = collections.defaultdict(list)
    for point in in_child(list_points).splitlines():
        stages[next(stage for stage in STAGES if re.search(STAGES[stage], point))].append(point)
    for stage, points in stages.items():
        for point in points[:: -(-len(points) // count)]:
            print(stage, point, in_child(interrupt, point), sep="\t", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]))

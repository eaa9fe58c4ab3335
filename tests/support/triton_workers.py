"""Runs tests in the processes that Triton needs: one that interprets, and others that compile.

`TRITON_INTERPRET` is read when Triton is imported, so one process cannot do both.
"""

import copyreg
import functools
import gc
import importlib
import importlib.util
import multiprocessing
import os
import traceback
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import pytest

from infini.core import dtypes
from tests.support import quick_interpreter

SLOT = 10
needs_triton = pytest.mark.skipif(
    not importlib.util.find_spec("triton"), reason="Triton is not installed"
)


def _dtype(name):
    return dtypes.BY_NAME[name]


copyreg.pickle(dtypes.DType, lambda dtype: (_dtype, (dtype.name,)))


def _start(interprets, gc_threshold):
    gc.set_threshold(*gc_threshold)
    os.environ["TRITON_INTERPRET"] = str(int(interprets))
    if interprets:
        quick_interpreter.install()


@functools.cache
def _worker(interprets, name):
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, context, _start, (interprets, gc.get_threshold()))


def _run(module, name, arguments):
    try:
        getattr(importlib.import_module(module), name).__wrapped__(**arguments)
    except BaseException:
        return traceback.format_exc()
    return None


def _in_worker(interprets, test, name=""):
    @needs_triton
    @functools.wraps(test)
    def run(**arguments):
        try:
            worker = _worker(interprets, name)
            failure = worker.submit(_run, test.__module__, test.__name__, arguments)
            if failure.result():
                pytest.fail(failure.result(), pytrace=False)
        except BrokenProcessPool:
            _worker.cache_clear()
            raise

    return run


interpreted = functools.partial(_in_worker, True)
"""Decorates a test that calls `SLOT`. Its parameters must be picklable, so it has no fixtures."""
compiling = functools.partial(_in_worker, False)
"""The same for a test that uses `triton_targets`."""
launching = functools.partial(_in_worker, False, name="null GPU")
"""The same for a test that uses `null_gpu`, whose driver a process cannot unload."""

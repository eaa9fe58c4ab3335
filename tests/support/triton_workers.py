"""Runs tests in the processes that Triton needs: one that interprets, and others that compile.

`TRITON_INTERPRET` is read when Triton is imported, so one process cannot do both.
"""

import copyreg
import dataclasses
import functools
import gc
import importlib
import importlib.util
import multiprocessing
import operator
import os
import traceback
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import pytest

from infini.core import dtypes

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
        _patch_language_once_a_launch()
        _skip_unused_overflow_checks()
        _describe_each_type_once()


def _patch_language_once_a_launch():
    """The interpreter does it again for each call of a helper, which takes most of its time."""
    from triton.runtime import interpreter

    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)
        return None

    def launch_afresh(*arguments, **keywords):
        patched.clear()
        return launch(*arguments, **keywords)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def _skip_unused_overflow_checks():
    """The interpreter repeats each int32 operation in 64 bits for an assertion that is off."""
    from triton.runtime.interpreter import interpreter_builder as builder

    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _describe_each_type_once():
    """The interpreter works out the same few shapes and NumPy dtypes for every operation."""
    from triton.language import core
    from triton.runtime import interpreter

    initialise, blocks = core.block_type.__init__, {}
    wrap, tensors = core.tensor.__init__, {}
    look_up, found = interpreter._get_np_dtype, {}

    def initialise_block(self, element_ty, shape):
        key = element_ty.name, *map(operator.index, shape)
        if key not in blocks:
            initialise(self, element_ty, shape)
            blocks[key] = vars(self)
        vars(self).update(blocks[key])

    def initialise_tensor(self, handle, type):
        if type.name not in tensors:
            wrap(self, None, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle, type=type)

    def numpy_dtype(dtype):
        if dtype.name not in found:
            found[dtype.name] = look_up(dtype)
        return found[dtype.name]

    core.block_type.__init__, core.tensor.__init__ = initialise_block, initialise_tensor
    interpreter._get_np_dtype = numpy_dtype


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

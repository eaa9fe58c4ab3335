"""For testing what stands on the matrix core."""

import numpy as np

from infini import conformance, ops
from infini.core import dtypes
from infini.core.contract import CONTRACTS
from infini.samples.generators import InputGenerator
from tests.support.by_name import run_guarded
from tests.support.layouts import between_protected_pages


def whole(draw, *shape, dtype=None):
    """Small integers, whose products add up exactly in any order."""
    return draw.array(draw.random.integers(-4, 5, shape), dtype)


def wide(array):
    return array.astype(np.float64)


def with_output(name, arguments):
    return conformance.with_outputs(
        CONTRACTS[name], arguments, InputGenerator(dtypes.float32, name)
    )


def result(name, arguments, slot=0, layout="dense"):
    """The output of a run between guard bytes."""
    placed = run_guarded(name, with_output(name, arguments), slot, layout)
    return placed[CONTRACTS[name].signatures[0][-1].name]


def assert_rounds_from(actual, exact, context=""):
    assert actual.shape == np.shape(exact), context
    conformance.assert_close(str(context), actual, np.asarray(exact).astype(actual.dtype), 0, 0)


def beside_protected_page(array, at_end):
    """A copy, in the same order of axes, that touches an unreadable page at its end or start."""
    memory = between_protected_pages(array.nbytes)
    start = len(memory) - array.nbytes if at_end else 0
    flat = memory[start : start + array.nbytes].view(array.dtype)
    copy = flat.reshape(array.shape, order="C" if array.flags.c_contiguous else "F")
    copy[...] = array
    return copy


def assert_stays_between_protected_pages(name, arguments):
    function, expected = getattr(ops, name), with_output(name, arguments)
    runs = [
        conformance.map_tensors(lambda x, at_end=at_end: beside_protected_page(x, at_end), expected)
        for at_end in (False, True)
    ]
    for placed in (expected, *runs):
        function(**placed, implementation_index=0)
    out = CONTRACTS[name].signatures[0][-1].name
    assert expected[out].tobytes() == runs[0][out].tobytes() == runs[1][out].tobytes()

"""Running and checking an operator, given its name and its arguments by name."""

import numpy as np
import pytest

from infini import conformance, ops
from infini.core import dtypes
from infini.core.contract import CONTRACTS
from tests.support.calls import on_threads
from tests.support.layouts import Guarded


def assert_within_tolerance(name, actual, expected, dtype=None):
    bounds = CONTRACTS[name].tolerance.of(dtype or dtypes.BY_NAME[actual.dtype.name])
    assert actual.shape == expected.shape
    conformance.assert_close(name, actual, expected, *bounds)


def run_guarded(name, arguments, slot, layout="dense"):
    """Runs the operator on misaligned copies with guard bytes, and returns those."""
    guarded = Guarded(layout, misalignment=1)
    placed = conformance.map_tensors(guarded, arguments)
    getattr(ops, name)(**placed, implementation_index=slot)
    guarded.check()
    return placed


def tensor_bytes(arguments):
    return {name: x.tobytes() for name, x in arguments.items() if isinstance(x, np.ndarray)}


def assert_refused(name, arguments, slot, kind, message):
    """The call raises `kind`, with the operator's name and `message`, and writes nothing."""
    before = tensor_bytes(arguments)
    with pytest.raises(kind, match=f"^{name}: .*{message}"):
        getattr(ops, name)(**arguments, implementation_index=slot)
    assert tensor_bytes(arguments) == before


def assert_same_on_any_thread_count(name, arguments):
    results = []
    for count in (1, 2, 5):
        with on_threads(count):
            results.append(tensor_bytes(run_guarded(name, arguments, 0)))
    assert results[0] != tensor_bytes(arguments)
    assert results[0] == results[1] == results[2]

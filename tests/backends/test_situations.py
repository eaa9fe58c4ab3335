"""Every operator in every awkward situation, on CPU slot 0, slot 8 and Triton's interpreter."""

import sys
import types

import numpy as np
import pytest
import torch

from infini.conformance import map_tensors, to_torch
from infini.core import dtypes
from tests.support.accelerators import OnDevice
from tests.support.by_name import assert_refused
from tests.support.operators import TESTED, each_cpu_slot
from tests.support.situations import arrays_of, check_every_situation, samples_of
from tests.support.triton_targets import served_operators
from tests.support.triton_workers import SLOT, interpreted


@each_cpu_slot
@pytest.mark.parametrize("name", TESTED)
def test_on_cpu(name, slot):
    check_every_situation(name, slot)


@pytest.mark.parametrize("name", [name for name in served_operators() if not TESTED[name].target])
@interpreted
def test_in_the_interpreter(name):
    check_every_situation(name, SLOT)


def unwritable(array):
    read_only = array.copy()
    read_only.flags.writeable = False
    yield read_only
    if array.size > 1:
        yield np.ndarray(array.shape, array.dtype, array.copy(), strides=[0] * array.ndim)


class JaxArray:
    """Like JAX's, its capsule does not say that it is immutable."""

    def __init__(self, array):
        self.__dlpack__ = to_torch(array).__dlpack__


@each_cpu_slot
@pytest.mark.parametrize("name", TESTED)
def test_a_jax_array_is_read_and_never_written(name, slot, monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", types.SimpleNamespace(Array=JaxArray))
    samples = samples_of(name, dtypes.bfloat16, slot)
    arguments = map_tensors(np.copy, samples.fullest.arguments)
    written, arrays = samples.written(samples.fullest), arrays_of(arguments)
    inputs = {key: JaxArray(array) for key, array in arrays.items() if key not in written}
    samples.call({**arguments, **inputs}, slot)
    samples.compare(samples.fullest, arguments)
    for key in written:
        immutable = {**arguments, **inputs, key: JaxArray(arguments[key])}
        assert_refused(name, immutable, slot, ValueError, f"`{key}` needs to be writable")


def unreadable(array):
    yield to_torch(array).to("meta")
    yield torch.zeros(array.shape).to_sparse()
    yield torch._neg_view(to_torch(array))
    yield OnDevice(array, "mlu")
    if array.itemsize > 1:
        yield array.view(array.dtype.newbyteorder())


@each_cpu_slot
@pytest.mark.parametrize("name", TESTED)
def test_a_tensor_that_cannot_be_used_is_named(name, slot):
    samples = samples_of(name, dtypes.bfloat16, slot)
    arguments = map_tensors(np.copy, samples.fullest.arguments)
    samples.call(arguments, slot)  # A kept plan must not admit what follows.
    for key in samples.written(samples.fullest):
        for value in unwritable(arguments[key]):
            assert_refused(name, {**arguments, key: value}, slot, ValueError, f"`{key}`")
    for key, array in arrays_of(arguments).items():
        for value in unreadable(array):
            kinds = (TypeError, ValueError)
            assert_refused(name, {**arguments, key: value}, slot, kinds, f"`{key}`")

"""For interpreted tests: checking every memory access, and borrowing the other slots' tests."""

import contextlib
import itertools
from unittest import mock

import numpy as np
import pytest

from infini.runtime import readers
from tests.support.triton_targets import contents_unchecked
from tests.support.triton_workers import SLOT


@contextlib.contextmanager
def as_on_a_device():
    """Bad indices reach the kernels, and an access outside the launch's tensors fails."""
    from triton.runtime.interpreter import InterpreterBuilder as Builder

    from infini.backends.triton.launch import Launch

    launch, load, store = Launch.__call__, Builder.create_masked_load, Builder.create_masked_store
    ranges = []

    def checked_launch(self, operands):
        ranges.clear()
        for tensor in filter(lambda tensor: tensor.size, self.tensors.values()):
            start = readers.address_of(operands[tensor.argument.operand]) + tensor.offset
            ranges.append([start + end * tensor.dtype.size for end in tensor.reach()])
        launch(self, operands)

    def check(pointers, mask):
        used = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
        if used.size:
            first, last = int(used.min()), int(used.max())
            assert any(low <= first and last <= high for low, high in ranges), "out of bounds"

    def checked_load(self, pointers, mask, *others):
        check(pointers, mask)
        return load(self, pointers, mask, *others)

    def checked_store(self, pointers, value, mask, *others):
        check(pointers, mask)
        return store(self, pointers, value, mask, *others)

    accesses = {"create_masked_load": checked_load, "create_masked_store": checked_store}
    with (
        contents_unchecked(),
        mock.patch.object(Launch, "__call__", checked_launch),
        mock.patch.multiple(Builder, **accesses),
    ):
        yield


def borrowing(*tests):
    """Parametrises over tests that take a `slot`, for `run_borrowed`."""
    return pytest.mark.parametrize("test", tests, ids=lambda test: test.__name__[len("test_") :])


def run_borrowed(test, setting=as_on_a_device):
    """Runs the test on the interpreter's slot, with every combination of its other parameters."""
    choices = []
    for mark in test.pytestmark:
        names, rows = mark.args
        if names != "slot":
            names = [names] if isinstance(names, str) else names
            rows = [getattr(row, "values", row if len(names) > 1 else [row]) for row in rows]
            choices.append([list(zip(names, row, strict=True)) for row in rows])
    with setting():
        for chosen in itertools.product(*choices):
            test(**dict(itertools.chain(*chosen)), slot=SLOT)

"""The memory that a call uses lives until it ends, whatever another thread assigns to a tensor."""

import functools
import gc
import types
import weakref

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from infini import ops, quantize, run_calls
from infini.core.contract import CONTRACTS
from infini.runtime import readers
from tests.support.processes import run_python

RACE = """
    import sys, threading, torch, infini
    from infini import ops

    class Subclass(torch.Tensor):
        pass

    # At this size freed memory is unmapped at once.
    torch.set_grad_enabled(False)
    layer = infini.accelerate(torch.nn.Sequential(torch.nn.Linear(4096, 2304, bias=False)))
    weight, x, out = layer[0].weight, torch.ones(1, 4096), torch.zeros(1, 2304)
    special, ids = torch.ones(2304, 4096).as_subclass(Subclass), torch.tensor([2303])
    weight.fill_(1)
    swaps, finished = 0, False

    def swap():
        global swaps
        while not finished:
            weight.data, special.data = torch.ones(2304, 4096), torch.ones(2304, 4096)
            swaps += 1

    def replay():
        while True:
            with infini.record() as step:
                ops.linear(x, weight, out=out.zero_())
            try:
                step.replay()
                return out
            except RuntimeError as error:
                assert "`weight` was resized, moved" in str(error)

    ways = [
        lambda: layer(x),
        lambda: ops.linear(x, weight),
        lambda: ops.linear(x, special),
        lambda: ops.embedding(ids, weight) * 4096,
        lambda: infini.run_calls([(ops.linear, x, weight, None, out.zero_())] * 4) or out,
        replay,
    ]
    sys.setswitchinterval(1e-5)
    threading.Thread(target=swap).start()
    try:
        for way in ways:
            until = swaps + 6
            while swaps < until:
                assert (way() == 4096).all()
    finally:
        finished = True
    print("survived")
"""


def test_weights_are_replaced_while_calls_run():
    assert run_python(RACE)[0] == "survived"


def convert_twice(tensor):
    """The tensor ends with another dtype, and usually at the address that it had."""
    tensor.data = tensor.data.float()
    tensor.data = tensor.data.half()


def running(action):
    """Ones, whose reading runs Python code, during which another thread could act."""
    array = np.ones(4096, np.float32)
    return types.SimpleNamespace(__dlpack__=lambda **how: (action(), array.__dlpack__(**how))[1])


class Acting(TorchFunctionMode):
    def __init__(self, name, action):
        self.name, self.actions = name, [action]

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function.__name__ == self.name and self.actions:
            self.actions.pop()()
        return function(*arguments, **keywords or {})


def threes():
    return torch.full((4096,), 3, dtype=torch.bfloat16)


def test_a_tensor_is_converted_while_a_later_argument_is_read_or_its_call_is_queued():
    out, last = np.zeros((2, 4096), np.float32)
    ops.rms_norm(threes(), running(lambda: None), 7.0, threes())  # Planning reads a call twice.
    for _ in range(3):
        x, y = threes(), threes()
        ops.rms_norm(x, running(functools.partial(convert_twice, x)), 7.0, normed := threes())
        later = running(functools.partial(convert_twice, y))
        run_calls([(ops.cast, y, out), (ops.relu, later, last)])
        assert (normed[0], out[0]) == (0.75, 3)


@pytest.mark.parametrize("during", ["empty", "untyped_storage"])
def test_a_tensor_is_converted_while_the_output_is_allocated_or_its_storage_is_held(during):
    for x in (threes(), threes()):
        act = convert_twice if during == "empty" else lambda x: setattr(x, "data", x.data.float())
        with Acting(during, functools.partial(act, x)) as mode:
            result = ops.relu(x)
        assert (result == 3).all()
        assert not mode.actions


def test_slot_8_refuses_a_tensor_that_was_converted_after_it_was_read():
    x, out = threes(), threes()
    ops.rms_norm(x, running(lambda: None), 0.1, out, implementation_index=8)
    with pytest.raises(RuntimeError, match=r"^rms_norm: `input` was given another dtype"):
        ops.rms_norm(x, running(lambda: convert_twice(x)), 0.1, out, implementation_index=8)


def test_quantize_words_its_error_from_memory_that_it_holds():
    weight = np.ones((4096, 4096), np.float32)
    weight[-1, -1] = np.nan
    copying = types.SimpleNamespace(
        __dlpack__=lambda **how: weight.copy().__dlpack__(**how), shape=weight.shape
    )
    with pytest.raises(ValueError, match=r"got nan at \(4095, 4095\)"):
        quantize(copying, "q8_0")


def test_indices_that_shrink_before_their_error_is_worded(monkeypatch):
    from infini.contracts.checks import IndicesWithin

    ids, verify = torch.full((1 << 16,), 9), IndicesWithin.verify

    def shrink_first(rule, contents):
        ids.data = torch.tensor([9])
        verify(rule, contents)

    monkeypatch.setattr(IndicesWithin, "verify", shrink_first)
    with pytest.raises(RuntimeError, match=r"^embedding: `input` was given another dtype or shape"):
        ops.embedding(ids, torch.ones(2, 2))


def test_matching_a_later_overload_keeps_no_tensor_of_the_callers_alive():
    def call():
        x = torch.ones(3)
        CONTRACTS["add"].match([readers.describe(x, 0)] * 2, ())
        return weakref.ref(x)

    call()
    gc.disable()
    try:
        assert call()() is None
    finally:
        gc.enable()

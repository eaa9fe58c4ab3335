"""The memory that a call uses lives until it ends, whatever another thread assigns to a tensor."""

import types

import numpy as np
import pytest
import torch

from infini import ops, run_calls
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
        with infini.record() as step:
            ops.linear(x, weight, out=out)
        try:
            while True:
                step.replay()
        except RuntimeError as error:
            assert "`weight` was resized, moved" in str(error)
        return out

    ways = [
        lambda: layer(x),
        lambda: ops.linear(x, weight),
        lambda: ops.linear(x, special),
        lambda: ops.embedding(ids, weight) * 4096,
        lambda: infini.run_calls([(ops.linear, x, weight, None, out)] * 4) or out,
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


def replacing(tensor, values):
    """An array whose every reading gives `tensor` new memory, as another thread could then."""
    array = np.ones(len(values), np.float32)

    def export(**options):
        tensor.data = torch.tensor(values)
        return array.__dlpack__(**options)

    return types.SimpleNamespace(__dlpack__=export)


def test_a_tensor_that_gets_new_memory_after_it_was_read():
    x = torch.zeros(2)
    for _ in range(3):
        assert ops.add(x, replacing(x, [3.0, 4.0])).tolist() == [4, 5]


def test_a_tensor_that_gets_new_memory_while_its_call_is_queued():
    x, out, last = torch.zeros(2), torch.zeros(2), np.zeros(2, np.float32)
    for value in (3.0, 5.0):
        run_calls([(ops.relu, x, out), (ops.relu, replacing(x, [value] * 2), last)])
    assert out.tolist() == [5, 5]


def test_indices_that_shrink_before_their_error_is_worded(monkeypatch):
    from infini.contracts.checks import IndicesWithin

    ids, verify = torch.full((1 << 16,), 9), IndicesWithin.verify

    def shrink_first(rule, contents):
        ids.data = torch.tensor([9])
        verify(rule, contents)

    monkeypatch.setattr(IndicesWithin, "verify", shrink_first)
    with pytest.raises(RuntimeError, match=r"^embedding: `input` was resized during the call"):
        ops.embedding(ids, torch.ones(2, 2))

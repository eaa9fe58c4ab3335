"""Plain `infini.ops` calls under the tracers that run on real tensors."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from infini import ops
from infini.runtime import readers, torch_layout
from tests.support.processes import run_python

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.:DeprecationWarning")
TRACERS = [torch.jit.trace, lambda function, inputs: make_fx(function)(*inputs)]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def block(x, weight):
    """It returns outputs, fills one, and works in place."""
    normed, total = ops.add_rms_norm(x, ops.silu(x), weight, eps=1e-5)
    out = torch.empty_like(x)
    ops.mul(normed, total, out)
    ops.relu(out, out)
    return ops.cat([out, total], dim=1)


def test_a_jit_trace_follows_new_values_and_sizes():
    traced = torch.jit.trace(block, (torch.randn(3, 8), torch.randn(8)))
    for count in (3, 5, 1, 4):  # The graph is optimised after its first runs.
        inputs = torch.randn(count, 8), torch.randn(8)
        assert torch.equal(traced(*inputs), block(*inputs))


def test_a_jit_trace_has_gradients():
    traced = torch.jit.trace(lambda x: ops.silu(x), torch.randn(3, 8, requires_grad=True))
    x = torch.randn(5, 8, requires_grad=True)
    found, expected = (torch.autograd.grad(f(x).sum(), x) for f in (traced, F.silu))
    torch.testing.assert_close(found, expected)


def test_a_jit_trace_is_seen_in_the_first_call_and_without_torchs_symbol():
    assert torch_layout.address_of(torch, readers._KEY_TEST)
    run_python("""
        import torch
        from infini import ops
        from infini.runtime import readers
        readers._KEY_TEST = "absent"
        traced = torch.jit.trace(lambda x: ops.relu(x), torch.ones(2), check_trace=False)
        assert traced(torch.tensor([-1.0, 3.0])).tolist() == [0, 3]
    """)


@pytest.mark.parametrize("trace", TRACERS)
def test_an_array_is_a_constant_and_cannot_be_an_output(trace):
    array, x = np.full(8, 2, np.float32), torch.randn(8)
    assert torch.equal(trace(lambda x: ops.mul(x, array), (torch.ones(8),))(x), 2 * x)
    with pytest.raises(TypeError, match="relu: `out` needs to be a torch tensor"):
        trace(lambda x: ops.relu(x, array), (x,))


def test_a_jit_trace_refuses_an_instance():
    x, out = torch.ones(8), torch.zeros(8)
    relu = ops.Relu(x, out)
    with pytest.raises(RuntimeError, match="cannot record an operator's instance"):
        torch.jit.trace(lambda x: relu(x, out), x)
    assert not out.any()


def test_views_of_tensors_without_memory():
    """DLPack gives them a small address."""
    x, functionalize = torch.randn(3, 8), torch.func.functionalize
    assert torch.equal(functionalize(lambda x: ops.relu(x[1:]))(x), x[1:].relu())
    assert torch.equal(ops.add(x[1:], torch._efficientzerotensor(3, 8)[1:]), x[1:])
    with pytest.raises(RuntimeError, match="non-ATen"):
        functionalize(lambda x: ops.relu(x[1:], x[1:]))(x)

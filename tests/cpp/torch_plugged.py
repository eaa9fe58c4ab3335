"""Takes the built plugin's folder, and the steps to run. Only `library` imports `infini`."""

import gc
import importlib
import itertools
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.nn import functional

sys.path.append(sys.argv[1])
torch.utils.rename_privateuse1_backend("infini")
plugin = importlib.import_module("torch_plugin")
module = types.ModuleType("torch.infini")
module.is_available, module.device_count, module.current_device = lambda: True, lambda: 1, lambda: 0
torch._register_device_module("infini", module)

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
SHAPES = [(), (0,), (2, 0, 3), (1, 1), (3, 1, 5), (2,) * 9]


def draw(shape, dtype=torch.float32):
    """Sums of products of quarters are exact, in any order."""
    return torch.randint(-20, 20, shape).div(4).to(dtype)


def permutations(x):
    """Yields `x`, dense in each order of its axes."""
    axes = tuple(range(x.ndim))
    for order in itertools.permutations(axes):
        yield x.permute(order).contiguous().movedim(axes, order)


def check(function, *inputs):
    result = function(*(x.to("infini") for x in inputs))
    assert result.device.type == "infini"
    torch.testing.assert_close(result.cpu(), function(*inputs))


def rms_norm(x, weight):
    return functional.rms_norm(x, weight.shape, weight, 1e-5)


def results():
    assert plugin.describe() == {"shape": [2, 3], "strides": [3, 1]}
    for dtype in FLOATS + INTEGERS:
        unary = [torch.relu, functional.silu] if dtype in FLOATS else [torch.relu]
        for x in [*(draw(shape, dtype) for shape in SHAPES), *permutations(draw((2, 3, 4), dtype))]:
            for function in unary:
                check(function, x)
            for function, shape in itertools.product([torch.add, torch.mul], [x.shape[-1:], ()]):
                check(function, x, draw(shape, dtype))
                check(function, draw(shape, dtype), x)
    for m, k, n in [(3, 4, 5), (1, 1, 1), (1, 7, 1), (3, 0, 2), (0, 2, 3), (2, 3, 0)]:
        for function, batch in [(torch.mm, ()), (torch.bmm, (2,)), (torch.bmm, (0,))]:
            a, b = draw((*batch, m, k)), draw((*batch, k, n))
            for pair in itertools.product(permutations(a), permutations(b)):
                check(function, *pair)
    for shape in [(3, 8), (2, 3, 33), (0, 4), (2, 0, 4), (1, 1)]:
        check(rms_norm, draw(shape), draw(shape[-1:]))


def threads():
    """Each new size is a miss, which meets garbage tensors and a wait for the mutex."""

    def work(first):
        for size in range(first, first + 5):
            cycle = [draw((size,)).to("infini")]
            cycle.append(cycle)
            del cycle
            check(torch.add, draw((size,)), draw((size,)))
            check(torch.mm, draw((2, size)), draw((size, 3)))

    gc.set_threshold(10)
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(work, first) for first in (40, 50, 60, 70)]
        while not all(future.done() for future in futures):
            plugin.synchronize()
            time.sleep(1e-4)
        for future in futures:
            future.result()


def backward():
    x, y = draw((3, 7)), draw((3, 7))
    leaf = x.to("infini").requires_grad_()
    (leaf * y.to("infini")).backward(x.to("infini"))
    torch.testing.assert_close(leaf.grad.cpu(), x * y)


def library():
    ops, x = importlib.import_module("infini.ops"), draw((3, 5))
    torch.testing.assert_close(ops.add(x, x), x + x)
    check(torch.add, x, x)


def compiler():
    x = draw((11,))
    torch.testing.assert_close(torch.compile(lambda x: x + x, backend="eager")(x), x + x)
    check(torch.relu, x)


for step in sys.argv[2:]:
    globals()[step]()

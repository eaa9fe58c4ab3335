"""The contracts' cases, as torch tensors and as calls of `torch.ops.infini`."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from infini import conformance, ops, samples
from infini.core import dtypes
from infini.core.contract import CONTRACTS
from infini.dispatch.torch_bridge import torch_dtype
from tests.support.operators import usual_dtype


def tensors_of(arguments):
    values = [x for v in arguments.values() for x in (v if isinstance(v, list | tuple) else [v])]
    return [value for value in values if isinstance(value, torch.Tensor)]


def torch_cases(name, dtype=dtypes.float32, with_outputs=False):
    """Each case's arguments, the smallest that is not empty first."""
    contract = CONTRACTS[name]
    dtype = usual_dtype(name, dtype)
    made = conformance.cases(contract, dtype)
    found = []
    for case in made if with_outputs else samples.cases(contract, dtype):
        arguments = conformance.map_tensors(
            lambda a: conformance.to_torch(a.copy()), case.arguments
        )
        found.append(
            {n: torch_dtype(v) if isinstance(v, dtypes.DType) else v for n, v in arguments.items()}
        )

    def size(arguments):
        sizes = [tensor.numel() for tensor in tensors_of(arguments)]
        return sizes[0] < 2, sum(sizes)

    return sorted(found, key=size)


def copied(arguments):
    return conformance.map_tensors(lambda tensor: tensor.detach().clone(), arguments)


def as_tuple(results):
    return () if results is None else results if isinstance(results, tuple) else (results,)


class Recorder(TorchDispatchMode):
    """Keeps the calls that reach `torch.ops.infini`."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "infini":
            self.calls.append((operator, arguments, keywords or {}))
        return operator(*arguments, **keywords or {})


def dispatched(name, arguments):
    """The one call of `torch.ops.infini` that this call of `infini.ops` makes, and its results."""
    with Recorder() as recorder:
        results = getattr(ops, name)(**arguments)
    (call,) = recorder.calls
    return call, results

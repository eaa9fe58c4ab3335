"""The small sample call of every overload of every derived operator, as torch tensors."""

import torch

from infini.backends.aten import derived
from infini.backends.aten.derived.forms import forms_of
from infini.samples.aten import NEED_A_GPU, NEED_ANOTHER_LAYOUT
from infini.samples.aten.inputs import inputs
from infini.samples.aten.results import copied as copied
from infini.samples.aten.results import expected

RUNNABLE = sorted(derived.names() - NEED_A_GPU - NEED_ANOTHER_LAYOUT)


def floats(*shape):
    return torch.rand(shape) * 0.8 + 0.1


def overloads(name):
    """Each signature, its arguments in order with outputs that are not yet right, the results."""
    for signature in forms_of(name):
        given = inputs(name, signature)
        if "dtype" in given:
            given["dtype"] = torch.float64
        results = expected(name, signature, given)
        outputs = {key: torch.full_like(value, 7).contiguous() for key, value in results.items()}
        yield signature, {p.name: {**outputs, **given}[p.name] for p in signature}, results

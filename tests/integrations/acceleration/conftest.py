import collections

import pytest
import torch

from infini import ops
from infini.integrations.acceleration.catalogue import FORWARDS
from infini.integrations.acceleration.experts import Experts
from infini.integrations.acceleration.products import FUSED


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def calls(monkeypatch):
    """Counts the calls of each operator that succeed."""
    counts = collections.Counter()

    def spy(name):
        operator = getattr(ops, name)

        def counted(*arguments, **keywords):
            result = operator(*arguments, **keywords)
            counts[name] += 1
            return result

        monkeypatch.setattr(ops, name, counted)

    for name in {name for kind in (*FORWARDS.values(), Experts) for name in kind.operators}:
        if name != FUSED:  # It is not public.
            spy(name)
    return counts

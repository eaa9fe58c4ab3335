"""Shows operators by name in `torch.profiler`."""

from typing import Any

import torch

from infini.runtime import _launcher
from infini.runtime.plan import Operands


def install() -> None:
    _launcher.watch_torch_profiler(
        vars(torch.autograd.profiler), "_is_profiler_enabled", open_range
    )


def open_range(name: str, operands: Operands) -> object:
    """Opens and returns a profiler range, named as the call would be in torch's dispatcher."""
    tensors = [operand for operand in operands if isinstance(operand, torch.Tensor)]
    profiler: Any = torch._C._profiler
    opened = profiler._RecordFunctionFast(f"infini::{name}", tensors)
    opened.__enter__()
    return opened

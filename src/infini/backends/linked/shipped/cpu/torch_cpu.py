"""Links a function from torch's own library, as an example provider that runs on any machine."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from infini.backends.linked.declaration import link
from infini.backends.linked.library import Library

if TYPE_CHECKING:
    from torch import Tensor

TORCH_CPU = Library("torch_cpu", distribution="torch", glob="torch/lib/libtorch_cpu.so")


@link(
    "silu",
    platform="cpu",
    slot=16,
    library=TORCH_CPU,
    symbol="at::cpu::silu_out(at::Tensor&, at::Tensor const&)",
    returns="at::Tensor&",
)
def torch_silu(silu_out: Callable[..., Tensor], input: Tensor, out: Tensor) -> None:
    silu_out(out, input)

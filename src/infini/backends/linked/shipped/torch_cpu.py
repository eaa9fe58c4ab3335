"""A function of torch's own library, as an example that runs on any machine."""

from collections.abc import Callable

from torch import Tensor

from infini.backends.linked.providers import Library, link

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

"""vLLM's libraries, and the functions of its MetaX and Moore ports. Tested on a stand-in only."""

from collections.abc import Callable

from torch import Tensor

from infini.backends.linked.declaration import Adapter, link
from infini.backends.linked.library import Library
from infini.backends.linked.shipped.accelerators import declines_activation, declines_norm

PORT = Library("vllm", distribution="vllm", glob="vllm/_C*.so")
# NVIDIA's wheels can have other libraries whose names begin with `_C`.
_BY_SCOPE = {
    "_C": Library("vllm", distribution="vllm", glob="vllm/_C.*.so"),
    "_moe_C": Library("vllm_moe", distribution="vllm", glob="vllm/_moe_C.*.so"),
}


def link_operator(
    schema: str, declines: Callable[..., str | None] | None = None
) -> Callable[[Adapter], Adapter]:
    """Links one of vLLM's dispatcher operators on NVIDIA, to our operator of the same name."""
    scope, _, name = schema.partition("(")[0].partition("::")
    return link(
        name,
        platform="nvidia",
        slot=16,
        library=_BY_SCOPE[scope],
        schema=schema,
        dispatch_key="CUDA",
        declines=declines,
    )


def vllm_silu_and_mul(silu_and_mul: Callable[..., None], input: Tensor, out: Tensor) -> None:
    silu_and_mul(out, input)


def vllm_rms_norm(
    rms_norm: Callable[..., None], input: Tensor, weight: Tensor, eps: float, out: Tensor
) -> None:
    rms_norm(out, input, weight, eps)


for _platform in ("metax", "moore"):
    link(
        "silu_and_mul",
        platform=_platform,
        slot=16,
        library=PORT,
        symbol="silu_and_mul(at::Tensor&, at::Tensor&)",
        returns="void",
        declines=declines_activation,
    )(vllm_silu_and_mul)
    link(
        "rms_norm",
        platform=_platform,
        slot=16,
        library=PORT,
        symbol="rms_norm(at::Tensor&, at::Tensor&, at::Tensor&, double)",
        returns="void",
        declines=declines_norm,
    )(vllm_rms_norm)

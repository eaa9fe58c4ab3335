"""Providers from Cambricon's build of Apex, as of 0.1+mlu0.8.0. Tested only against a stand-in."""

from collections.abc import Callable

import torch
from torch import Tensor

from infini.backends.linked.declaration import link
from infini.backends.linked.library import Library
from infini.backends.linked.shipped.accelerators import declines_activation, declines_norm

GLU = Library("apex_glu_activation", distribution="apex", glob="glu_activation*.so")
NORM = Library("apex_fused_layer_norm", distribution="apex", glob="fused_layer_norm_cuda*.so")

# These empty tensors mean "no bias". Each function expects its own dtype, and both stay on the CPU.
_NO_GLU_BIAS = torch.empty(0, dtype=torch.int32, device="cpu")
_NO_NORM_BIAS = torch.empty(0, dtype=torch.float32, device="cpu")


@link(
    "silu_and_mul",
    platform="cambricon",
    slot=16,
    library=GLU,
    symbol="bias_swiglu_fwd(at::Tensor const&, at::Tensor const&)",
    returns="at::Tensor",
    declines=declines_activation,
)
def apex_silu_and_mul(bias_swiglu_fwd: Callable[..., Tensor], input: Tensor, out: Tensor) -> None:
    out.copy_(bias_swiglu_fwd(input, _NO_GLU_BIAS))


@link(
    "rms_norm",
    platform="cambricon",
    slot=16,
    library=NORM,
    symbol="rms_norm_affine(at::Tensor const&, at::Tensor const&, at::Tensor const&, double, long)",
    returns="std::vector<at::Tensor>",
    declines=declines_norm,
)
def apex_rms_norm(
    affine: Callable[..., list[Tensor]], input: Tensor, weight: Tensor, eps: float, out: Tensor
) -> None:
    out.copy_(affine(input, _NO_NORM_BIAS, weight, eps, input.ndim - 1)[0])

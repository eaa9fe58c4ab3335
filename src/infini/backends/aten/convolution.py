"""Convolutions."""

import torch
import torch.nn.functional as F
from torch import Tensor

from infini.backends.aten.formulas import formula
from infini.backends.aten.products import in_one_dtype


@formula()
def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
    out: Tensor,
) -> Tensor:
    axes = input.dim() - 2
    if not input.numel() or not weight.numel():
        # torch refuses an empty input or weight, or drops the output channels.
        return out.new_zeros(()) if bias is None else bias.reshape(-1, *[1] * axes)
    input, weight, *biases = in_one_dtype(out, input, weight, bias)
    stride, padding, dilation = ([int(n) for n in sizes] for sizes in (stride, padding, dilation))
    missing = []
    for axis in range(-1, -1 - axes, -1):
        needed = (out.shape[axis] - 1) * stride[axis] + (weight.shape[axis] - 1) * dilation[axis]
        missing += [0, max(needed + 1 - input.shape[axis] - 2 * padding[axis], 0)]
    # Only `torch._convolution` can turn off TF32, cuDNN's default, without a global setting.
    return torch._convolution(
        F.pad(input, missing) if any(missing) else input,
        weight,
        biases[0] if biases else None,
        *(stride, padding, dilation, False, [0] * axes, groups),
        benchmark=torch.backends.cudnn.benchmark,
        deterministic=torch.backends.cudnn.deterministic,
        cudnn_enabled=torch.backends.cudnn.enabled,
        allow_tf32=False,
    )

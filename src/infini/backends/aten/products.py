"""Matrix products."""

import torch
import torch.nn.functional as F
from torch import Tensor

from infini.backends.aten.formulas import formula


@formula()
def linear(input: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> Tensor:
    kinds = {tensor.dtype for tensor in (input, weight, bias, out) if tensor is not None}
    if len(kinds) > 1:
        work = torch.float64 if torch.float64 in kinds else torch.float32
        input, weight, bias = (
            input.to(work),
            weight.to(work),
            None if bias is None else bias.to(work),
        )
    return F.linear(input, weight, bias)

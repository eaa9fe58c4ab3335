"""A gated MLP on torch tensors, in bfloat16."""

import torch
from torch.nn import functional

import infini.ops as ops

torch.manual_seed(0)
x = torch.randn(8, 256).bfloat16()
gate_up = (torch.randn(2 * 512, 256) / 16).bfloat16()
down = (torch.randn(256, 512) / 32).bfloat16()

y = ops.linear(ops.silu_and_mul(ops.linear(x, gate_up)), down)

gate, up = functional.linear(x.double(), gate_up.double()).chunk(2, dim=-1)
expected = functional.linear(functional.silu(gate) * up, down.double())
torch.testing.assert_close(y.double(), expected, rtol=1e-2, atol=1e-2)
print(f"largest error: {(y - expected).abs().max():.4f}")

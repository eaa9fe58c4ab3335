"""Tutorial 1: an elementwise formula. This is the clamped SwiGLU of gpt-oss."""

import torch
from timing import compare

import infini
from infini import lang


def reference(gate, up, limit=7.0):
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


# The function is traced, and describes one element. A parameter with a float as its default is a
# number, which may change from call to call. The others are tensors, and they broadcast.
@infini.operator(reference=reference)
def clamped_swiglu(gate, up, limit=7.0):
    gate = lang.minimum(gate, limit)
    up = lang.minimum(lang.maximum(up, -limit), limit)
    return gate * lang.sigmoid(1.702 * gate) * (up + 1)


if __name__ == "__main__":
    infini.check(clamped_swiglu)
    for tokens in (1, 256):
        # The halves of one projection are strided views, which the kernel reads where they lie.
        gate, up = torch.randn(tokens, 2 * 2880, dtype=torch.bfloat16).chunk(2, -1)
        compare(clamped_swiglu, reference, gate, up)

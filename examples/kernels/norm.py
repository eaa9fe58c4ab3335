"""Tutorial 2: a row-wise formula. This is the gated RMSNorm of recurrent layers."""

import torch
from timing import compare
from torch.nn.functional import rms_norm, silu

import infini
from infini import lang


def reference(x, gate, weight, eps=1e-6):
    return rms_norm(x, x.shape[-1:], weight, eps) * silu(gate)


# `lang.mean` reduces the last axis, and its result broadcasts along the row again. Each reduction
# is one pass over a row that stays in the cache, so memory is read and written once.
@infini.operator(reference=reference)
def gated_rms_norm(x, gate, weight, eps=1e-6):
    normalised = x * lang.rsqrt(lang.mean(x**2) + eps)
    return normalised * weight * gate * lang.sigmoid(gate)


if __name__ == "__main__":
    infini.check(gated_rms_norm)
    for tokens in (1, 256):
        x, gate = torch.randn(2, tokens, 4096, dtype=torch.bfloat16)
        compare(gated_rms_norm, reference, x, gate, torch.randn(4096, dtype=torch.bfloat16))

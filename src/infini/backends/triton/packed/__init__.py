"""Operators on packed weights.

One matrix product kernel serves every format, for both `quantized_linear` and `fused_moe`.
"""

from infini.backends.triton.packed import embedding as embedding
from infini.backends.triton.packed import experts as experts
from infini.backends.triton.packed import linear as linear

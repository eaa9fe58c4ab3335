"""The operators of recurrent layers.

These kernels turn off automatic FMA fusion and call `fma` explicitly, so that a token's rounding
cannot depend on its position in a call.
"""

from infini.backends.triton.recurrent import convolution as convolution
from infini.backends.triton.recurrent import gated_norm as gated_norm
from infini.backends.triton.recurrent import scans as scans

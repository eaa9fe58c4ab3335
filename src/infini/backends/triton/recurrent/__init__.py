"""The operators of recurrent layers.

Only `fma` fuses a product with a sum, so that the compiler cannot round a token by its place in a
call.
"""

from infini.backends.triton.recurrent import convolution as convolution
from infini.backends.triton.recurrent import gated_norm as gated_norm
from infini.backends.triton.recurrent import scans as scans

"""Matrix products of quantised operands, built on the `gemm` package.

`scaled` multiplies int8 by int8. `experts` multiplies tokens by the 4-bit or 8-bit weights of their
experts, using `gemm.packed`. `routing` groups those tokens by expert, and `weights` reads the
weights.
"""

from infini.backends.cpu.kernels.quantized import experts as experts
from infini.backends.cpu.kernels.quantized import scaled as scaled

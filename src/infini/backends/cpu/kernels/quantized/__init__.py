"""Products of quantised operands, on the matrix core.

`scaled` multiplies int8 by int8. `experts` multiplies the tokens that `routing` gathers for each
expert by the 4-bit or 8-bit weights that `weights` reads, on the packed product.
"""

from infini.backends.cpu.kernels.quantized import experts as experts
from infini.backends.cpu.kernels.quantized import scaled as scaled

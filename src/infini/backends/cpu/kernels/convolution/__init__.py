"""Convolutions, all treated as having three spatial axes.

`direct` serves groups with too few filters to fill the matrix core's tile, depthwise ones above
all. `indirect` serves many outputs whose patches overlap, and `im2col` the rest. None holds more of
the input than one task needs.
"""

from infini.backends.cpu.kernels.convolution import operators as operators

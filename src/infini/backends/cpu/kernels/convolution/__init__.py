"""Convolutions, all treated as having three spatial axes.

`im2col` feeds the matrix core, and `direct` serves groups with too few filters to fill its tile,
depthwise ones above all. Neither holds more of the input than one task needs.
"""

from infini.backends.cpu.kernels.convolution import operators as operators

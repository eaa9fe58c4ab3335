"""Convolutions, all treated as having three spatial axes.

`direct` handles groups with too few filters to fill a GEMM tile, mainly depthwise convolutions.
`indirect` handles problems with many outputs whose patches overlap, and `im2col` the rest. None of
them copies more of the input at a time than one task needs.
"""

from infini.backends.cpu.kernels.convolution import operators as operators

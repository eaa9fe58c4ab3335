"""Attention as a tiled online softmax, which never holds a whole row of scores.

A "row" is one query of one head. The rows that share a KV head are processed together, so keys and
values are read once for all of them. `prefill` handles sequences with many rows, and `decode` those
with few. Both follow the arithmetic in `softmax`, so their results for a row are bit-identical.
"""

from infini.backends.cpu.kernels.attention import operators as operators

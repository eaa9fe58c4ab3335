"""The attention core: a tiled online softmax that never holds a whole row of scores.

A "row" is one query of one head. The rows that share a KV head are taken together, so keys and
values are read once for all of them. `prefill` serves sequences with many rows and `decode` those
with few. Both follow the arithmetic in `softmax`, and so give a row the same bits.
"""

from infini.backends.cpu.kernels.attention import operators as operators

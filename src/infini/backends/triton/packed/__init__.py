"""Operators on packed weights. One product serves every format, `quantized_linear` and experts."""

from infini.backends.triton.packed import embedding as embedding
from infini.backends.triton.packed import experts as experts
from infini.backends.triton.packed import linear as linear

"""Packed weights from random file blocks, and their values by the `gguf` package."""

import gguf
import numpy as np

from infini import quantization
from infini.formats.table import BY_GGUF_TYPE, FORMATS

BLOCK_TYPES = [row.name for row in BY_GGUF_TYPE.values() if row.codes]


def gguf_type(name):
    return gguf.GGMLQuantizationType[name.upper()]


def random_blocks(name, rows, columns, seed=0):
    """Every bit is random, but for the top bits of the factors' exponents."""
    block, size = gguf.GGML_QUANT_SIZES[gguf_type(name)]
    blocks = np.random.default_rng(seed).integers(256, size=(rows, columns // block, size))
    if name == "mxfp4":
        blocks[..., 0] = blocks[..., 0] % 8 + 120
    else:
        for start in (FORMATS[name].scale_at, FORMATS[name].minimum_at or FORMATS[name].scale_at):
            blocks[..., start + 1] &= 0x9F
    return blocks.astype(np.uint8).reshape(rows, -1)


def values_of(name, blocks):
    return gguf.quants.dequantize(blocks, gguf_type(name))


def packed_from(name, blocks, rows=None):
    block, size = gguf.GGML_QUANT_SIZES[gguf_type(name)]
    count = len(blocks if rows is None else rows)
    packed = quantization.empty(name, count, blocks.shape[1] // size * block)
    quantization.pack_blocks(blocks, packed, rows)
    return packed

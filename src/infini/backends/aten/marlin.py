"""Repacking quantised weights into the Marlin layout."""

import torch
from torch import Tensor

from infini.backends.aten.formulas import formula
from infini.contracts.marlin import AWQ_FIELDS, BLOCK_VALUES, Block


def _shifts(bits: int, like: Tensor) -> Tensor:
    return torch.arange(0, 32, bits, dtype=torch.int32, device=like.device)


def _unpacked(words: Tensor, bits: int) -> Tensor:
    """Unpacks the bit fields of each word along a new last axis."""
    return (words[..., None] >> _shifts(bits, words)) & ((1 << bits) - 1)


def _in_marlin_layout(matrix: Tensor, block: Block) -> Tensor:
    size_k, size_n = matrix.shape
    rows, columns = map(list, zip(*map(block.source, range(BLOCK_VALUES)), strict=True))
    blocks = matrix.reshape(
        size_k // block.rows, block.rows, size_n // block.columns, block.columns
    )
    stream = blocks.transpose(1, 2)[:, :, rows, columns]
    fields = stream.reshape(size_k // 16, size_n * block.bits // 2, 32 // block.bits)
    return (fields << _shifts(block.bits, matrix)).sum(-1, dtype=torch.int32)


@formula()
def gptq_marlin_repack(b_q_weight: Tensor, perm: Tensor, num_bits: int, is_a_8bit: bool) -> Tensor:
    matrix = _unpacked(b_q_weight, num_bits).transpose(1, 2).flatten(0, 1)
    matrix = matrix[perm.long()] if perm.numel() else matrix
    return _in_marlin_layout(matrix, Block(num_bits, is_a_8bit))


@formula()
def awq_marlin_repack(b_q_weight: Tensor, num_bits: int, is_a_8bit: bool) -> Tensor:
    matrix = _unpacked(b_q_weight, num_bits)[..., list(AWQ_FIELDS[num_bits])].flatten(1)
    return _in_marlin_layout(matrix, Block(num_bits, is_a_8bit))

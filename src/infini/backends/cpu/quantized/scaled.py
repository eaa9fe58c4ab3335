"""The product of two int8 matrices."""

from infini.backends.cpu import mapping
from infini.backends.cpu.gemm.epilogue import Epilogue
from infini.backends.cpu.gemm.product import multiply
from infini.backends.cpu.planners import implements
from infini.backends.cpu.program import Program
from infini.core import dtypes
from infini.core.dtypes import DType
from infini.core.tensor import Tensor

_OVERFLOWING_DEPTH = 2**31 // 128**2


@implements("cutlass_scaled_mm")
def cutlass_scaled_mm(
    program: Program,
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    out: Tensor,
) -> None:
    scales = [scale.view((), ()) if scale.size == 1 else scale for scale in (scale_a, scale_b)]
    output, depth = Epilogue(out, bias, factors=tuple(scales)), a.shape[1]
    left, right = a, b.transpose(0, 1)
    word = dtypes.int32 if program.target.has("avx512vnni") else dtypes.int16
    if depth % word.size or depth >= _OVERFLOWING_DEPTH:
        multiply(program, left, right, output)
    else:
        left, right = (_as_words(program, lines, word) for lines in (left, right))
        multiply(program, left, right, output, dtypes.int32)


def _as_words(program: Program, lines: Tensor, word: DType) -> Tensor:
    """Neighbours as one integer, through a copy if need be."""
    if lines.strides[1] != 1 or lines.strides[0] % word.size:
        lines = mapping.staged(program, lines)
    shape = lines.shape[0], lines.shape[1] // word.size
    return lines.reinterpret(word).view(shape, (lines.strides[0] // word.size, 1))

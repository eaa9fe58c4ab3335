"""The product of two int8 matrices."""

from infini.backends.cpu import microkernels
from infini.backends.cpu.drivers import mapping
from infini.backends.cpu.drivers.planners import implements
from infini.backends.cpu.drivers.program import Program
from infini.backends.cpu.gemm.epilogue import Epilogue
from infini.backends.cpu.gemm.product import multiply
from infini.core.dtypes import DType, working_float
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
    epilogue, k = Epilogue(out, bias, factors=tuple(scales)), a.shape[1]
    lhs, rhs = a, b.transpose(0, 1)
    microkernel = microkernels.select(program.target, a.dtype, b.dtype, out.dtype)
    if k % microkernel.kr or k >= _OVERFLOWING_DEPTH:
        microkernel = microkernels.widening(program.target, working_float(out.dtype))
    if microkernel.group_dtype:
        lhs, rhs = (_in_groups(program, each, microkernel.group_dtype) for each in (lhs, rhs))
    multiply(program, lhs, rhs, epilogue, microkernel)


def _in_groups(program: Program, operand: Tensor, group: DType) -> Tensor:
    """Views adjacent elements along `k` as one integer of dtype `group`, copying if necessary."""
    if operand.strides[1] != 1 or operand.strides[0] % group.size:
        operand = mapping.staged(program, operand)
    shape = operand.shape[0], operand.shape[1] // group.size
    return operand.reinterpret(group).view(shape, (operand.strides[0] // group.size, 1))

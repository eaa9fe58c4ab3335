"""The matrix product operators, which are planned by the `gemm` package."""

from infini.backends.cpu.drivers.planners import implements
from infini.backends.cpu.drivers.program import Program
from infini.backends.cpu.gemm.epilogue import Epilogue
from infini.backends.cpu.gemm.product import multiply
from infini.backends.cpu.kernels.linear_epilogue import as_matrix, linear_epilogue
from infini.core.errors import Declined
from infini.core.tensor import Number, Tensor


@implements("linear")
def linear(
    program: Program, input: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor
) -> None:
    _needs_floats(input)
    fused_linear(program, input, weight, bias, None, None, None, out)


@implements("fused_linear")
def fused_linear(
    program: Program,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    gate: Tensor | None,
    residual: Tensor | None,
    out: Tensor,
) -> None:
    """Plans a linear layer with a fused epilogue. The operator's contract is private to
    `accelerate`, and is in `integrations/acceleration/products.py`."""
    # All tokens are viewed or copied as one matrix, so that the weights are read only once.
    tokens = as_matrix(program, input)
    with linear_epilogue(program, bias, activation, gate, residual, out) as epilogue:
        multiply(program, tokens, weight, epilogue)


@implements("gemm", in_place=("c",))
def gemm(
    program: Program,
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    alpha: Number,
    beta: Number,
    trans_a: int,
    trans_b: int,
    y: Tensor,
) -> None:
    left, right = a.transpose(-1, -2) if trans_a else a, b if trans_b else b.transpose(-1, -2)
    multiply(program, left, right, Epilogue(y, c, alpha, beta if c else None))


@implements("matmul")
def matmul(program: Program, input: Tensor, other: Tensor, out: Tensor) -> None:
    _needs_floats(input)
    if other.rank == 1:
        other, out = other.unsqueeze(-1), out.unsqueeze(-1)
    if input.rank == 1:
        input, out = input.unsqueeze(0), out.unsqueeze(-2)
    if other.rank == 2:
        linear(program, input, other.transpose(0, 1), None, out)
    else:
        multiply(program, input, other.transpose(-1, -2), Epilogue(out))


def _needs_floats(input: Tensor) -> None:
    if not input.dtype.is_float:
        raise Declined(f"`input` is {input.dtype}")

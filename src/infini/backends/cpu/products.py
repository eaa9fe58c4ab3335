"""Matrix products, on the matrix core."""

from infini.backends.cpu import layout, mapping
from infini.backends.cpu.matrix.product import multiply
from infini.backends.cpu.planners import implements
from infini.backends.cpu.program import Program
from infini.core.tensor import Tensor


@implements("linear")
def linear(
    program: Program, input: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor
) -> None:
    # All tokens form one matrix, through a copy if need be, so that the weights are read once.
    (tokens,), (results,) = layout.as_rows(input), layout.as_rows(out)
    if tokens.rank > 2:
        (tokens,) = layout.as_rows(mapping.staged(program, input))
    if results.rank == 2:
        multiply(program, tokens, weight, results, bias)
        return
    dense = program.buffer(out.dtype, out.shape)
    multiply(program, tokens, weight, layout.as_rows(dense)[0], bias)
    mapping.copy(program, dense, out)

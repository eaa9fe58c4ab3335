"""What the linear layers share: their tokens as one matrix, and the steps after the product."""

import contextlib
import functools
from collections.abc import Iterator

from infini import jit
from infini.backends.cpu.drivers import layout, mapping
from infini.backends.cpu.drivers.program import Program
from infini.backends.cpu.gemm.epilogue import Epilogue
from infini.core.tensor import Number, Tensor
from infini.lang import formulas
from infini.lang.vectors import inlined

ACTIVATIONS = {
    None: None,
    "silu": lambda x: inlined(formulas.silu, x),
    "gelu": lambda x: inlined(formulas.gelu, x, "none"),
    "gelu_tanh": lambda x: inlined(formulas.gelu, x, "tanh"),
    "relu": functools.partial(jit.maximum, second=0),
}


def as_matrix(program: Program, tensor: Tensor) -> Tensor:
    """Returns the tensor with its leading axes as one, through a copy if its strides need that."""
    (rows,) = layout.as_rows(tensor)
    return rows if rows.rank == 2 else layout.as_rows(mapping.staged(program, tensor))[0]


@contextlib.contextmanager
def linear_epilogue(
    program: Program,
    bias: Tensor | None,
    activation: str | None,
    gate: Tensor | None,
    residual: Tensor | None,
    out: Tensor,
) -> Iterator[Epilogue[Tensor, Number]]:
    """Yields the epilogue for a product that the `with` block plans. If `out` cannot be viewed as a
    matrix, the product goes to a buffer that is copied to `out` afterwards."""
    dense = None if layout.as_rows(out)[0].rank == 2 else program.buffer(out.dtype, out.shape)
    yield Epilogue(
        layout.as_rows(dense or out)[0],
        bias,
        activation=ACTIVATIONS[activation],
        gate=gate and as_matrix(program, gate),
        residual=residual and as_matrix(program, residual),
    )
    if dense:
        mapping.copy(program, dense, out)

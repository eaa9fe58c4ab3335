"""The epilogue: what happens to a sum on its way to memory."""

from collections.abc import Callable
from typing import Any, NamedTuple

from infini import jit
from infini.backends.cpu.gemm.tuning import STORE_AHEAD
from infini.core import dtypes
from infini.jit import Array, Index, Span, Value


class Epilogue(NamedTuple):
    """`out = activation(alpha * sums * factors + beta * addend) * gate + residual`.

    All but `out` may be absent. It holds tensors when planned, and arrays when traced. With a
    `beta` of 0, a NaN in `addend` does not show.
    """

    out: Any
    addend: Any = None
    alpha: Any = None
    beta: Any = None
    factors: tuple[Any, ...] = ()
    activation: Callable[[Value], Value] | None = None
    gate: Any = None
    residual: Any = None

    @property
    def matrices(self) -> list[Any]:
        return [self.out, *self.factors, *filter(None, (self.addend, self.gate, self.residual))]

    def with_matrices(self, matrices: list[Any]) -> "Epilogue":
        count = 1 + len(self.factors)
        factors, rest = tuple(matrices[1:count]), iter(matrices[count:])
        addend, gate, residual = [x and next(rest) for x in (self.addend, self.gate, self.residual)]
        return Epilogue(
            matrices[0], addend, self.alpha, self.beta, factors, self.activation, gate, residual
        )

    def map(self, view: Callable[[Any], Any]) -> "Epilogue":
        return self.with_matrices([view(matrix) for matrix in self.matrices])

    def of_batch(self, batch: Value) -> "Epilogue":
        return self.map(lambda matrix: matrix.row(batch, 2))

    def store(self, row: Index, span: Span, sums: Value) -> None:
        compute_dtype = dtypes.working_float(sums.dtype, self.out.dtype)
        sums = sums.to(compute_dtype)
        if self.alpha is not None:
            sums *= self.alpha.to(compute_dtype)
        for factor in self.factors:
            sums *= factor[row, span].to(compute_dtype)
        if self.addend is not None:
            addend = self.addend[row, span].to(compute_dtype)
            if self.beta is None:
                sums += addend
            else:
                sums = jit.select(
                    self.beta.equals(0), sums, jit.fma(addend, self.beta.to(compute_dtype), sums)
                )
        if self.activation is not None:
            sums = self.activation(sums)
        if self.gate is not None:
            sums *= self.gate[row, span].to(compute_dtype)
        if self.residual is not None:
            sums += self.residual[row, span].to(compute_dtype)
        self.out[row, span] = sums

    def store_line(self, row: Index, column: Index, count: Index, sums: Array) -> None:
        """Stores `count` sums from scratch memory, which has room for whole vectors."""
        for span in jit.spans(count, jit.lanes_of(sums.dtype)):
            self.out.prefetch(row + STORE_AHEAD, column + span.start, level=2)
            self.store(row, span.moved(column), sums[Span(span.start, span.lanes)])

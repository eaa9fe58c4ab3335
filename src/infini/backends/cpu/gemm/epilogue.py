"""The epilogue of a matrix product: the operations that are applied to a sum as it is stored."""

import itertools
from collections.abc import Callable
from typing import Generic

from infini import jit
from infini.backends.cpu.drivers.generics import NumberT, TensorT
from infini.backends.cpu.gemm.tuning import STORE_AHEAD
from infini.core import dtypes
from infini.jit import Array, Const, Index, Span, Struct, Value


class Epilogue(Struct, Generic[TensorT, NumberT]):
    """`out = activation(alpha * sums * factors + beta * addend) * gate + residual`.

    All but `out` may be absent. With a `beta` of 0, a NaN in `addend` does not show.
    """

    out: TensorT
    addend: TensorT | None = None
    alpha: NumberT | None = None
    beta: NumberT | None = None
    factors: tuple[TensorT, ...] = ()
    activation: Const[Callable[[Value], Value] | None] = None
    gate: TensorT | None = None
    residual: TensorT | None = None

    @property
    def matrices(self) -> list[TensorT]:
        others = filter(None, (self.addend, self.gate, self.residual))
        return list(itertools.chain((self.out,), self.factors, others))

    def with_matrices(self, matrices: list[TensorT]) -> "Epilogue[TensorT, NumberT]":
        count = 1 + len(self.factors)
        factors, rest = tuple(matrices[1:count]), iter(matrices[count:])
        addend, gate, residual = [x and next(rest) for x in (self.addend, self.gate, self.residual)]
        return Epilogue(
            matrices[0], addend, self.alpha, self.beta, factors, self.activation, gate, residual
        )

    def map(self, view: Callable[[TensorT], TensorT]) -> "Epilogue[TensorT, NumberT]":
        return self.with_matrices([view(matrix) for matrix in self.matrices])

    def of_batch(self: "Epilogue[Array, Value]", batch: Value) -> "Epilogue[Array, Value]":
        return self.map(lambda matrix: matrix.row(batch, 2))

    def store(self: "Epilogue[Array, Value]", row: Index, span: Span, sums: Value) -> None:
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

    def store_line(
        self: "Epilogue[Array, Value]", row: Index, column: Index, count: Index, sums: Array
    ) -> None:
        """Applies the epilogue to `count` sums and stores them in `row`, from `column` on. `sums`
        must be padded to whole vectors."""
        for span in jit.spans(count, jit.lanes_of(sums.dtype)):
            for matrix in filter(None, (self.out, self.gate, self.residual)):
                matrix.prefetch(row + STORE_AHEAD, column + span.start, level=2)
            self.store(row, span.moved(column), sums[Span(span.start, span.lanes)])

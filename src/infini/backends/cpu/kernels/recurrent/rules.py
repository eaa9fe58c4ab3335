"""What sets the gated delta rule and the selective scan apart, within the one recurrence.

Each has the same members. `gate_inputs` loads one or two numbers of a token. `gates` is given
those, and the sums of squares of the key and the query, with a token in each lane. `finish` makes
the output from `query @ S`.
"""

from __future__ import annotations

from typing import Generic, NamedTuple

from infini import jit
from infini.backends.cpu.drivers.generics import NumberT, TensorT
from infini.contracts.recurrent import L2_NORM_EPSILON
from infini.jit import Array, Const, Span, Struct, Value
from infini.lang import formulas
from infini.lang.vectors import inlined


class Gates(NamedTuple):
    """A token's update is `gain * (value - recall_gain * (key @ S))`."""

    decay: Value
    gain: Value
    recall_gain: Value
    out_gain: Value


def _softplus(x: Value) -> Value:
    """Returns `log(1 + e^x)`. The last term restores what `1 + small` rounds away, which is most of
    the result when the result is tiny."""
    small = jit.exp(-abs(x), never_positive=True)
    total = 1 + small
    return jit.maximum(x, 0) + (jit.log(total) + (small - (total - 1)) / total)


def _biased(x: Value, bias: Array | None, head: Value) -> Value:
    return x if bias is None else x + bias[head].to(x.dtype)


class DeltaRule(Struct, Generic[TensorT, NumberT]):
    g: TensorT
    beta: TensorT
    A_log: TensorT | None
    dt_bias: TensorT | None
    scale: NumberT
    normalises: Const[bool]
    beta_is_logit: Const[bool]

    recalls = True

    def gate_inputs(self: DeltaRule[Array, Value], row: Value, head: Value) -> list[Value]:
        return [self.g[row, head], self.beta[row, head]]

    def gates(
        self: DeltaRule[Array, Value], head: Value, inputs: list[Value], squares: list[Value]
    ) -> Gates:
        g, beta = inputs
        if self.A_log is not None:
            g = -jit.exp(self.A_log[head].to(g.dtype)) * _softplus(_biased(g, self.dt_bias, head))
        decay, scale = jit.exp(g), self.scale.to(g.dtype)
        beta = jit.sigmoid(beta) if self.beta_is_logit else beta
        if not self.normalises:
            return Gates(decay, beta, decay, scale)
        key_scale, query_scale = (1 / jit.sqrt(each + L2_NORM_EPSILON) for each in squares)
        return Gates(decay, beta * key_scale, decay * key_scale, scale * query_scale)

    def finish(self, result: Value, value: Value, row: Value, head: Value, span: Span) -> Value:
        return result


class Scan(Struct, Generic[TensorT, NumberT]):
    dt: TensorT
    A: TensorT
    D: TensorT | None
    z: TensorT | None
    dt_bias: TensorT | None
    dt_min: NumberT
    dt_max: NumberT
    dt_softplus: Const[bool]

    recalls = normalises = False

    def gate_inputs(self: Scan[Array, Value], row: Value, head: Value) -> list[Value]:
        return [self.dt[row, head]]

    def gates(
        self: Scan[Array, Value], head: Value, inputs: list[Value], squares: list[Value]
    ) -> Gates:
        dtype = inputs[0].dtype
        dt = _biased(inputs[0], self.dt_bias, head)
        dt = _softplus(dt) if self.dt_softplus else dt
        dt = jit.minimum(jit.maximum(dt, self.dt_min.to(dtype)), self.dt_max.to(dtype))
        decay = jit.exp(dt * self.A[head].to(dtype))
        return Gates(decay, dt, jit.constant(0, dtype), jit.constant(1, dtype))

    def finish(
        self: Scan[Array, Value], result: Value, value: Value, row: Value, head: Value, span: Span
    ) -> Value:
        if self.D is not None:
            skip = self.D[head] if len(self.D.shape) == 1 else self.D[head, span]
            result = jit.fma(value, skip.to(value.dtype), result)
        if self.z is not None:
            gate = self.z[row, head, span]
            result *= inlined(formulas.silu, gate, fast_math=self.z.dtype.size < 4)
        return result


Rule = DeltaRule[Array, Value] | Scan[Array, Value]

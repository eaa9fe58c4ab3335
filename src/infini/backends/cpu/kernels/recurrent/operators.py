"""The gated delta rule and the selective scan, as rules of the one recurrence."""

import math
from collections.abc import Sequence

from infini.backends.cpu.drivers.planners import implements
from infini.backends.cpu.drivers.program import Program
from infini.backends.cpu.kernels.recurrent import recurrence
from infini.backends.cpu.kernels.recurrent.rules import DeltaRule, Scan
from infini.core.tensor import Number, Tensor, constant


@implements("gated_delta_rule", in_place=["v"])
def gated_delta_rule(
    program: Program,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    scale: Number,
    use_qk_l2norm_in_kernel: bool,
    beta_is_logit: bool,
    out: Tensor,
    rules: Sequence[Tensor],
) -> None:
    rule = DeltaRule(g, beta, A_log, dt_bias, scale, use_qk_l2norm_in_kernel, beta_is_logit)
    recurrence.run(program, rule, k, q, v, state, rules[0], out)


@implements("selective_scan", in_place=["x", "z"])
def selective_scan(
    program: Program,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    state: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    dt_softplus: bool,
    dt_min: Number | None,
    dt_max: Number | None,
    out: Tensor,
    rules: Sequence[Tensor],
) -> None:
    limits = dt_min or constant(-math.inf), dt_max or constant(math.inf)
    rule = Scan(dt, A, D, z, dt_bias, *limits, dt_softplus)
    recurrence.run(program, rule, B, C, x, state, rules[0], out)

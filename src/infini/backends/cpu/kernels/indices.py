"""Checks tensors of indices before anything is written."""

from infini import jit
from infini.backends.cpu.drivers import layout
from infini.backends.cpu.drivers.planners import check_rule
from infini.backends.cpu.drivers.program import Program
from infini.contracts.checks import IndicesWithin
from infini.jit import Array, Value


@check_rule.register
def _check_indices(rule: IndicesWithin, program: Program) -> None:
    (tensor,) = layout.merge_axes([rule.tensor], rule.tensor.rank)
    if count := tensor.size:
        program.run(
            _indices_within, 1, tensor.unsqueeze(-1), count, rule.low, rule.limit, cost=count
        )


@jit.kernel
def _indices_within(task: Value, indices: Array, count: Value, low: Value, limit: Value) -> None:
    for number in jit.loop(count):
        value = jit.index(indices.row(number)[0])
        with jit.when((value < low) | (value >= limit)):
            jit.fail()

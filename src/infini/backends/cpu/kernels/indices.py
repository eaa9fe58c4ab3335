"""Checks tensors of indices before anything is written, and keeps the checked values."""

from infini import jit
from infini.backends.cpu.drivers import layout
from infini.backends.cpu.drivers.planners import Copies, check_rule
from infini.backends.cpu.drivers.program import Program
from infini.contracts.checks import IndicesWithin
from infini.jit import Array, Value


@check_rule.register
def _check_indices(rule: IndicesWithin, program: Program) -> Copies:
    tensor = rule.tensor
    distinct = tensor.unbroadcast() if 0 in tensor.strides else tensor
    copy = program.buffer(tensor.dtype, distinct.shape)
    if count := distinct.size:
        merged = distinct if distinct.rank == 1 else layout.merge_axes([distinct], distinct.rank)[0]
        program.run(_indices_within, 1, merged, copy, count, rule.low, rule.limit, cost=count)
    return {id(tensor): copy if distinct is tensor else copy.broadcast_to(tensor.shape)}


@jit.kernel
def _indices_within(
    task: Value, indices: Array, copy: Array, count: Value, low: Value, limit: Value
) -> None:
    indices = indices.restrided((*indices.shape, 1), (*indices.strides, 1))
    copy = copy.restrided((count,), (1,))
    for number in jit.loop(count):
        copy[number] = value = jit.index(indices.row(number).load_once(0))
        with jit.when((value < low) | (value >= limit)):
            jit.fail()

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
    copy, count = program.buffer(tensor.dtype, distinct.shape), distinct.size
    if count:
        (merged,) = layout.merge_axes([distinct], distinct.rank)
        arguments = merged.unsqueeze(-1), copy.view((count,), (1,)), rule.low, rule.limit
        program.run(_indices_within, 1, *arguments, cost=count)
    return {tensor: copy.broadcast_to(tensor.shape)}


@jit.kernel
def _indices_within(task: Value, indices: Array, copy: Array, low: Value, limit: Value) -> None:
    for number in jit.loop(copy.shape[0]):
        copy[number] = value = jit.index(indices.row(number).load_once(0))
        with jit.when((value < low) | (value >= limit)):
            jit.fail()

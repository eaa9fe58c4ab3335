"""Plans the operators that `infini.operator` declares."""

import functools
from collections.abc import Hashable, Sequence

from infini import jit
from infini.backends.cpu.drivers import layout, planners
from infini.backends.cpu.drivers.formulas import run_graph
from infini.backends.cpu.drivers.program import TASK_COST, Int64Arg, Program
from infini.core.tensor import Number, Tensor
from infini.dispatch.call import Call
from infini.dispatch.definitions import FullKernel, UsersFormula
from infini.jit import Array, Const, Value
from infini.lang import kernels
from infini.runtime.plan import Operands, Work

_MOST_BATCHES = 4096
"""A thread claims a batch of tasks at a time, so that tiny tasks cost little more than a loop."""


def plan(call: Call) -> Work:
    definition, names = call.contract.definition, call.contract.parameter_names
    if isinstance(definition, UsersFormula):
        planner = functools.partial(_plan_formula, definition)
        return planners.plan(planner, names, names, call)
    if not isinstance(definition, FullKernel):
        raise TypeError(f"{call.name} has no definition")
    work = planners.plan(functools.partial(_plan_kernel, definition), names, (), call)
    shapes = [getattr(call.arguments[name], "shape", ()) or (1,) for name in names]
    return work._replace(on_fault=functools.partial(_raise, call.name, definition, shapes))


def _plan_formula(definition: UsersFormula, program: Program, *values: object) -> None:
    *operands, out = values
    if isinstance(out, Tensor):
        run_graph(program, definition.graph(operands), out, operands)


def _plan_kernel(definition: FullKernel, program: Program, *values: object) -> None:
    """Plans a user's kernel. The cost of a task is unknown, so even two tasks are run in
    parallel."""
    count = definition.count_tasks(values)
    size = jit.ceil_div(count, _MOST_BATCHES) or 1
    passed = [
        Int64Arg(x) if p.type == "~int" and isinstance(x, Number) else x
        for p, x in zip(definition.signature, values, strict=True)
    ]
    program.run(
        _run_tasks,
        jit.ceil_div(count, size),
        tuple(None if isinstance(x, str) else x for x in passed),
        layout.Batches(count, size),
        cost=max(count, 2) * TASK_COST,
        definition=definition,
        checks=definition.checks_for(values),
        options=tuple(x if isinstance(x, str) else None for x in values),
    )


@jit.kernel
def _run_tasks(
    batch: Value,
    values: Sequence[Array | Value | bool | None],
    tasks: layout.Batches[Value],
    *,
    definition: Const[FullKernel],
    checks: Const[kernels.Checks],
    options: Const[Sequence[Hashable]],
) -> None:
    parts = zip(definition.signature, values, options, strict=True)
    arguments = {p.name: value if option is None else option for p, value, option in parts}
    for task in tasks.of(batch):
        kernels.trace_task(
            definition.function,
            task,
            arguments,
            definition.outputs,
            checks,
            definition.is_count_data,
        )


def _raise(
    operator: str,
    definition: FullKernel,
    shapes: list[tuple[int, ...]],
    operands: Operands,
    status: int,
) -> None:
    if status < 0:  # Only the bounds checks of `INFINI_OPS_CHECKED` give a negative status.
        raise IndexError(f"{operator}: the kernel reached outside a tensor")
    line, argument, axis = kernels.Fault.of(status)
    name, shape = definition.signature[argument].name, shapes[argument]
    rule = f"indices from 0 to less than {shape[axis]} on axis {axis}, as its shape is {shape}"
    where = f"line {line} of {definition.function.__code__.co_filename}"
    raise IndexError(f"{operator}: `{name}` needs {rule}, got another in {where}")

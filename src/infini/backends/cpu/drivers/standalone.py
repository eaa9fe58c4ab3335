"""Runs kernels that belong to no operator, such as the probes of `infini bench`."""

from collections.abc import Callable
from typing import Any

from infini.backends.cpu.drivers.program import Program
from infini.runtime import _launcher
from infini.runtime.forking import delays_fork
from infini.runtime.plan import Operands, Plan


class KernelFailed(RuntimeError):
    """A kernel has called `jit.fail`."""


def standalone(planner: Callable[..., None]) -> _launcher.Operator:
    """Returns a function that plans a call with `planner(program, ...)` and runs the plan. The
    arguments are not checked."""

    @delays_fork
    def plan(values: tuple[Any, ...], keywords: object, operand_count: int) -> Plan:
        program = Program()
        planner(program, *values)
        return Plan("standalone", program.work(_raise))

    return _launcher.Operator(plan)


def _raise(operands: Operands, status: int) -> None:
    raise KernelFailed(f"a kernel ended with status {status}")

"""Registers planners, the functions that add an operator's kernel launches to a `Program`.

The work that all planners need first is also here: checking rules and copying overlapping inputs.
"""

import functools
from collections.abc import Callable, Collection, Iterable
from typing import TypeVar

from infini.backends.cpu.drivers import mapping
from infini.backends.cpu.drivers.program import Program
from infini.core import dtypes
from infini.core.contract import Rule, named_parameters
from infini.core.dtypes import DType
from infini.core.errors import Declined
from infini.core.tensor import Overlap, Tensor
from infini.dispatch.call import Call, Verifier
from infini.dispatch.overlap import read_first
from infini.jit.trace import OUT_OF_BOUNDS
from infini.runtime.plan import Operands, Work

PLANNERS: dict[str, Callable[[Call], Work]] = {}
Planner = TypeVar("Planner", bound=Callable[..., None])
Copies = dict[int, object]
"""Maps the `id` of a tensor or a rule to its replacement, which holds the checked copies of its
indices."""
_COMPLEX = (dtypes.complex32, dtypes.complex64, dtypes.complex128)


@functools.singledispatch
def check_rule(rule: Rule, program: Program) -> Copies | None:
    """Adds a step that calls `jit.fail` if the rule is broken. The rule supplies the error message.

    Another thread may change a tensor after that step. So the step copies the indices that it
    checks, and the planner is given the copies. Kernels check uncopied indices again on use.
    """
    raise NotImplementedError(f"no kernel checks {type(rule).__name__}")


def implements(operator: str, in_place: Collection[str] = ()) -> Callable[[Planner], Planner]:
    """Registers `planner(program, ...)` for an operator. The planner's other parameters name the
    operator's arguments that it needs, or `rules` for the call's rules.

    The planner is not called if there is nothing to write. Its steps run after the contents of
    tensors have been checked. No input overlaps an output, except that an input named in `in_place`
    may be the output itself.
    """

    def declare(planner: Planner) -> Planner:
        register(operator, planner, named_parameters(planner, 1) or (), in_place)
        return planner

    return declare


def register(
    operator: str,
    planner: Callable[..., None],
    names: Collection[str],
    in_place: Collection[str] = (),
) -> None:
    """Registers a planner like `implements`, but with the names of its arguments given
    explicitly."""
    PLANNERS[operator] = functools.partial(plan, planner, names, in_place)


def require_dtype(tensor: Tensor, covered: Collection[DType]) -> None:
    """Declines a dtype that the contract admits and the kernel does not cover."""
    if tensor.dtype not in covered:
        raise Declined(f"`{tensor.name}` is {tensor.dtype}, not {' or '.join(map(str, covered))}")


def plan(
    planner: Callable[..., None], names: Collection[str], in_place: Collection[str], call: Call
) -> Work:
    overlaps = False
    for tensor in call.tensors:
        if tensor.dtype in _COMPLEX:
            raise Declined(f"`{tensor.name}` is {tensor.dtype}")
        overlaps = overlaps or tensor.argument.overlap > Overlap.NONE
    program = Program()
    copies: Copies = {}
    for rule in call.rules:
        copies.update(check_rule(rule, program) or ())
    if [tensor for tensor in call.written + call.pending if 0 not in tensor.shape]:
        values = [tuple(call.rules) if name == "rules" else call.arguments[name] for name in names]
        if copies:
            values = _with_copies(values, copies)
        if overlaps:
            copied = functools.partial(mapping.staged, program)
            values = [
                read_first(value, name in in_place, copied)
                for name, value in zip(names, values, strict=True)
            ]
        planner(program, *values)
    return program.work(functools.partial(_explain_fault, call.verifier()))


def _with_copies(values: Iterable[object], copies: Copies) -> list[object]:
    """Replaces values by their checked copies, also inside plain tuples, which hold the rules and
    the parts of a packed weight."""
    return [
        tuple(_with_copies(x, copies)) if type(x) is tuple else copies.get(id(x), x) for x in values
    ]


def _explain_fault(verify: Verifier, operands: Operands, status: int) -> None:
    if status == OUT_OF_BOUNDS:
        raise SystemError(
            f"{verify.operator}: a kernel reached outside a tensor; please report this"
        )
    verify(operands)
    raise RuntimeError(f"{verify.operator}: a tensor of indices changed during the call")

"""Registers each operator's planner, and does the preparation that all planners share."""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TypeVar

import torch

from infini.backends.triton import mapping, tuning
from infini.backends.triton.launch import Address
from infini.backends.triton.program import WORD, Program
from infini.core.contract import call_by_name, named_parameters
from infini.core.errors import CompileFailed, Declined
from infini.dispatch import torch_bridge
from infini.dispatch.call import Call
from infini.dispatch.overlap import read_first
from infini.runtime.plan import Operands, Work

Function = TypeVar("Function", bound=Callable[..., None])

_SHARES = (1.0, 0.75, 0.5, 0.25)
"""The fractions of the device's shared memory to plan with, in turn.

A smaller fraction is tried when a planner underestimates what this version of Triton needs.
"""


@dataclass
class Planner:
    function: Callable[..., None]
    in_place: Collection[str]

    def program(self, call: Call, share: float = 1.0, realigns: bool = False) -> Program:
        program = Program(call, realigns)
        memory = int(program.limits.shared_memory * share)
        program.limits = program.limits._replace(shared_memory=memory)
        if any(tensor.size for tensor in call.written + call.pending):
            values = {**call.arguments, "rules": tuple(call.rules)}
            copied = functools.partial(mapping.staged, program)
            arguments = {
                name: read_first(values[name], name in self.in_place, copied)
                for name in named_parameters(self.function, 1) or call.arguments
            }
            call_by_name(self.function, arguments, program)
        return program

    def __call__(self, call: Call) -> Work:
        torch_bridge.require_plain_memory(call)
        config = call.arguments.get("config")
        if config is not None and "auto_tuning" in config.items:
            return tuning.work(call, self.program, config.items["auto_tuning"])
        for share in _SHARES:
            try:
                return self._work(call, share, warns=False)
            except CompileFailed as failure:
                if "OutOfResources" not in str(failure):
                    break
            except Declined:
                if share == 1:
                    raise
                break
        return self._work(call, 1.0, warns=True)  # Repeat the first failure, now with a warning.

    def _work(self, call: Call, share: float, warns: bool) -> Work:
        """Plans and compiles the call.

        A plan serves later calls at any address. So if some tensors must be word-aligned, a second
        program that copies them first is compiled for the calls in which they are not.
        """
        program = self.program(call, share)
        work = program.work(call, warns)
        addresses = [Address(0, x, torch.uint8).read for x in program.read_by_words if x.size]
        if not addresses:
            return work
        usual = work.function
        realigning = self.program(call, share, realigns=True).work(call, warns).function
        assert usual is not None
        assert realigning is not None

        def run(operands: Operands) -> None:
            for address in addresses:
                if address(operands) % WORD:
                    return realigning(operands)
            return usual(operands)

        return Work(function=run)


PLANNERS: dict[str, Planner] = {}


def implements(operator: str, in_place: Collection[str] = ()) -> Callable[[Function], Function]:
    """Returns a decorator that registers `planner(program, ...)` for the operator.

    The planner is passed the arguments that it names, which may include `rules`. The planner is not
    called if there is nothing to write, and may raise `Declined`.

    No input overlaps an output, except that an input named in `in_place` may be the same tensor as
    an output. The contents of tensors are unchecked, so kernels mask every index that they load.
    """

    def register(function: Function) -> Function:
        PLANNERS[operator] = Planner(function, in_place)
        return function

    return register

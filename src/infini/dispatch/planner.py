"""Plans a call that has no cached plan: matches an overload, checks the call and picks a slot."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from infini.core import memory, settings, signatures
from infini.core.contract import Contract, scoped_class_name
from infini.core.errors import BrokenKernel, CompileFailed, Declined, InvalidArgument, NeedsTorch
from infini.core.signatures import Match
from infini.core.tensor import Unreadable
from infini.dispatch.call import Call
from infini.dispatch.registry import Implementation, Registry
from infini.dispatch.summary import CallSummary
from infini.runtime import _launcher, profiler
from infini.runtime.forking import delays_fork
from infini.runtime.plan import Plan, Summary, Work

_MAX_MATCHES = 256


class Planner:
    def __init__(self, registry: Registry, contract: Contract) -> None:
        self.registry = registry
        self.contract = contract
        self._matches: dict[object, Match] = {}

    def __call__(
        self, values: tuple[Any, ...], keywords: tuple[str, ...] | None, operand_count: int
    ) -> Plan:
        return self.plan(lambda: self.bind(values, keywords or (), operand_count))

    @delays_fork
    def plan(self, bind: Callable[[], Call]) -> Plan:
        try:
            if not profiler.ACTIVE:
                return self.assemble(bind())
            with profiler.span("planning", self.contract.name):
                return self.assemble(bind())
        except InvalidArgument as refusal:
            raise refusal.for_operator(self.contract.name) from None
        except memory.SYMPTOMS as error:
            memory.blame(self.contract.name, error)

    def assemble(self, call: Call) -> Plan:
        edition = _launcher.order_edition() if call.slot is None else 0
        slot, work = self.choose(call)
        written = [tensor.argument.operand for tensor in call.written]
        guards = [
            (number.operand, number.low, number.high, number.must_be_whole)
            for number in call.numbers
            if number.operand is not None and number.is_narrowed
        ]
        allocators = [(call.allocator(out), out.size * out.dtype.size) for out in call.pending]
        uses = tuple(written), tuple(guards), tuple(allocators), self.trace_line(call, slot)
        return tuple.__new__(Plan, (call.name, work, *uses, slot, self.summarize, edition))

    def summarize(
        self, values: tuple[Any, ...], keywords: tuple[str, ...] | None, operands: int, slot: int
    ) -> Summary:
        return CallSummary(self.bind(values, keywords or (), operands), slot)

    def bind(self, values: tuple[Any, ...], keywords: tuple[str, ...], operand_count: int) -> Call:
        contract = self.contract
        types = tuple(map(type, values))
        match = self._matches.get((types, keywords))
        if match is None:
            match = signatures.match(
                contract.matching_order,
                values,
                keywords,
                contract.returns_outputs,
                contract.keyword_only,
            )
            types_decide = tuple not in types and Unreadable not in types
            if types_decide and len(self._matches) < _MAX_MATCHES:
                self._matches[types, keywords] = match
        return Call(contract, match, values, operand_count)

    def choose(self, call: Call) -> tuple[int, Work]:
        reasons, candidates, is_broken = [], self._candidates(call), False
        while candidate := next(candidates, None):
            try:
                return candidate.slot, candidate.plan(call)
            except Declined as declined:
                reasons.append(f"slot {candidate.slot} ({candidate.name}): {declined}")
                is_broken |= isinstance(declined, CompileFailed)
                if isinstance(declined, NeedsTorch) and candidate.slot == call.slot:
                    every = self.registry.implementations(self.contract, call.platform)
                    candidates = islice((found for found in every if found.name == "torch"), 1)
        if reasons:
            kind = BrokenKernel if is_broken else NotImplementedError
            raise InvalidArgument(kind, "no slot accepts this call; " + "; ".join(reasons))
        slots = self.registry.slots(self.contract, call.platform)
        where = f"{self.contract.class_name} on {call.platform.name}"
        note = self.registry.inactive_note(self.contract, call.platform, call.slot)
        if call.slot is None:
            raise InvalidArgument(ValueError, f"there is no implementation of {where}{note}")
        message = f"`implementation_index` needs one of {slots} for {where}, got {call.slot}"
        raise InvalidArgument(ValueError, message + note)

    def _candidates(self, call: Call) -> Iterator[Implementation]:
        if call.slot is None:
            yield from self.registry.in_order(self.contract, call.platform)
        elif named := self.registry.in_slot(self.contract, call.platform, call.slot):
            yield named

    def trace_line(self, call: Call, slot: int) -> str | None:
        if not settings.trace_calls():
            return None
        scoped_name = "::".join(scoped_class_name(call.name))
        return (
            f'[INFINI_OPS_TRACE_CALLS] {{"operator_name": "{scoped_name}", '
            f'"device_type": "{call.platform.name}", "implementation": {slot}}}\n'
        )

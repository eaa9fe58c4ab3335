"""The order in which slots are tried: `infini.prefer` and `INFINI_OPS_PREFER`.

Each change increments the order's version number in the runtime, called its edition. The plan of a
call that names no slot records the edition at which planning began, and expires with that edition.
"""

import _thread
import contextlib
import numbers
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from infini.core.contract import CONTRACTS, Contract
from infini.core.errors import suggestion
from infini.dispatch.selection import SLOTS
from infini.runtime import _launcher

VARIABLE = "INFINI_OPS_PREFER"

Slots = tuple[int, ...]
KnownNames = Callable[[], Collection[str]]


class Order(NamedTuple):
    general: Slots = ()
    by_operator: Mapping[str, Slots] = {}

    def of(self, contract: Contract) -> Slots:
        """Returns the slots to try first: the operator's own, its target's, then the general."""
        inherited = self.of(contract.target) if contract.target else self.general
        own = self.by_operator.get(contract.name)
        return tuple(dict.fromkeys(own + inherited)) if own else inherited

    def __str__(self) -> str:
        """Returns the order as `INFINI_OPS_PREFER` spells it."""
        sharing: dict[Slots, list[str]] = {}
        for name, slots in sorted(self.by_operator.items()):
            sharing.setdefault(slots, []).append(name)
        clauses = [f"{','.join(names)}={_joined(slots)}" for slots, names in sharing.items()]
        return ";".join(filter(None, [*clauses, _joined(self.general)]))


_in_force = Order()
_published: Order | None = _in_force
"""The order that was last published to the runtime. After Ctrl-C it can lag behind `_in_force`."""
_linked: set[str] = set()
"""The operators that have gained a provider in this process."""
_lock = _thread.RLock()
os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


def in_force() -> Order:
    return _in_force


def put_in_force(order: Order) -> None:
    global _in_force
    with _lock:
        _in_force = order
        _publish(False)


def note_provider(operator: str, outdates_plans: bool) -> None:
    """Records that the operator has gained a provider, and publishes that to the runtime.

    If any preference is set, existing plans always expire, because the standby planner's plans rely
    on its own search for providers.
    """
    with _lock:
        _linked.add(operator)
        _publish(outdates_plans or _in_force != Order())


def _publish(outdates_plans: bool) -> None:
    global _published
    outdates_plans, _published = outdates_plans or _published != _in_force, None
    _launcher.publish_order(f"{_in_force}\n{' '.join(_linked)}", outdates_plans)
    _published = _in_force


def read_published(text: str, known_names: KnownNames) -> tuple[Order, set[str]]:
    """Returns another process's order, and the operators that have gained a provider there."""
    order, _, linked = text.partition("\n")
    return parse(order, known_names), set(linked.split())


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Turns preferences off in every thread, for a command that has to run our own kernels."""
    before = _in_force
    put_in_force(Order())
    try:
        yield
    finally:
        put_in_force(before)


def prefer(slots: Sequence[object], operators: object, known_names: KnownNames) -> None:
    chosen = _checked_slots("prefer: `slots`", slots)
    names = None if operators is None else _operator_names(operators, known_names)
    with _lock:
        general, by_operator = _in_force
        if names is None:
            put_in_force(Order(chosen, by_operator) if chosen else Order())
        else:
            changed = {**by_operator, **dict.fromkeys(names, chosen)}
            put_in_force(Order(general, {name: own for name, own in changed.items() if own}))


def parse(text: str, known_names: KnownNames) -> Order:
    """Parses clauses such as `gemm,linear=16,8;20,21`. One without `=` is for all operators."""
    general: list[int] = []
    by_operator: dict[str, Slots] = {}
    for clause in filter(_words, re.split("[;\n]", text)):
        head, equals, tail = clause.rpartition("=")
        names, words = _words(head), _words(tail)
        are_numbers = all(re.fullmatch("[0-9]{1,9}", word) for word in words)
        if "=" in head or not words or not are_numbers or (equals and not names):
            form = "clauses like `20,21` or `gemm=16,8`, with `;` between them"
            raise ValueError(f"{VARIABLE} needs {form}, got {clause.strip()!r:.80}")
        if not equals:
            general += map(int, words)
        for name in names:
            _check_name(VARIABLE, name, known_names)
            if name in by_operator:
                raise ValueError(f"{VARIABLE} needs one order for each operator, got two of {name}")
            by_operator[name] = _checked_slots(VARIABLE, list(map(int, words)))
    return Order(_checked_slots(VARIABLE, general), by_operator)


def _words(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _joined(slots: Slots) -> str:
    return ",".join(map(str, slots))


def _checked_slots(subject: str, slots: Sequence[object]) -> Slots:
    checked: list[int] = []
    for slot in slots:
        if isinstance(slot, bool) or not isinstance(slot, numbers.Integral):
            is_several = isinstance(slot, list | tuple | range)
            hint = "; pass each slot by itself, as in `prefer(20, 21)`" if is_several else ""
            raise TypeError(f"{subject} needs ints, got {slot!r:.80}{hint}")
        number = int(slot)
        if number not in SLOTS:
            shown = number if number.bit_length() <= 64 else "an int beyond 64 bits"
            raise ValueError(f"{subject} needs numbers from {SLOTS[0]} to {SLOTS[-1]}, got {shown}")
        if number in checked:
            raise ValueError(f"{subject} needs distinct numbers, got {number} twice")
        checked.append(number)
    return tuple(checked)


def _operator_names(operators: object, known_names: KnownNames) -> list[str]:
    rule = "prefer: `operators` needs a list of operators' names or functions"
    if isinstance(operators, str | bytes) or not isinstance(operators, Iterable):
        raise TypeError(f"{rule}, got {operators!r:.80}")
    names = []
    for operator in operators:
        name = operator.__name__ if isinstance(operator, _launcher.Operator) else operator
        if not isinstance(name, str):
            raise TypeError(f"{rule}, got one with {operator!r:.80}")
        _check_name("prefer", name, known_names)
        names.append(name)
    return names


def _check_name(subject: str, name: str, known_names: KnownNames) -> None:
    if name not in CONTRACTS and name not in known_names():
        hint = suggestion(name[:80], known_names())
        raise ValueError(f"{subject}: there is no operator {name!r:.80}{hint}")

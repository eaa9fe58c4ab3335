"""The two properties of every native operator. The tests and `scripts/fuzz.py` both run them."""

import collections
import contextlib
import re
from random import Random
from typing import NamedTuple

import numpy as np

from infini import PackedWeight, conformance, jit, ops
from infini.backends.aten import derived
from infini.core.contract import CONTRACTS
from infini.samples.generators import FuzzGenerator
from tests.properties.breaking import break_one
from tests.properties.drawing import arrays_in, draw_case, replaced
from tests.properties.memory import Memory, assign, copied, strides_for
from tests.properties.oracle import Oracle
from tests.support.calls import on_threads
from tests.support.operators import TESTED, compiled_for, cpu_slots, target_with_lanes

OPERATORS = [name for name in TESTED if 0 in cpu_slots(name)]
CALLS_IN_A_TRIAL = 16
_REFUSALS = (TypeError, ValueError, IndexError, MemoryError, NotImplementedError)


class Trial(NamedTuple):
    """All that decides a few calls with the same sizes and values."""

    operator: str
    property: str
    style: int
    """Decides what is compiled in: dtypes, kinds of layout, options and the target. Every
    fourth style runs in the checked mode."""
    seed: int
    volume: int
    """About how many elements the sizes multiply to."""

    def __str__(self):
        return "/".join(map(str, self))

    @classmethod
    def parse(cls, text):
        operator, property, *numbers = text.split("/")
        return cls(operator, property, *map(int, numbers))


class Tally:
    def __init__(self):
        self.calls = collections.Counter()
        self.geometries = set()
        self.shapes = set()

    def add(self, outcome, arrays):
        self.calls[outcome] += 1
        self.shapes.add(hash(tuple([array.shape for array in arrays])))
        self.geometries.add(hash(tuple([(x.shape, x.strides, x.dtype.num) for x in arrays])))

    def update(self, other):
        self.calls += other.calls
        self.geometries |= other.geometries
        self.shapes |= other.shapes


def _style(operator, number):
    """An adapter takes its target's, and so finds many of its kernels compiled."""
    target = operator in CONTRACTS and CONTRACTS[operator].target
    return f"{target.name if target else operator} {number}"


@contextlib.contextmanager
def in_style(operator, style):
    """The target and the number of threads, within which trials of this style are to run."""
    chance = Random(f"{_style(operator, style)} machine")
    own = jit.current_target().vector_bytes // 4
    target = target_with_lanes(chance.choice((own,) * 6 + (4, 16)), checked=style % 4 == 0)
    with compiled_for(target), on_threads(chance.choice((2, 2, 3, 5))):
        yield


def case_of(trial):
    contract, style = CONTRACTS[trial.operator], _style(trial.operator, trial.style)
    dtype = Random(f"{style} dtype").choice(contract.tested_dtypes)
    return draw_case(contract, FuzzGenerator(dtype, style, f"{style} {trial.seed}", trial.volume))


def run(trial, tally, calls=CALLS_IN_A_TRIAL):
    contract, style, case = (
        CONTRACTS[trial.operator],
        _style(trial.operator, trial.style),
        case_of(trial),
    )
    chance = Random(f"{style} {trial.seed} calls")
    PROPERTIES[trial.property](contract, case, Random(f"{style} layout"), chance, calls, tally)


def valid_calls_are_right(contract, case, style, chance, calls, tally):
    """Wherever the tensors lie, the result is the reference's and no other byte changes."""
    arrays, call = arrays_in(case.arguments), conformance.bound(contract, case.arguments)
    written = [tensor.name for tensor in call.written]
    updated = [tensor.name for tensor in call.written if tensor.argument.is_read]
    oracle = Oracle(contract, case)
    unusual = style.choice(((), (), [style.choice([*arrays])], [style.choice([*arrays])], arrays))
    layouts = dict.fromkeys(unusual, style.choice(("columns", "stepped")))
    shared = style.choice(written), style.choice([x for x in arrays if x not in written] or [None])
    for _ in range(calls):
        usual, memory, views = chance.choice(("dense", "rows", "rows")), Memory(chance), {}
        strides = {n: strides_for(x, layouts.get(n, usual), chance) for n, x in arrays.items()}
        output, input = shared
        may_share = input and (output not in updated or arrays[output].dtype == arrays[input].dtype)
        if may_share and chance.random() < 0.25:
            is_alike = all(getattr(arrays[output], a) == getattr(arrays[input], a) for a in _FORM)
            if is_alike and 0 not in strides[input] and chance.random() < 0.7:
                strides[output] = strides[input]
            pairs = [part for name in shared for part in (arrays[name], strides[name])]
            views = dict(zip(shared, memory.place_overlapping(*pairs), strict=True))
        is_changed = bool(views) and output in updated
        views |= {n: memory.place(x, strides[n]) for n, x in arrays.items() if n not in views}
        arguments = replaced(case.arguments, views)
        with _explained(arguments, f"`{output}` and `{input}` may overlap"):
            passed = _as_torch(arguments, views) if chance.random() < 0.1 else arguments
            before = {name: copied(views[name]) for name in written}
            memory.remember()
            assert getattr(ops, contract.name)(**passed, implementation_index=0) is None
            results = _taken_back(views, before, memory)
            own = Oracle(contract, case._replace(arguments=arguments)) if is_changed else oracle
            tally.add(own.judge(results), views.values())


_FORM = ("shape", "itemsize")


def broken_calls_are_refused(contract, case, style, chance, calls, tally):
    """With one argument changed, the call raises a clear error and writes nothing, or is right.

    The valid call comes first, so that there is a plan that could wrongly be used again.
    """
    arrays = arrays_in(case.arguments)
    strides = {name: strides_for(array, "dense", chance) for name, array in arrays.items()}
    for number in range(calls):
        memory = Memory(chance)
        views = {name: memory.place(array, strides[name]) for name, array in arrays.items()}
        arguments, change = replaced(case.arguments, views), "nothing is changed"
        if number:
            arguments, change = break_one(arguments, memory, chance)
        with _explained(arguments, change):
            outcome = _refused_or_right(contract, case._replace(arguments=arguments), memory)
            assert number or outcome != "refused"
        tally.add(outcome, arrays_in(arguments).values())


def _refused_or_right(contract, case, memory):
    views = arrays_in(case.arguments)
    before = {name: copied(view) for name, view in views.items()}
    memory.remember()
    try:
        returned = getattr(ops, contract.name)(**case.arguments, implementation_index=0)
    except _refusals(contract) as error:
        _check_refusal(contract, error, memory)
        return "refused"
    call = conformance.bound(contract, case.arguments)
    results = _taken_back(views, {out.name: before[out.name] for out in call.written}, memory)
    returned = returned if isinstance(returned, tuple) else (returned,) * bool(call.pending)
    made = dict(zip([out.name for out in call.pending], returned, strict=True))
    case = case._replace(arguments=case.arguments | {n: np.zeros_like(x) for n, x in made.items()})
    return Oracle(contract, case).judge(results | made)


def _refusals(contract):
    """ATen's own operators keep its type of exception."""
    return (*_REFUSALS, RuntimeError) if contract.name in derived.names() else _REFUSALS


def _check_refusal(contract, error, memory):
    assert memory.is_unchanged(), f"memory changed before {error!r}"
    assert str(error).startswith(f"{contract.name}: "), f"{error!r} names no operator"
    is_named = set(re.findall(r"`(\w+)", str(error))) & {*contract.parameter_names}
    assert is_named or conformance.is_declined(error), f"{error!r} names no argument"


PROPERTIES = {"valid": valid_calls_are_right, "broken": broken_calls_are_refused}


def _taken_back(views, before, memory):
    """The results. The outputs get their old values again, after which nothing may differ."""
    results = {name: copied(views[name]) for name in before}
    for name, values in before.items():
        if values.size:  # An empty output may be read-only.
            assign(views[name], values)
    assert memory.is_unchanged(), "a byte outside the outputs was written"
    return results


def _as_torch(arguments, views):
    forward = {name: view for name, view in views.items() if min(view.strides, default=0) >= 0}
    return replaced(arguments, {name: conformance.to_torch(view) for name, view in forward.items()})


@contextlib.contextmanager
def _explained(arguments, remark):
    try:
        yield
    except Exception as error:
        lines = [f"  {name} = {_shown(value)}" for name, value in arguments.items()]
        summary = f"{type(error).__name__}: {error}"
        raise AssertionError("\n".join([summary, f"where {remark}, and", *lines])) from error


def _shown(value):
    if isinstance(value, PackedWeight):
        return f"{value} of {_shown(value.data)}, in the order {_shown(value.order)}"
    if isinstance(value, list):
        return f"[{', '.join(map(_shown, value))}]"
    if not isinstance(value, np.ndarray):
        return f"{value!r:.80}"
    values = f", {value.tolist()}" if 0 < value.size <= 6 else ""
    with np.errstate(all="ignore"):
        floats = value.astype(np.float64) if value.dtype.kind in "fV" else np.zeros(0)
    if not values and (odd := np.unique(floats[~(abs(floats) < 99)])[:4]).size:
        values = f", holding {odd.tolist()}"
    return f"{value.dtype}{list(value.shape)} with byte strides {value.strides}{values}"

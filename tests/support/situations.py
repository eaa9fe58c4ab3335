"""Shapes and uses of memory that every operator must get right, on any slot.

Each check takes an operator's name and a slot, and works from the cases of its contract.
"""

import functools
import itertools
import mmap

import numpy as np

from infini import conformance, ops
from infini.conformance import map_tensors
from infini.core import dtypes
from infini.core.contract import CONTRACTS
from tests.support.layouts import Guarded
from tests.support.matrices import beside_protected_page
from tests.support.operators import usual_dtype
from tests.support.triton_workers import SLOT as INTERPRETER

_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)


def arrays_of(arguments):
    return {name: x for name, x in arguments.items() if isinstance(x, np.ndarray)}


def _elements(case):
    found = []
    map_tensors(found.append, case.arguments)
    return sum(array.size for array in found)


class Samples:
    """An operator's cases in one dtype, the smallest first."""

    def __init__(self, name, dtype, is_slow):
        self.is_slow = is_slow
        self.contract = CONTRACTS[name]
        self.dtype = usual_dtype(name, dtype)
        self.cases = sorted(conformance.cases(self.contract, self.dtype), key=_elements)

    @functools.cached_property
    def fullest(self):
        """Among the smaller cases, the first that has the most tensors with several rows."""

        def fullness(case):
            tensors = conformance.bound(self.contract, case.arguments).tensors
            return sum(min(2, sum(n > 1 for n in x.shape)) for x in tensors if x.size)

        cases = [case for case in self.cases if self.written(case) and fullness(case) > 1]
        cases = cases or self.cases
        return max(cases[: 1 if self.is_slow else len(cases) // 2 + 1], key=fullness)

    @functools.cached_property
    def _expected(self):
        return conformance.reference(self.contract, self.fullest)

    def written(self, case):
        written = conformance.bound(self.contract, case.arguments).written
        return [tensor.name for tensor in written if tensor.size]

    def call(self, arguments, slot):
        getattr(ops, self.contract.name)(**arguments, implementation_index=slot)

    def check(self, case, arguments, slot):
        """Calls with `arguments`, which equal those of `case`."""
        self.call(arguments, slot)
        self.compare(case, arguments)

    def compare(self, case, actual):
        is_known = case is self.fullest
        expected = self._expected if is_known else conformance.reference(self.contract, case)
        conformance.compare(self.contract, case, self.dtype, actual, expected)

    def check_guarded(self, case, slot, layout):
        guarded = Guarded(layout, misalignment=1)
        self.check(case, map_tensors(guarded, case.arguments), slot)
        guarded.check()


_samples = functools.lru_cache(maxsize=3)(Samples)


def samples_of(name, dtype, slot):
    return _samples(name, dtype, slot == INTERPRETER)


def zero_rows(name, slot):
    samples = samples_of(name, dtypes.bfloat16, slot)
    cases = [c for c in samples.cases if not all(x.size for x in arrays_of(c.arguments).values())]
    if not cases:  # Then the rows are the first axis.
        case = samples.fullest
        emptied = {n: x[:0] for n, x in case.arguments.items() if n in ("input", "out")}
        cases = [case._replace(arguments={**case.arguments, **emptied})]
    assert not all(x.size for x in arrays_of(cases[0].arguments).values())
    for case in cases[:2]:
        samples.check_guarded(case, slot, "padded")


def dense_and_padded_in_either_order(name, slot):
    samples = samples_of(name, dtypes.bfloat16, slot)
    for layouts in itertools.permutations(("dense", "padded")):
        getattr(ops, samples.contract.class_name).clear_cache()
        for layout in layouts:
            samples.check_guarded(samples.fullest, slot, layout)


def between_protected_pages(name, slot):
    samples = samples_of(name, dtypes.bfloat16, slot)
    awkward = [
        case
        for case in samples.cases
        if any({46, 3420} & set(x.shape) for x in arrays_of(case.arguments).values())
    ]
    for case, at_end in ((samples.fullest, False), ([*awkward, samples.fullest][0], True)):
        place = functools.partial(beside_protected_page, at_end=at_end)
        samples.check(case, map_tensors(place, case.arguments), slot)


def _far_apart(array):
    """A copy whose last row starts 2^31 elements or more after its first. The rest is unmapped."""
    axis = next((axis for axis, size in enumerate(array.shape[:-1]) if size > 1), None)
    if axis is None or not array.size:
        return array.copy()
    strides = list(array.copy().strides)
    strides[axis] = -(-(2**31) // (array.shape[axis] - 1)) * array.itemsize
    size = strides[axis] * (array.shape[axis] - 1) + array.nbytes
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | _MAP_NORESERVE)
    far = np.ndarray(array.shape, array.dtype, memory, strides=strides)
    far[...] = array
    return far


def rows_beyond_32_bits_of_offset(name, slot):
    samples = samples_of(name, dtypes.bfloat16, slot)
    samples.check(samples.fullest, map_tensors(_far_apart, samples.fullest.arguments), slot)


def an_output_over_an_input(name, slot):
    """For pairs of one dtype: at one address, and with the output one element further on."""
    samples = samples_of(name, dtypes.bfloat16, slot)
    case = samples.fullest
    arrays, written = arrays_of(case.arguments), samples.written(case)
    overlaps = [
        (out, input, shift)
        for out, input, shift in itertools.product(written, arrays, (0, 1))
        if input not in written and arrays[out].dtype == arrays[input].dtype
    ]
    for out, input, shift in overlaps[:2] if samples.is_slow else overlaps:
        memory = np.zeros(max(arrays[out].size + 1, arrays[input].size), arrays[out].dtype)
        placed = map_tensors(np.copy, case.arguments)
        for key, start in ((out, shift), (input, 0)):
            placed[key] = memory[start:][: arrays[key].size].reshape(arrays[key].shape)
            placed[key][...] = arrays[key]
        label = f"{case.label}, `{out}` at `{input}` + {shift}"
        apart = case._replace(label=label, arguments=map_tensors(np.copy, placed))
        samples.call(placed, slot)
        samples.compare(apart, {**placed, input: apart.arguments[input]})


def odd_strides(name, slot):
    halves, singles = (samples_of(name, dtype, slot) for dtype in (dtypes.float16, dtypes.float32))
    for samples, layout in ((halves, "stepped"), (halves, "reversed"), (singles, "transposed")):
        samples.check_guarded(samples.fullest, slot, layout)


def check_every_situation(name, slot):
    if name != "random_sample_infinilm":  # It takes one vector, which may not be empty.
        zero_rows(name, slot)
    dense_and_padded_in_either_order(name, slot)
    between_protected_pages(name, slot)
    rows_beyond_32_bits_of_offset(name, slot)
    an_output_over_an_input(name, slot)
    odd_strides(name, slot)

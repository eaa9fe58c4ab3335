"""Draws a valid call of any operator from its contract."""

import functools

import numpy as np

from infini import PackedWeight, conformance, samples
from infini.contracts.checks import IndicesWithin
from infini.contracts.sampling import SettingWithin
from infini.core import dtypes
from infini.core.errors import InvalidArgument

SPECIAL_VALUES = (np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-7, 1e-40, 100.0, -100.0, 3e4, -3e4)
_DTYPES = {dtype.numpy: dtype for dtype in dtypes.BY_NAME.values() if dtype is not dtypes.complex32}


def dtype_of(array):
    return _DTYPES[array.dtype]


def arrays_in(arguments):
    """By the names that errors use, such as `input`, `tensors[1]` and `weight.data`."""
    found = {}
    for name, value in arguments.items():
        if isinstance(value, np.ndarray):
            found[name] = value
        elif isinstance(value, list):
            found |= arrays_in({f"{name}[{index}]": item for index, item in enumerate(value)})
        elif isinstance(value, PackedWeight):
            found |= arrays_in({f"{name}.{key}": item for key, item in value._asdict().items()})
    return found


def replaced(arguments, changes):
    """`changes` is keyed as by `arrays_in`."""
    arguments = dict(arguments)
    for key, value in changes.items():
        name, _, index = key.rstrip("]").partition("[")
        if index:
            value = [value if n == int(index) else old for n, old in enumerate(arguments[name])]
        elif "." in key:
            name, _, field = key.partition(".")
            value = arguments[name]._replace(**{field: value})
        arguments[name] = value
    return arguments


def draw_case(contract, draw):
    """With its outputs, and at times with mixed dtypes, a broadcast input or special values."""
    variation = samples.variation(contract)
    case = variation(draw) if variation else _resized_case(contract, draw)
    arguments = conformance.with_outputs(contract, case.arguments, draw)
    for change in (_retyped, _broadcast):
        names = list(arrays_in(arguments))
        name = draw.option(*names, *[None] * 3 * len(names))
        if name and (array := change(arrays_in(arguments)[name], draw)) is not None:
            changed = replaced(arguments, {name: array})
            arguments = changed if _checked(contract, changed) else arguments
    if draw.pick(False, False, False, True):
        arguments = _with_special_values(contract, arguments, draw)
    return case._replace(arguments=arguments)


def _checked(contract, arguments):
    try:
        return conformance.bound(contract, arguments)
    except InvalidArgument:
        return None


@functools.cache
def _samples(contract, dtype):
    cases = list(samples.cases(contract, dtype))
    return [case for case in cases if _sizes(case.arguments)] or cases


def _sizes(arguments):
    """A size of 1 stays, since it may stand for broadcasting."""
    return sorted({size for array in arrays_in(arguments).values() for size in array.shape} - {1})


def _resized_case(contract, draw):
    """One of the contract's cases, with a new size wherever an old one stood.

    The contract's own checks judge the result. If no attempt passes, the case stays as it is.
    """
    case = draw.option(*_samples(contract, draw.dtype))
    old = _sizes(case.arguments)
    shapes = [array.shape for array in arrays_in(case.arguments).values()]
    repeats = {size: max(shape.count(size) for shape in shapes) for size in old}
    for _ in range(10):
        drawn = zip(old, draw.sizes(len(old)), strict=True)
        sizes = {size: round(new ** (1 / repeats[size])) for size, new in drawn}
        arrays = {
            name: _like(array, [sizes.get(size, 1) for size in array.shape], draw)
            for name, array in arrays_in(case.arguments).items()
        }
        # Smaller ints are more often an axis or a flag than a size.
        counts = {
            name: sizes[abs(value)] * (1 if value > 0 else -1)
            for name, value in case.arguments.items()
            if type(value) is int and abs(value) > 3 and abs(value) in sizes
        }
        call = _checked(contract, arguments := replaced(case.arguments, arrays | counts))
        rules = [rule for rule in call.rules if type(rule) is IndicesWithin] if call else []
        if call and all(rule.limit > 0 for rule in rules):
            for rule in rules:
                indices = arrays[rule.tensor.name]
                indices[...] = draw.random.integers(max(rule.low, -2), rule.limit, indices.shape)
            return case._replace(arguments=arguments)
    return case


def _like(sample, shape, draw):
    """Values from the sample's range, which may be all that the operator is defined on."""
    dtype = dtype_of(sample)
    if not sample.size:
        return draw.normal(*shape, dtype=dtype)
    low, high = _range(sample)
    if dtype.is_float:
        values = low + (high - low) * draw.random.random(shape)
    else:
        values = draw.random.integers(low, high, shape, sample.dtype, endpoint=True)
    is_column_major = sample.flags.f_contiguous and not sample.flags.c_contiguous
    return np.asarray(values).astype(sample.dtype, "F" if is_column_major else "C")


def _range(sample):
    values = sample.ravel("K")[:256].tolist()
    return min(values), max(values)


def _retyped(array, draw):
    others = draw.option(*dtypes.FLOATS), draw.option(*dtypes.INDICES)
    if dtype_of(array).is_float:
        return array.astype(others[0].numpy)
    is_index = dtype_of(array) in dtypes.INDICES
    return array.astype(others[1].numpy) if is_index and not (array < 0).any() else None


def _broadcast(array, draw):
    axis = draw.option(0, -1)
    if not (array.ndim and array.size and dtype_of(array).is_float):
        return None
    return np.broadcast_to(array.take([0], axis), array.shape)


def _with_special_values(contract, arguments, draw):
    """A setting keeps its values, since one beyond its range is refused."""
    rules = conformance.bound(contract, arguments).rules
    settings = {rule.tensor.name for rule in rules if type(rule) is SettingWithin}
    floats = {n: x for n, x in arrays_in(arguments).items() if dtype_of(x).is_float and x.size}
    floats = {n: x for n, x in floats.items() if x.flags.writeable and n not in settings}
    if not floats:
        return arguments
    name = draw.pick(*floats, next(iter(floats)))
    array = floats[name].copy("K")
    count = draw.pick(1, 3, array.size // 4 + 1, 4 * array.size)
    values = [draw.pick(*SPECIAL_VALUES) for _ in range(draw.between(1, 3))]
    array.flat[draw.random.integers(array.size, size=count)] = draw.array(values, dtype_of(array))
    return replaced(arguments, {name: array})

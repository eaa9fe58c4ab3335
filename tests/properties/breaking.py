"""Ways to get one argument wrong. Some leave the call legal, and the contract decides which."""

import math

import numpy as np

from infini import PackedWeight
from infini.core import dtypes
from tests.properties.drawing import arrays_in, dtype_of, replaced
from tests.properties.memory import strides_for

_DTYPES = [dtype for dtype in dtypes.BY_NAME.values() if dtype is not dtypes.complex32]
_INTS = (-1, 0, 1, 2, -2, 2**31 - 1, 2**31, -(2**31), 2**32, 2**63 - 1, 2**63, -(2**63), 2**64)
_FLOATS = (0.0, -0.0, -1.0, 0.5, 1.5, 1e-46, 1e39, -1e39, math.inf, -math.inf, math.nan, 10**400)
_OTHER_TYPES = (
    "",
    "text",
    b"text",
    1,
    1.5,
    1j,
    True,
    [],
    [1, 2],
    [None],
    (1.5,),
    {},
    object(),
    int,
)


def break_one(arguments, memory, chance):
    """The new arguments, and what was done. Every array, old or new, is in `memory`."""
    arrays = arrays_in(arguments)
    name = chance.choice([*(arguments | arrays)])
    value = (arguments | arrays)[name]

    def placed(array, misalignment=0):
        return memory.place(array, strides_for(array, "dense", chance), misalignment)

    ways = {
        "None": lambda: None,
        "another type": lambda: chance.choice(_OTHER_TYPES),
        "another argument": lambda: chance.choice([*arrays.values()]),
    }
    if isinstance(value, np.ndarray):
        ways |= {
            "another dtype": lambda: placed(_converted(value, chance)),
            "another rank": lambda: placed(_other_rank(value, chance)),
            "read-only": lambda: np.broadcast_to(value, value.shape),
            "byte-swapped": lambda: value.view(f">u{value.itemsize}"),
            "misaligned": lambda: placed(value, misalignment=1),
        }
        if value.ndim:
            ways["another size"] = ways["a new size"] = lambda: placed(_other_size(value, chance))
        if value.ndim and value.size:
            ways["a zero stride"] = lambda: placed(_zero_stride(value, chance))
        if value.size and dtype_of(value) in dtypes.INDICES:
            for way in ("a wild index", "a wrong index", "an odd index"):
                ways[way] = lambda: placed(_other_index(value, arrays, chance))
    elif isinstance(value, PackedWeight):
        for way in ("another field", "a new field", "an odd field"):
            ways[way] = lambda: _other_field(value, chance)
    elif type(value) in (int, float, bool, list, tuple):
        for way in ("another value", "a new value", "an odd value", "a wild value"):
            ways[way] = lambda: _other_value(value, chance)
    way = chance.choice([*ways, "left out"])
    if way == "left out":
        name = name.partition("[")[0].partition(".")[0]
        return {key: kept for key, kept in arguments.items() if key != name}, f"`{name}` left out"
    return replaced(arguments, {name: ways[way]()}), f"`{name}`: {way}"


def _other_field(weight, chance):
    field = chance.choice(("format", "rows", "columns"))
    if field == "format":
        return weight._replace(format=chance.choice(("", "Q4_0", "q4_0" * 99, None, 4)))
    return weight._replace(**{field: _other_value(getattr(weight, field), chance)})


def _converted(array, chance):
    with np.errstate(all="ignore"):
        values = array.astype(np.float64) if dtype_of(array).is_float else array
        return values.astype(chance.choice(_DTYPES).numpy)


def _other_rank(array, chance):
    shape, axis = list(array.shape), chance.randint(0, array.ndim)
    choices = ([*shape[:axis], 1, *shape[axis:]], shape[1:], shape[:-1], [], [1] * 9, [array.size])
    return np.resize(array, chance.choice(choices))


def _other_size(array, chance):
    shape, axis = list(array.shape), chance.randrange(array.ndim)
    size = shape[axis]
    shape[axis] = chance.choice((0, 1, size + 1, abs(size - 1), size // 2, 2 * size))
    return np.resize(array, shape)


def _zero_stride(array, chance):
    return np.broadcast_to(array.take([0], chance.randrange(array.ndim)), array.shape)


def _other_index(array, arrays, chance):
    """The edge of a table is likely to be a size of some tensor, or a product of two."""
    shape = chance.choice([*arrays.values()]).shape or (1,)
    edge = chance.choice((chance.choice(shape), shape[0], shape[0] * chance.choice(shape)))
    near = (edge - 1, edge, edge + 1, int(array.max()) + 1)
    changed = array.copy()
    wrapped = np.array(chance.choice(chance.choice((near, _INTS))) % 2**64, np.uint64)
    changed.flat[chance.choice((0, -1, chance.randrange(array.size)))] = wrapped.astype(array.dtype)
    return changed


def _other_value(value, chance):
    if type(value) is bool:
        return chance.choice((not value, 2))
    if type(value) is int:
        return chance.choice((chance.choice(_INTS), value + 1, value - 1, 2 * value))
    if type(value) is float:
        return chance.choice(_FLOATS)
    items = list(value)
    if items and type(items[0]) is int and chance.random() < 0.7:
        index = chance.randrange(len(items))
        items[index] = _other_value(items[index], chance)
        return items
    return chance.choice(([], items[1:], items + items[:1]))

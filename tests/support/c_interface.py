"""ops_c.h through ctypes, as another language would bind it. This imports nothing of `infini`."""

import ctypes as c
import importlib.util
from pathlib import Path

PREFIX = Path(importlib.util.find_spec("infini").origin).parent / "cpp/prefix"
LIBRARY = c.CDLL(str(PREFIX / "lib/libinfiniops.so"))
LIBRARY.infini_ops_error.restype = c.c_char_p

NONE, BOOL, INT, UINT, FLOAT, STRING, DTYPE, TENSOR, LIST = range(9)
EXCEPTIONS = {
    1: ValueError,
    2: TypeError,
    3: IndexError,
    4: NotImplementedError,
    5: MemoryError,
    6: ImportError,
    7: RuntimeError,
}
_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "complex": 5, "bool": 6}
_CODES |= {"float8_e4m3fn": 10, "float8_e5m2": 12}


class DataType(c.Structure):
    _fields_ = (("code", c.c_uint8), ("bits", c.c_uint8), ("lanes", c.c_uint16))


class Tensor(c.Structure):
    _fields_ = (
        ("data", c.c_void_p),
        ("device_type", c.c_int32),
        ("device_id", c.c_int32),
        ("ndim", c.c_int32),
        ("dtype", DataType),
        ("shape", c.POINTER(c.c_int64)),
        ("strides", c.POINTER(c.c_int64)),
        ("byte_offset", c.c_uint64),
    )


class _As(c.Union):
    _fields_ = (("integer", c.c_int64), ("real", c.c_double), ("dtype", DataType))


class Value(c.Structure):
    _fields_ = (("kind", c.c_int32), ("size", c.c_size_t), ("payload", _As))


class Options(c.Structure):
    _fields_ = (("flags", c.c_uint64), ("slot", c.c_uint64), ("stream", c.c_void_p))


def data_type(dtype):
    """Of a NumPy dtype."""
    code = _CODES.get(dtype.name, _CODES.get(dtype.name.rstrip("0123456789")))
    return DataType(code, 8 * dtype.itemsize, 1)


def words(numbers):
    return (c.c_int64 * len(numbers))(*numbers)


def tensor(array, **changes):
    strides = words([step // array.itemsize for step in array.strides])
    made = Tensor(
        array.ctypes.data, 1, 0, array.ndim, data_type(array.dtype), words(array.shape), strides
    )
    made.array = array
    for name, value in changes.items():
        setattr(made, name, value)
    return made


def value(argument, kept):
    """What the value points to is added to `kept`."""

    def pointing(kind, size, target):
        kept.append(target)
        return Value(kind, size, _As(c.addressof(target)))

    if isinstance(argument, Value):
        return argument
    if argument is None or isinstance(argument, bool):
        return Value(NONE if argument is None else BOOL, 0, _As(bool(argument)))
    if isinstance(argument, int):
        return Value(UINT if argument >= 2**63 else INT, 0, _As(argument))
    if isinstance(argument, float):
        return Value(FLOAT, 0, _As(real=argument))
    if isinstance(argument, str):
        return pointing(STRING, len(argument.encode()), c.create_string_buffer(argument.encode()))
    if isinstance(argument, list | tuple):
        return pointing(LIST, len(argument), values(argument, kept))
    if isinstance(argument, Tensor) or hasattr(argument, "ctypes"):
        return pointing(TENSOR, 0, argument if isinstance(argument, Tensor) else tensor(argument))
    dtype = argument if isinstance(argument, DataType) else data_type(argument)
    return Value(DTYPE, 0, _As(dtype=dtype))


def values(arguments, kept):
    return (Value * len(arguments))(*(value(argument, kept) for argument in arguments))


def check(status):
    if status:
        raise EXCEPTIONS[status](LIBRARY.infini_ops_error().decode())


def find(name):
    operator = c.c_void_p()
    check(LIBRARY.infini_ops_find(name.encode(), c.byref(operator)))
    return operator


def call(name, *arguments, slot=None, stream=None, through=LIBRARY.infini_ops_call):
    """`through` takes the arguments of `infini_ops_call`."""
    kept, options = [], Options(slot is not None, slot or 0, stream)
    given = values(arguments, kept)
    check(through(find(name), given, c.c_size_t(len(given)), c.byref(options)))


def prepare(name, *arguments, **options):
    slot = c.c_uint64(99)
    through = lambda *given: LIBRARY.infini_ops_prepare(*given, c.byref(slot))  # noqa: E731
    call(name, *arguments, **options, through=through)
    return slot.value


def slots(name, device_type):
    bits = c.c_uint32()
    check(LIBRARY.infini_ops_slots(find(name), device_type, c.byref(bits)))
    return [slot for slot in range(32) if bits.value >> slot & 1]

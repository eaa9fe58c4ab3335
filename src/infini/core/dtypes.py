"""Element types, independent of any tensor library."""

import functools
from typing import Any

import numpy as np

_DLPACK_KINDS = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "complex": 5, "bool": 6}
BY_NAME: dict[str, "DType"] = {}
BY_CODE: dict[int, "DType"] = {}


class DType:
    """An element type. Each type has a single instance, so dtypes can be compared with `is`."""

    __slots__ = ("bits", "code", "is_float", "is_signed", "name", "size")

    def __init__(self, name: str, bits: int, dlpack_kind: int | None = None) -> None:
        kind = name.rstrip("0123456789")
        self.name = name
        self.bits = bits
        self.size = bits // 8
        self.is_float = "float" in name
        self.is_signed = kind not in ("uint", "bool")
        self.code = (_DLPACK_KINDS[kind] if dlpack_kind is None else dlpack_kind) | bits << 8
        BY_NAME[name] = BY_CODE[self.code] = self

    def __repr__(self) -> str:
        return self.name

    @property
    def numpy(self) -> np.dtype[Any]:
        if self.name in np.sctypeDict:
            return np.dtype(self.name)
        import ml_dtypes  # This is imported late because it can take half a second.

        scalar: type[np.generic] = getattr(ml_dtypes, self.name)
        return np.dtype(scalar)


bool_ = DType("bool", 8)
int8, int16, int32, int64 = (DType(f"int{bits}", bits) for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (DType(f"uint{bits}", bits) for bits in (8, 16, 32, 64))
float16, float32, float64 = (DType(f"float{bits}", bits) for bits in (16, 32, 64))
bfloat16 = DType("bfloat16", 16)
float8_e4m3fn = DType("float8_e4m3fn", 8, dlpack_kind=10)
float8_e5m2 = DType("float8_e5m2", 8, dlpack_kind=12)
complex32, complex64, complex128 = (DType(f"complex{bits}", bits) for bits in (32, 64, 128))

HALVES = (float16, bfloat16)
FLOATS = (*HALVES, float32, float64)
INTEGERS = (int8, int16, int32, int64, uint8, uint16, uint32, uint64)
ATEN_INTEGERS = (int8, int16, int32, int64, uint8)
"""The integer types on which torch has arithmetic."""
REALS = (*FLOATS, *INTEGERS, bool_)
INDICES = (int32, int64, uint32)
UNSIGNED_OF_BITS = {8: uint8, 16: uint16, 32: uint32, 64: uint64}
SIGNED_OF_BITS = {8: int8, 16: int16, 32: int32, 64: int64}


def working_float(*dtypes: DType) -> DType:
    """Returns the float dtype in which values stored as `dtypes` are computed."""
    return float64 if float64 in dtypes else float32


@functools.cache
def from_torch(dtype: object) -> DType | None:
    return BY_NAME.get(str(dtype).removeprefix("torch."))

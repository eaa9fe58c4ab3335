"""What libinfiniops asks Python, and the form of the replies. See `ops/internal.h`."""

import struct
from collections.abc import Iterator
from enum import IntEnum
from itertools import islice
from types import SimpleNamespace
from typing import NoReturn

from infini.core import dtypes, platforms
from infini.runtime.readers import MAX_RANK

HEAD = struct.Struct("8q")
NOT_ANSWERED = -1
DEVICE_NAMES = {
    1: "cpu",
    2: "cuda",
    10: "cuda",
    12: platforms.EXTENSION,
    14: "xpu",
    **dict(enumerate(("nvidia", "cambricon", "ascend", "metax", "moore", "iluvatar"), 257)),
    **dict(enumerate(("hygon", "thead", "mars"), 263)),
}
"""The devices' names, by their numbers in `ops_c.h`."""

_NONE, _BOOL, _INT, _FLOAT, _STR, _LIST, _TENSOR, _OPAQUE, _DTYPE = range(9)
_OPERAND = struct.Struct("qq16x")
_STATUSES = {
    ValueError: 1,
    TypeError: 2,
    IndexError: 3,
    NotImplementedError: 4,
    MemoryError: 5,
    Exception: 7,
}


class Command(IntEnum):
    PLAN = 0
    RUN = 1
    EXPLAIN = 2
    SLOTS = 3
    QUANTIZE = 4


class Memory:
    """A tensor of the caller's, in the form that the operators accept from any library."""

    def __init__(self, head: int, device: int, axes: tuple[int, ...], address: int) -> None:
        self.dtype = dtypes.BY_CODE.get(head >> 32) or _unknown_dtype(head >> 32)
        name = DEVICE_NAMES.get(device >> 32, f"DLPack device {device >> 32}")
        self.device = SimpleNamespace(type=name, index=_int32(device))
        self.shape, self._strides, self._address = axes[::2], axes[1::2], address % 2**64

    def stride(self) -> tuple[int, ...]:
        return self._strides

    def data_ptr(self) -> int:
        return self._address


class _Shapeless:
    """A tensor whose shape could not be read. An operator refuses it under its parameter's name."""

    data_ptr = None

    def __init__(self, rank: int) -> None:
        self._rank = rank

    @property
    def device(self) -> NoReturn:
        if self._rank > MAX_RANK:
            raise ValueError(f"its rank is {self._rank}, and the limit is {MAX_RANK}")
        raise ValueError(f"it has rank {self._rank} and no shape")


class UnknownDataType:
    """An operator refuses this under its parameter's name."""


def _unknown_dtype(code: int) -> str:
    return (
        f"DLPack code {code & 255} with {code >> 8} bits" if code else "a vector or no DLPack type"
    )


def _int32(word: int) -> int:
    return (word + 2**31) % 2**32 - 2**31


def _number(tag: int, whole: int, bits: int) -> float:
    real: float = struct.unpack("d", struct.pack("q", bits))[0]
    if tag == _FLOAT:
        return real
    return whole % 2**64 if real > 0 else whole


class Request:
    def __init__(self, data: bytes) -> None:
        _, self.build, self.command, self.threads, self.plan, self.fault, words, count = (
            HEAD.unpack_from(data)
        )
        key_end = HEAD.size + 8 * words
        name_start = key_end + count * _OPERAND.size
        self.name = data[name_start:-1].decode(errors="backslashreplace")
        self.operands: list[object] = []
        """The tensors and the numbers outside lists, as a plan's functions take them."""
        self._given = _OPERAND.iter_unpack(data[key_end:name_start])
        key = iter(struct.unpack_from(f"{words}q", data, HEAD.size))
        *values, keywords = [self._read(word, key, False) for word in key]
        self.values = tuple(values)
        self.keywords: tuple[str, ...] = keywords if isinstance(keywords, tuple) else ()

    def _read(self, word: int, key: Iterator[int], is_in_list: bool) -> object:
        tag, payload = word & 255, word >> 8
        if tag == _TENSOR:
            device, rank = next(key), word >> 16 & 0xFFFF
            axes = tuple(islice(key, 2 * rank))
            self.operands.append(Memory(word, device, axes, next(self._given)[0]))
            return self.operands[-1]
        if tag in (_INT, _FLOAT):
            if is_in_list:
                return _number(tag, next(key), next(key))
            bits, whole = next(self._given)
            self.operands.append(_number(tag, whole, bits))
            return self.operands[-1]
        if tag == _LIST:
            return tuple(self._read(next(key), key, True) for _ in range(payload))
        if tag == _STR:
            size, words = payload >> 3, (payload >> 6) + 1
            return struct.pack(f"{words}q", *islice(key, words))[:size].decode(errors="replace")
        if tag == _DTYPE:
            return dtypes.BY_CODE.get(payload) or UnknownDataType()
        if tag == _OPAQUE:
            return _Shapeless(_int32(payload))
        return bool(payload) if tag == _BOOL else None


def reply(status: int, contents: bytes) -> bytes:
    return struct.pack("qq", 16 + len(contents), status) + contents


def success(*words: int) -> bytes:
    return reply(0, struct.pack(f"{len(words)}q", *words))


def failure(operator: str, error: Exception) -> bytes:
    status = next(number for kind, number in _STATUSES.items() if isinstance(error, kind))
    message = str(error)
    if not message.startswith(f"{operator}: "):
        message = f"{operator}: {message or type(error).__name__}"
    return reply(status, message.encode(errors="backslashreplace"))

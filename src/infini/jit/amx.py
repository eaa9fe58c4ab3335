"""Intel's AMX: eight registers that each hold a matrix of up to 16 rows of 64 bytes."""

import contextlib
from collections.abc import Iterator, Sequence

from infini.core.dtypes import uint8
from infini.jit.lanes import constants
from infini.jit.memory import Array, Span, scratch
from infini.jit.trace import current
from infini.jit.values import Index, index

ROWS, ROW_BYTES = 16, 64
_CONFIGURATION_BYTES, _WIDTHS_AT, _HEIGHTS_AT = 64, 16, 48


@contextlib.contextmanager
def configured(shapes: Sequence[tuple[Index, int]]) -> Iterator[None]:
    """Configures the first tile registers, each with a `(rows, bytes per row)` from `shapes`.

    The previous configuration is restored on exit, because other libraries set theirs only once per
    thread.
    """
    fields = [1, *[0] * (_CONFIGURATION_BYTES - 1)]
    for number, (_, row_bytes) in enumerate(shapes):
        fields[_WIDTHS_AT + 2 * number] = row_bytes
    old, new = (scratch(uint8, _CONFIGURATION_BYTES) for _ in range(2))
    new[Span(0, len(fields))] = constants(fields, uint8)
    for number, (rows, _) in enumerate(shapes):
        new[_HEIGHTS_AT + number] = index(rows).to(uint8)
    _call("sttilecfg", ("ptr", old.pointer()))
    _call("ldtilecfg", ("ptr", new.pointer()))
    yield
    _call("ldtilecfg", ("ptr", old.pointer()))


def load(register: int, matrix: Array) -> None:
    """Loads a tile register from a dense matrix that has at least the register's rows."""
    _call("tileloadd64", _register(register), *_rows(matrix))


def store(register: int, matrix: Array) -> None:
    _call("tilestored64", _register(register), *_rows(matrix))


def clear(register: int) -> None:
    _call("tilezero", _register(register))


def multiply_bytes(out: int, left: int, right: int, is_right_signed: bool) -> None:
    """Adds the product of two tile registers to the int32 sums in `out`. `left` holds int8, and
    each 32-bit word of `right` holds four bytes that are consecutive along `k`."""
    _call("tdpbssd" if is_right_signed else "tdpbsud", *map(_register, (out, left, right)))


def multiply_pairs(out: int, left: int, right: int) -> None:
    """Adds the product of two tile registers to the float32 sums in `out`. `left` holds bfloat16,
    and each 32-bit word of `right` holds two that are consecutive along `k`. Subnormal operands and
    sums count as 0."""
    _call("tdpbf16ps", *map(_register, (out, left, right)))


def _register(number: int) -> tuple[str, str]:
    return "i8", str(number)


def _rows(matrix: Array) -> list[tuple[str, str]]:
    for row in (0, matrix.shape[0] - 1):
        matrix.at(row).check(Span(0, int(matrix.shape[1])))
    return [("ptr", matrix.pointer()), index(matrix.strides[0] * matrix.dtype.size).typed]


def _call(instruction: str, *operands: tuple[str, str]) -> None:
    current().call("void", f"x86.{instruction}", *operands)

"""Runs the kernels of any target on this processor, with stand-ins for its dot instructions.

Tiles, layouts and the order of sums are the target's own. Only the instructions differ.
"""

import contextlib
from unittest import mock

from infini import jit
from infini.core.dtypes import float32, int16, int32, uint8, uint16
from infini.jit import Span, amx, compiler, conversions, dots
from infini.jit.lanes import shuffle
from infini.jit.targets import TARGETS, host_targets
from infini.jit.values import intrinsic
from tests.support.operators import compiled_for


def _halves(words, dtype):
    """The even bytes and the odd ones, each in 16 bits."""
    return words.view(dtype) << 8 >> 8, words.view(dtype) >> 8


def _dot_bytes(unsigned, signed, total):
    even, odd = map(jit.multiply_pairs, _halves(unsigned, uint16), _halves(signed, int16))
    return jit.pinned(total + even + odd)


def _dot_signed_bytes(left, right, total):
    even, odd = map(jit.multiply_pairs, _halves(left, int16), _halves(right, int16))
    return jit.pinned(total + even + odd)


def _dot_squares(left, right, total):
    dot = _dot_pairs if total.dtype is float32 else _dot_signed_bytes
    left, right = left.view(int32), right.view(int32)
    for k in (0, 1):
        rows, columns = [k, k, k + 2, k + 2], [k, k + 2] * 2
        total = dot(shuffle(left, left, rows), shuffle(right, right, columns), total)
    return total


def _multiply_byte_pairs(unsigned, signed):
    pairs = zip(_halves(unsigned, uint16), _halves(signed, int16), strict=True)
    return intrinsic("sadd.sat", *(left.view(int16) * right for left, right in pairs))


def _dot_pairs(left, right, total):
    lefts, rights = (
        jit.split(conversions.widen_pairs(x.view(int32)), total.lanes) for x in (left, right)
    )
    return jit.fma(lefts[0], rights[0], jit.fma(lefts[1], rights[1], total.view(float32)))


class _Amx:
    """Each register is 16 rows of 16 words in scratch memory."""

    @contextlib.contextmanager
    def configured(self, shapes):
        self.shapes, self.registers = shapes, jit.scratch(int32, len(shapes), 16, 16)
        yield

    def _copy(self, register, source, out):
        rows, row_bytes = self.shapes[register]
        for row in jit.loop(rows):
            out.view(uint8)[row, Span(0, row_bytes)] = source.view(uint8)[row, Span(0, row_bytes)]

    def load(self, register, matrix):
        self._copy(register, matrix, self.registers.at(register))

    def store(self, register, matrix):
        self._copy(register, self.registers.at(register), matrix)

    def clear(self, register):
        for row in jit.loop(16):
            self.registers[register, row, Span(0, 16)] = 0

    def multiply_pairs(self, out, left, right):
        for row in jit.loop(self.shapes[out][0]):
            total = jit.Variable(jit.constant(0, float32, 16))
            for k in jit.loop(self.shapes[right][0]):
                lefts = self.registers[left, row, k].broadcast(16)
                total.value = _dot_pairs(lefts, self.registers[right, k, Span(0, 16)], total.value)
            self.registers.view(float32)[out, row, Span(0, 16)] += total.value

    def multiply_bytes(self, out, left, right, is_right_signed):
        for row in jit.loop(self.shapes[out][0]):
            total = jit.Variable(self.registers[out, row, Span(0, 16)])
            for k in jit.loop(self.shapes[right][0]):
                lefts = _halves(self.registers[left, row, k].broadcast(16), int16)
                words = self.registers[right, k, Span(0, 16)]
                rights = _halves(words, int16 if is_right_signed else uint16)
                total.value = sum(map(jit.multiply_pairs, lefts, rights), total.value)
            self.registers[out, row, Span(0, 16)] = total.value


@contextlib.contextmanager
def running_as(name, checked=False):
    """Natively if this processor has the target."""
    hosts, wanted = host_targets(), TARGETS[name]
    if native := [host for host in hosts if host.name == name]:
        with compiled_for(native[0]._replace(checked=checked)):
            yield
        return
    host, load = hosts[0]._replace(checked=checked), compiler.load
    stand_ins = {"dot_bytes": _dot_bytes, "dot_pairs": _dot_pairs}
    stand_ins |= {"dot_signed_bytes": _dot_signed_bytes, "dot_squares": _dot_squares}
    if host.architecture != "x86_64":
        stand_ins["multiply_byte_pairs"] = _multiply_byte_pairs
    target = wanted._replace(name=f"{name} on {host.name}", architecture=host.architecture)
    tiles, names = _Amx(), [name for name in vars(_Amx) if not name.startswith("_")]
    with (
        mock.patch.multiple(amx, **{name: getattr(tiles, name) for name in names}),
        mock.patch.multiple(jit, **stand_ins),
        mock.patch.object(dots, "_register_bytes", return_value=host.vector_bytes),
        mock.patch.object(conversions, "_rounds_natively", return_value=False),
        mock.patch.object(compiler, "load", lambda name, module, _: load(name, module, host)),
        compiled_for(target._replace(checked=checked)),
    ):
        yield

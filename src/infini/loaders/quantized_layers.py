"""Turns the tensors of a GPTQ, AWQ, compressed-tensors or FP8 layer into a packed weight."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from infini import ops, quantization
from infini.formats.layout import RECORD
from infini.formats.packed import PackedWeight
from infini.formats.table import fp8_format, integer_format
from infini.loaders.checkpoint import Quantized, row_pieces
from infini.loaders.quantization_config import Scheme
from infini.loaders.safetensors import FLOATS, Safetensors, Tensor
from infini.models.weights import Array

_SCALES, _WORDS = ("F16", "BF16", "F32"), ("I32",)
_AWQ_CHANNELS = ((0, 2), (4, 6), (1, 3), (5, 7))
"""The output channels in the low and the high half of each byte of a word."""
_FOR_ACTIVATIONS = ("input_scale", "input_zero_point", "activation_scale")


class _Stored(NamedTuple):
    """A weight is `(code - zero) * scale`. The grid has a scale and a zero point for each tile."""

    bits: int | None
    """The bits of an integer code, or `None` for float8."""
    codes: Callable[[slice], Array]
    """Returns the codes of these rows, as an unsigned byte for each weight."""
    scales: Tensor
    zeros: Callable[[], Array] | None
    groups: Tensor | None
    """The column of the grid for each column of the weight."""
    is_transposed: bool = False
    """Whether `scales` has the output channels last."""

    @property
    def grid(self) -> tuple[int, ...]:
        return self.scales.shape[::-1] if self.is_transposed else self.scales.shape


class QuantizedLayer:
    def __init__(
        self, tensors: Safetensors, scheme: Scheme, module: str, shape: tuple[int, ...]
    ) -> None:
        self._tensors, self._scheme, self._module = tensors, scheme, module
        self._rows, self._columns = shape

    def take(self) -> Quantized | None:
        """Returns `None` for a layer that was left in floats."""
        weight = self._tensors.unread.get(f"{self._module}.weight")
        if weight and weight.type in FLOATS:
            return None
        return self.take_parts([range(self._rows)], range(self._columns))[0]

    def take_parts(self, runs: Sequence[range], columns: range) -> list[Quantized]:
        """Returns these columns of each run of rows, as one process of several needs them.

        Some of the columns may leave groups of any size. The matrices then have more columns, which
        fill the groups up, and whose inputs have to be zeros.
        """
        has_weight = self._has("weight")
        for name in _FOR_ACTIVATIONS:  # Our kernels choose the activations' scales themselves.
            self._tensors.unread.pop(f"{self._module}.{name}", None)
        readers = {"gptq": self._gptq, "awq": self._awq}
        other = self._bytes if has_weight or self._scheme.method == "fp8" else self._pack_quantized
        stored = readers.get(self._scheme.method, other)()
        return [self._describe(stored, rows, columns) for rows in runs]

    def _has(self, name: str) -> bool:
        return f"{self._module}.{name}" in self._tensors.unread

    def _take(self, name: str, types: tuple[str, ...], *shape: int) -> Tensor:
        return self._tensors.take(f"{self._module}.{name}", types, shape or None)

    def _scales(self, name: str) -> Tensor:
        scales = self._take(name, _SCALES)
        if math.prod(scales.shape) == 1:
            return scales._replace(shape=(1, 1))
        if len(scales.shape) != 2:
            raise scales.error(f"needs to be a matrix or one number, got shape {scales.shape}")
        return scales

    def _groups(self, name: str) -> Tensor | None:
        is_due = self._has(name) or self._scheme.needs_groups
        return self._take(name, ("I32", "I64"), self._columns) if is_due else None

    def _bits(self, codes: Tensor, step: int) -> int:
        """`step` is -1 if the tensor has the output channels last."""
        shapes = {b: (self._rows, _words(self._columns, b))[::step] for b in self._scheme.bits}
        for bits, shape in shapes.items():
            if shape == codes.shape:
                return bits
        due = " or ".join(f"{shape} for {bits} bits" for bits, shape in shapes.items())
        raise codes.error(f"needs the shape {due}, got {codes.shape}")

    def _gptq(self) -> _Stored:
        codes, scales = self._take("qweight", _WORDS), self._scales("scales")
        bits = self._bits(codes, -1)
        zeros = self._take("qzeros", _WORDS, scales.shape[0], _words(self._rows, bits))

        def read_zeros() -> Array:
            words, mask = zeros.map().view(np.uint32), (1 << bits) - 1
            if not self._scheme.stores_zeros_less_one:
                return _unpack(words, bits, self._rows).T
            if bits == 3:
                return np.asarray((_unpack(words, bits, self._rows).T + 1) & mask)
            # GPTQModel subtracts from whole words, so a zero point of 0 borrows from the next.
            return _unpack(words + np.uint32(0xFFFFFFFF // mask), bits, self._rows).T

        def read_codes(rows: slice) -> Array:
            return _unpack(_transposed(codes.map()[:, rows]), bits, self._columns)

        return _Stored(bits, read_codes, scales, read_zeros, self._groups("g_idx"), True)

    def _awq(self) -> _Stored:
        words = _words(self._rows, 4)
        codes, scales = self._take("qweight", _WORDS, self._columns, words), self._scales("scales")
        zeros = self._take("qzeros", _WORDS, scales.shape[0], words)
        return _Stored(
            4,
            lambda rows: _unpack_awq(codes.map(), rows),
            scales,
            lambda: _unpack_awq(zeros.map(), slice(0, self._rows)),
            None,
            True,
        )

    def _pack_quantized(self) -> _Stored:
        codes = self._take("weight_packed", _WORDS)
        bits, shape = self._bits(codes, 1), self._take("weight_shape", ("I32", "I64"), 2)
        if (stated := tuple(shape.map().tolist())) != (self._rows, self._columns):
            raise shape.error(f"needs to be {(self._rows, self._columns)}, got {stated}")
        return self._compressed(bits, lambda rows: _unpack(codes.map()[rows], bits, self._columns))

    def _bytes(self) -> _Stored:
        codes = self._take("weight", ("I8", "F8_E4M3"), self._rows, self._columns)
        if codes.type == "I8":
            return self._compressed(8, lambda rows: codes.map()[rows].view(np.uint8) ^ 0x80)
        # Despite its name, the first of these multiplies too.
        scales = self._scales("weight_scale" + "_inv" * self._has("weight_scale_inv"))
        self._tensors.drop_zeros(f"{self._module}.weight_zero_point")
        return _Stored(None, lambda rows: codes.map()[rows].view(np.uint8), scales, None, None)

    def _compressed(self, bits: int, codes: Callable[[slice], Array]) -> _Stored:
        groups = self._groups("weight_g_idx")
        if groups and (groups.map() == -1).all():  # The library's mark for the usual order.
            groups = None
        stored = _Stored(bits, codes, self._scales("weight_scale"), None, groups)
        if not self._has("weight_zero_point") and not self._scheme.needs_zeros:
            return stored
        zeros, (height, width) = self._take("weight_zero_point", ("I8", "I32")), stored.grid
        is_packed = zeros.type == "I32"
        due = (_words(height, bits), width) if is_packed else (height, width)
        if math.prod(zeros.shape) == 1:
            zeros = zeros._replace(shape=(1, 1))
        if zeros.shape != due:
            raise zeros.error(f"needs the shape {due}, got {zeros.shape}")

        def read_zeros() -> Array:
            if is_packed:
                return _unpack(_transposed(zeros.map()), bits, height).T
            unsigned = zeros.map().astype(np.int16) + (1 << bits - 1)
            if (unsigned >> bits).any():
                raise zeros.error(f"has a value that does not fit {bits} bits")
            return unsigned.astype(np.uint8)

        return stored._replace(zeros=read_zeros)

    def _tiling(self, stored: _Stored) -> tuple[int, Array]:
        """Returns how many rows share a scale, and the group of each column."""
        rows, columns = self._rows, self._columns
        if stored.groups and stored.grid[0] == rows:
            groups = np.array(stored.groups.map())
            if groups.min() < 0 or groups.max() >= stored.grid[1]:
                raise stored.groups.error(f"needs groups from 0 to {stored.grid[1] - 1}")
            return 1, groups
        tiles = {(min(height, rows), min(width, columns)) for height, width in self._scheme.tiles}
        tiles = {(h, w) for h, w in tiles if (-(-rows // h), -(-columns // w)) == stored.grid}
        if len(tiles) != 1 or stored.groups:
            fits = f"fits {'several' if tiles else 'none'} of the configured group and block sizes"
            raise stored.scales.error(f"has the shape {stored.scales.shape}, which {fits}")
        height, width = tiles.pop()
        return height, np.arange(columns) // width

    def _describe(self, stored: _Stored, own_rows: range, own_columns: range) -> Quantized:
        height, groups = self._tiling(stored)
        groups = groups[own_columns.start : own_columns.stop]
        if len(groups) < self._columns:
            missing = -np.bincount(groups) % RECORD
            groups = np.append(groups, np.repeat(np.arange(len(missing)), missing))
        columns, order = len(groups), None
        shape = len(own_rows), columns
        if (np.diff(groups) < 0).any():
            order = np.argsort(groups, kind="stable").astype(np.int32)
            groups = groups[order]
        # The last group may be short. Only float8 can pad it to a whole record.
        ends = (np.flatnonzero(np.diff(groups)) + 1).tolist()
        if math.gcd(*ends, columns if stored.bits else 0) % RECORD:
            sizes = ", ".join(map(str, np.unique(np.diff([0, *ends, columns]))[:4]))
            raise stored.scales.error(
                f"needs groups of a multiple of {RECORD} weights, got {sizes}"
            )
        group, read_zeros = math.gcd(*ends, columns), stored.zeros
        if stored.bits:
            if read_zeros and (read_zeros() == 1 << stored.bits - 1).all():
                read_zeros = None
            format = integer_format(stored.bits, group, stored.scales.dtype, bool(read_zeros))
        else:
            format = fp8_format(group)
        block_groups = groups[:: format.block].copy()

        def write(out: PackedWeight) -> None:
            scales = stored.scales.map()
            scales = scales.T if stored.is_transposed else scales
            zeros = read_zeros() if read_zeros else None
            for piece in row_pieces(shape):
                rows = slice(own_rows.start + piece.start, own_rows.start + piece.stop)
                codes = stored.codes(rows)[:, own_columns.start : own_columns.stop]
                if padding := columns - len(own_columns):
                    codes = np.pad(codes, ((0, 0), (0, padding)))
                tiles = np.ix_(np.arange(rows.start, rows.stop) // height, block_groups)
                quantization.pack_codes(
                    codes if order is None else codes.take(order, axis=1),
                    scales[tiles],
                    None if zeros is None else zeros[tiles],
                    out.narrow(piece.start, len(codes)),
                )

        return Quantized(shape, format.name, order, write, stored.scales.error)


def _words(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def _transposed(matrix: Array) -> Array:
    """Returns a transposed copy. Our tiled kernel is several times as fast as NumPy's copy."""
    result = np.empty(matrix.shape[::-1], matrix.dtype)
    ops.cast(np.require(matrix, None, "A").T, result)
    return result


def _unpack(words: Array, bits: int, count: int) -> Array:
    """Each row is a stream of `count` codes, from the lowest bit of its first word on."""
    data = words.view(np.uint8)
    # A run of this many bytes holds a whole number of codes. Each moves to a byte of its own.
    run, codes = bits // math.gcd(bits, 8), 8 // math.gcd(bits, 8)
    if padding := -data.shape[1] % run:
        data = np.pad(data, ((0, 0), (0, padding)))
    runs: Array = data[:, ::run].astype(f"u{codes}")
    for byte in range(1, run):
        runs |= data[:, byte::run].astype(runs.dtype) << 8 * byte
    # Each step moves the upper half of every cluster of codes to the byte where that half starts.
    for half in (half for half in (4, 2, 1) if half < codes):
        runs |= runs << half * (8 - bits)
        runs &= sum((1 << half * bits) - 1 << 8 * start for start in range(0, codes, half))
    return runs.view(np.uint8)[:, :count]


def _unpack_awq(words: Array, rows: slice) -> Array:
    """`words` has the output channels last, and the result has them first."""
    pairs = _transposed(words[:, rows.start // 8 : _words(rows.stop, 4)].view(np.uint8))
    codes = np.empty((2 * len(pairs), len(words)), np.uint8)
    for byte, (low, high) in enumerate(_AWQ_CHANNELS):
        np.bitwise_and(pairs[byte::4], 15, out=codes[low::8])
        np.right_shift(pairs[byte::4], 4, out=codes[high::8])
    return codes[rows.start % 8 :][: rows.stop - rows.start]

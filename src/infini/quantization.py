"""Makes packed weights: by quantising floats, or from the codes and scales of a file."""

import math
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infini import ops
from infini.backends.cpu.drivers.standalone import KernelFailed
from infini.backends.cpu.kernels import packing, quantizers
from infini.contracts import checks
from infini.core import platforms
from infini.core.allocation import aligned_empty
from infini.core.errors import InvalidArgument
from infini.core.tensor import Library, Tensor, Unreadable
from infini.formats.packed import MOST_ROWS, PackedWeight
from infini.formats.table import FORMATS
from infini.runtime import readers, recording
from infini.runtime.forking import delays_fork

Array = NDArray[Any]
_TARGETS = [name for name, row in FORMATS.items() if row.quantizer]


@delays_fork
def quantize(weight: Any, format: str) -> PackedWeight:
    """Rounds a float weight of `[N, K]` to `format`, and packs it for `ops.quantized_linear`.

    The formats are llama.cpp's "q8_0", "q5_0" and "q4_0", for which K is a multiple of 32, and
    "q6_k" and "q4_k", for which it is one of 256. "f32", "f16" and "bf16" pack floats. The result
    holds a torch tensor if `weight` is one, and otherwise a NumPy array.

    A torch tensor may be on an accelerator, and the result then is too. The CPU rounds a copy, so
    the bits are the same on every device, and the call waits for the device.

    Experts of `[E, N, K]` are stacked as `[E * N, K]`, for `ops.fused_moe`.
    """
    try:
        described = _checked(weight, format, highest_rank=3)
        is_torch, device = described.argument.library == Library.TORCH, described.argument.device
        rule = "to be on cpu, or a torch tensor"
        checks.require(is_torch or device == platforms.HOST, "weight", rule, device)
        packed = empty(format, math.prod(described.shape[:-1]), described.shape[-1])
        if device != platforms.HOST:
            weight = weight.detach().cpu()
        if described.rank == 3:
            weight = readers.as_array(weight).reshape(packed.shape)
    except InvalidArgument as refusal:
        raise refusal.for_operator("quantize") from None
    except MemoryError as error:
        raise MemoryError(f"quantize: {error}") from None
    quantize_into(weight, packed)
    return packed.to(str(device)) if is_torch else packed


def data_shape(weight: object, format: Any) -> tuple[int, ...]:
    """Checks that `quantize_into` can take `weight`, and returns the shape of the packed data."""
    try:
        described = _checked(weight, format)
        device = described.argument.device
        checks.require(device == platforms.HOST, "weight", "to be on cpu", device)
    except InvalidArgument as refusal:
        raise refusal.for_operator("quantize") from None
    return FORMATS[format].layout.data_shape(*described.shape)


def _checked(weight: object, format: object, highest_rank: int = 2) -> Tensor:
    described = readers.describe(weight, 0)
    if isinstance(described, Unreadable) and described.is_tensor:
        raise InvalidArgument(described.kind, f"`weight` cannot be used: {described.reason}")
    if not isinstance(described, Tensor):
        checks.refuse("weight", "a tensor", f"an object of type {type(weight).__name__}", TypeError)
    if not isinstance(format, str):
        checks.refuse("format", "a str", f"an object of type {type(format).__name__}", TypeError)
    described.argument.name = "weight"
    checks.one_of("format", format[:80], _TARGETS)
    checks.floats(described)
    checks.rank(described, 2, highest_rank)
    rows, columns = math.prod(described.shape[:-1]), described.shape[-1]
    rule = f"fewer than {MOST_ROWS} rows and columns"
    checks.require(max(rows, columns) < MOST_ROWS, "weight", rule, f"shape {described.shape}")
    layout = FORMATS[format].layout
    rule = f"a last axis that is a multiple of {layout.block} for {format}"
    checks.require(layout.fits(columns), "weight", rule, f"shape {described.shape}")
    return described


@delays_fork
@recording.paused()
def dequantize(weight: PackedWeight) -> Any:
    """Returns the values of a packed weight, as a float32 tensor of `[N, K]`."""
    if not isinstance(weight, PackedWeight):
        got = f"an object of type {type(weight).__name__}"
        raise TypeError(f"dequantize: `weight` needs a packed weight, got {got}")
    if isinstance(weight.data, np.ndarray):
        return ops.quantized_embedding(np.arange(weight.rows), weight)
    rows = sys.modules["torch"].arange(weight.rows, device=weight.data.device)
    return ops.quantized_embedding(rows, weight)


def empty(format: str, rows: int, columns: int, order: Array | None = None) -> PackedWeight:
    shape = FORMATS[format].layout.data_shape(rows, columns)
    try:
        data = aligned_empty(shape, np.uint8)
    except (MemoryError, ValueError):
        raise MemoryError(f"cannot allocate {math.prod(shape)} bytes for a packed weight") from None
    return PackedWeight(data, order, format, rows, columns)


@recording.paused()
def quantize_into(weight: Any, out: PackedWeight) -> None:
    _require(tuple(weight.shape) == out.shape, out)
    try:
        quantizers.quantize(weight, out.format, out.data)
    except KernelFailed:
        rule = f"finite values that the float16 scales of {out.format} can reach"
        raise ValueError(f"quantize: `weight` needs {rule}, got {_worst(weight)}") from None


def _worst(weight: Any) -> str:
    """Returns the first NaN or else the value of the largest magnitude, with its place."""
    rows, found = readers.as_array(weight), (0.0, 0, 0)
    for number, row in enumerate(rows):
        values = row.astype(np.float64)
        column = int(abs(values).argmax())
        if not (abs(values[column]) <= abs(found[0]) or math.isnan(found[0])):
            found = values[column], number, column
    return f"{found[0]:.3g} at {found[1:]}"


@recording.paused()
def pack_blocks(blocks: Array, out: PackedWeight, rows: Array | None = None) -> None:
    """Fills `out` from blocks as a file stores them. Row i of `out` is `blocks[rows[i]]`."""
    format = FORMATS[out.format]
    rows = np.arange(out.rows) if rows is None else np.array(rows, np.int64)
    width = -(-out.columns // format.block) * format.block_bytes
    _require(blocks.dtype == np.uint8 and blocks.shape[1:] == (width,), out)
    _require(rows.shape == (out.rows,) and ((rows >= 0) & (rows < len(blocks))).all(), out)
    packing.pack(np.ascontiguousarray(blocks), rows, out.format, out.data)


def pack_codes(codes: Array, scales: Array, zeros: Array | None, out: PackedWeight) -> None:
    """Fills `out` from a byte for each weight, and a scale and a zero point for each block."""
    format = FORMATS[out.format]
    scale_dtype = format.layout.scale
    assert scale_dtype is not None
    block, count = format.block, -(-out.columns // format.block)
    blocks = np.zeros((out.rows, count, format.block_bytes), np.uint8)
    if padding := count * block - out.columns:
        codes = np.pad(codes, ((0, 0), (0, padding)))
    blocks[..., :block] = codes = codes.reshape(out.rows, count, block)
    # The kernels do not decode float8's NaN, so a block that holds one gets a NaN scale.
    if format.layout.floats:
        scales = np.where((codes & 0x7F).max(-1) == 0x7F, np.nan, scales)
    scales = np.ascontiguousarray(scales, scale_dtype.numpy)
    blocks[..., block:-1] = scales[..., None].view(np.uint8)
    blocks[..., -1] = 0 if zeros is None else zeros
    pack_blocks(blocks.reshape(out.rows, count * format.block_bytes), out)


def _require(fits: object, out: PackedWeight) -> None:
    """Raises `ValueError` unless the source fits `out`. The packing kernels check no shapes."""
    if not fits or out.data.shape != FORMATS[out.format].layout.data_shape(*out.shape):
        raise ValueError(f"the source does not fit {out}")

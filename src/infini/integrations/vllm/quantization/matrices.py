"""Describes the matrices of a layer, and packs them. This module needs torch and not vLLM."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from infini import quantization
from infini.formats.packed import PackedWeight
from infini.integrations.vllm.linear import FLOAT_FORMATS
from infini.loaders import safetensors
from infini.loaders.checkpoint import Quantized
from infini.loaders.files import ModelError, ModelFiles
from infini.loaders.quantization_config import WHOLE, Scheme, read_scheme
from infini.loaders.quantized_layers import QuantizedLayer
from infini.loaders.stacking import obstacle, stack
from infini.runtime import readers

_TYPES = {
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.int8: "I8",
    torch.int32: "I32",
    torch.int64: "I64",
}
_LARGEST_FLOAT8 = torch.finfo(torch.float8_e4m3fn).max


class _Model(ModelFiles):
    """A stand-in for the model's files, which vLLM reads itself. It holds only the settings."""

    def __init__(self, settings: dict[str, Any] | None = None) -> None:
        self.source, self._settings = "the model", settings

    def read_json(self, name: str, required: bool = True) -> dict[str, Any]:
        return {"quantization_config": self._settings}


class _Tensors(safetensors.Safetensors):
    def __init__(self, module: str, tensors: dict[str, Tensor]) -> None:
        self.files, self.unread = _Model(), {}
        for part, tensor in tensors.items():
            name, kind = f"{module}.{part}", _TYPES.get(tensor.dtype)
            values = readers.as_array(tensor.contiguous()) if kind else None
            facts = kind or str(tensor.dtype), tuple(tensor.shape), 0, values
            self.unread[name] = safetensors.Tensor(self.files, "weights", name, *facts)


def error(module: str, problem: str) -> ModelError:
    return _Model().error("weights", f"{module} {problem}")


def scheme_of(settings: dict[str, Any]) -> Scheme:
    """Reads a `quantization_config`, apart from what it says of the KV cache."""
    if settings.get("kv_cache_scheme") and not settings.get("config_groups"):
        return Scheme("compressed-tensors", set(), set())
    scheme = cast("Scheme", read_scheme(_Model(settings | {"kv_cache_scheme": None})))
    if scheme.method == "fp8":  # Models that rearrange their rows would not move such scales.
        scheme.tiles.discard((1, WHOLE))
    return scheme


def stored(
    module: str,
    tensors: dict[str, Tensor],
    scheme: Scheme,
    shape: tuple[int, int],
    runs: Sequence[range],
    columns: range,
) -> list[Quantized]:
    """Returns these columns of each run of rows, from a checkpoint's tensors for one matrix."""
    source = _Tensors(module, tensors)
    parts = QuantizedLayer(source, scheme, module, shape).take_parts(runs, columns)
    for tensor in source.unread.values():
        raise tensor.error("has no place in this scheme")
    return parts


def stored_rows(module: str, tensors: dict[str, Tensor], scheme: Scheme) -> int:
    name = next((each for each in ("qweight", "weight_packed", "weight") if each in tensors), None)
    if name is None or tensors[name].ndim != 2:
        raise error(module, f"has {', '.join(tensors)}, but no matrix of codes")
    rows, columns = tensors[name].shape
    return {"gptq": columns, "awq": 8 * columns}[scheme.method] if name == "qweight" else rows


def rounded(module: str, weight: Tensor, format: str | None = None) -> Quantized:
    """Without a format, or with the "f16" that a mixture falls back to, the floats are kept."""
    name = FLOAT_FORMATS[weight.dtype] if format is None or format == "f16" else format

    def write(out: PackedWeight) -> None:
        try:
            quantization.quantize_into(weight, out)
        except ValueError:
            problem = f"has a value that is not finite, or too large for {name}"
            raise error(module, problem) from None

    return Quantized(tuple(weight.shape), name, None, write, lambda problem: error(module, problem))


def float8(module: str, weight: Tensor, tile: tuple[int, int] = (WHOLE, WHOLE)) -> Quantized:
    """Quantises a weight to float8, scaling each tile's largest magnitude to float8's maximum."""
    rows, columns = weight.shape
    height, width = min(tile[0], rows), min(tile[1], columns)
    values = torch.nn.functional.pad(weight.float(), (0, -columns % width, 0, -rows % height))
    tiles = values.view(len(values) // height, height, -1, width)
    largest = torch.linalg.vector_norm(tiles, torch.inf, (1, 3), keepdim=True)
    if not largest.isfinite().all():
        raise error(module, "has a value that is not finite")
    scales = (largest / _LARGEST_FLOAT8).clamp_min(torch.finfo(torch.float32).tiny)
    codes = (tiles / scales).to(torch.float8_e4m3fn).view(values.shape)[:rows, :columns]
    tensors = {"weight": codes, "weight_scale": scales[:, 0, :, 0]}
    scheme = Scheme("fp8", {8}, {tile})
    return stored(module, tensors, scheme, (rows, columns), [range(rows)], range(columns))[0]


def fuse(matrices: Sequence[Quantized]) -> list[Quantized]:
    """Stacks the neighbours that can share a packed weight."""
    groups = [[matrices[0]]]
    for matrix in matrices[1:]:
        above = groups[-1][-1]
        if obstacle(above, matrix) or above.shape[1] != matrix.shape[1]:
            groups.append([])
        groups[-1].append(matrix)
    return [cast("Quantized", stack(group)) for group in groups]


def pack(matrices: Sequence[Quantized]) -> list[PackedWeight]:
    parts = []
    for matrix in fuse(matrices):
        rows, columns = matrix.shape
        matrix.write(out := quantization.empty(matrix.format, rows, columns, matrix.order))
        parts.append(out.to("cpu"))
    return parts

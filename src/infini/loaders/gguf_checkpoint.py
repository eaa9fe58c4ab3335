"""The tensors of a GGUF file, under llama.cpp's names."""

import functools
from collections.abc import Iterator

import numpy as np

from infini import quantization
from infini.core import dtypes
from infini.formats.packed import PackedWeight
from infini.loaders.checkpoint import Floats, Name, Quantized, row_pieces
from infini.loaders.gguf import GgufFile
from infini.models.config import Config
from infini.models.weights import Array

ROPE_FACTORS = "rope_freqs.weight"
_STEMS = {
    "embedding": "token_embd",
    "head": "output",
    "norm": "output_norm",
    "attention_norm": "attn_norm",
    "q": "attn_q",
    "k": "attn_k",
    "v": "attn_v",
    "qkv": "attn_qkv",
    "q_norm": "attn_q_norm",
    "k_norm": "attn_k_norm",
    "o": "attn_output",
    "mlp_norm": "ffn_norm",
    "gate": "ffn_gate",
    "up": "ffn_up",
    "down": "ffn_down",
}
_FLOATS = {"f32": dtypes.float32, "f16": dtypes.float16, "bf16": dtypes.bfloat16}


def find_tensor(file: GgufFile, name: Name) -> str | None:
    """The file's name for the tensor, or for the fused one that holds it."""
    fused = [name._replace(role="qkv")] if name.role in ("q", "k", "v") else []
    return next((each for each in map(_spell, (name, *fused)) if each in file.tensors), None)


def read_vector(file: GgufFile, name: str, size: int) -> Array:
    _check_shape(file, name, (size,))
    with file.mapped(name) as data:
        return data.view(_FLOATS[file.tensors[name].format].numpy).astype(np.float64).ravel()


class GgufCheckpoint:
    def __init__(self, file: GgufFile, config: Config) -> None:
        self._file, self._config = file, config
        self._taken = {ROPE_FACTORS}

    def take(self, name: Name, shape: tuple[int, ...]) -> Floats | Quantized:
        file, config = self._file, self._config
        source = find_tensor(file, name)
        if source is None:
            raise file.error(_spell(name), "is missing, and the model's keys call for it")
        start, total = 0, shape[0]
        if source != _spell(name):
            queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
            start, total = (
                {"q": 0, "k": queries, "v": queries + keys}[name.role],
                queries + 2 * keys,
            )
        _check_shape(file, source, (total, *shape[1:]))
        self._taken.add(source)
        own_rows = slice(start, start + shape[0])
        is_permuted = config.architecture == "llama" and name.role in ("q", "k")
        order = _rotary_rows(shape[0], config.head_size) if is_permuted else None
        format = file.tensors[source].format

        def pieces() -> Iterator[tuple[slice, Array]]:
            with file.mapped(source) as data:
                values = data.view(_FLOATS[format].numpy).reshape(total, *shape[1:])[own_rows]
                for rows in row_pieces(shape):
                    yield (
                        rows,
                        np.require(values[rows if order is None else order[rows]], None, "A"),
                    )

        def write(out: PackedWeight) -> None:
            with file.mapped(source) as data:
                quantization.pack_blocks(data[own_rows], out, order)

        if format in _FLOATS:
            return Floats(shape, _FLOATS[format], pieces, functools.partial(file.error, source))
        return Quantized(shape, format, None, write)

    def refuse_the_rest(self) -> None:
        for name in self._file.tensors:
            if name not in self._taken:
                count = len(self._config.windows)
                model = f"{self._config.architecture} model of {count} block{'s' * (count > 1)}"
                raise self._file.error(name, f"has no place in a {model}")


def _spell(name: Name) -> str:
    block = "" if name.layer is None else f"blk.{name.layer}."
    return f"{block}{_STEMS[name.role]}.{name.kind}"


def _check_shape(file: GgufFile, name: str, shape: tuple[int, ...]) -> None:
    tensor = file.tensors[name]
    if tensor.shape != shape:
        raise file.error(name, f"has shape {tensor.shape}, and the model's keys call for {shape}")
    if len(shape) == 1 and tensor.format not in _FLOATS:
        raise file.error(name, f"needs a float type, got {tensor.format}")


def _rotary_rows(count: int, head_size: int) -> Array:
    """The file's row for each of ours. A file keeps the two channels of a rotary pair next to each
    other, and we keep them half a head apart."""
    return np.arange(count, dtype=np.int32).reshape(-1, head_size // 2, 2).swapaxes(1, 2).ravel()

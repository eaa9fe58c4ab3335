"""The tensors of a GGUF file, under llama.cpp's names."""

import functools
from collections.abc import Iterator

import numpy as np

from infini import quantization
from infini.core import dtypes
from infini.formats.packed import PackedWeight
from infini.loaders.checkpoint import Floats, Name, Quantized, place_of_expert, row_pieces
from infini.loaders.gguf import GgufFile
from infini.models.config import Config
from infini.models.weights import Array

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
    "gate_up": "ffn_up",
    "down": "ffn_down",
    "attention_out_norm": "post_attention_norm",
    "mlp_out_norm": "post_ffw_norm",
    "router": "ffn_gate_inp",
    "rope_factors": "rope_freqs",
    "short_factors": "rope_factors_short",
    "long_factors": "rope_factors_long",
}
_FLOATS = {"f32": dtypes.float32, "f16": dtypes.float16, "bf16": dtypes.bfloat16}


def find_tensor(file: GgufFile, name: Name) -> str | None:
    """The file's name for the tensor, or for the fused one that holds it."""
    return next((each for each in _spellings(name) if each in file.tensors), None)


def read_factors(file: GgufFile, name: Name, count: int) -> Array:
    source = _require(file, name)
    _check_shape(file, source, (count,))
    with file.mapped(source) as data:
        factors = data.view(_FLOATS[file.tensors[source].format].numpy).astype(np.float64).ravel()
    if not (factors > 0).all():
        raise file.error(source, f"needs positive numbers, got {factors.min()}")
    return factors


class GgufCheckpoint:
    norm_offset = 0.0  # The converter has added it.

    def __init__(self, file: GgufFile, config: Config) -> None:
        self._file, self._config = file, config
        is_long = any(rope.short_context for rope in config.ropes)
        factors = ("short_factors", "long_factors") if is_long else ("rope_factors",)
        self._taken = {find_tensor(file, Name(role)) for role in factors}

    def take(self, name: Name, shape: tuple[int, ...]) -> Floats | Quantized:
        file, config = self._file, self._config
        source = _require(file, name)
        start, whole = 0, shape
        if name.expert is not None and "_exps." in source:
            start, whole = place_of_expert(config, name, shape, "gate_up" in source)
        elif name.role in ("q", "k", "v") and "qkv" in source:
            queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
            start = {"q": 0, "k": queries, "v": queries + keys}[name.role]
            whole = (queries + 2 * keys, *shape[1:])
        _check_shape(file, source, whole)
        self._taken.add(source)
        own = range(start, start + shape[0])
        is_permuted = config.traits.gguf_interleaves and name.role in ("q", "k")
        order = _rotary_rows(shape[0], config.head_size) if is_permuted else None
        format = file.tensors[source].format

        def pieces() -> Iterator[tuple[slice, Array]]:
            with file.mapped(source, own if len(shape) == 2 else None) as data:
                values = data.view(_FLOATS[format].numpy)
                values = values if len(shape) == 2 else values[0, own.start : own.stop]
                for rows in row_pieces(shape):
                    yield (
                        rows,
                        np.require(values[rows if order is None else order[rows]], None, "A"),
                    )

        def write(out: PackedWeight) -> None:
            with file.mapped(source, own) as data:
                quantization.pack_blocks(data, out, order)

        error = functools.partial(file.error, source)
        if format in _FLOATS:
            return Floats(shape, _FLOATS[format], pieces, error)
        return Quantized(shape, format, None, write, error)

    def refuse_the_rest(self) -> None:
        for name in self._file.tensors:
            if name not in self._taken:
                count = len(self._config.windows)
                model = f"{self._config.traits.gguf} model of {count} block{'s' * (count > 1)}"
                raise self._file.error(name, f"has no place in a {model}")


def _spellings(name: Name) -> list[str]:
    stem = _STEMS[name.role]
    stems = [stem, _STEMS["qkv"]] if name.role in ("q", "k", "v") else [stem]
    if name.expert is not None:  # Early files of Mixtral have a tensor for each expert.
        fused = [] if name.role == "down" else ["ffn_gate_up_exps"]
        stems = [f"{stem}_exps", *fused, f"{stem}.{name.expert}"]
    block = "" if name.layer is None else f"blk.{name.layer}."
    return [f"{block}{stem}.{name.kind}" for stem in stems]


def _require(file: GgufFile, name: Name) -> str:
    if source := find_tensor(file, name):
        return source
    raise file.error(_spellings(name)[0], "is missing, and the model's keys call for it")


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

"""Loads safetensors checkpoints, holding no more than a small piece of a tensor twice."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401 - safetensors asks NumPy for "bfloat16" by name.
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from infini import ops
from infini.core import dtypes
from infini.core.dtypes import DType
from infini.loaders.files import ModelFiles
from infini.models.config import Config

Array = NDArray[Any]
Projection = tuple[Array, Array | None]
"""A weight and its bias."""

_STORED = dict(zip(("F16", "BF16", "F32", "F64"), dtypes.FLOATS, strict=True))
_PIECE_ELEMENTS = 1 << 22
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Layer(NamedTuple):
    attention_norm: Array
    qkv: Projection
    head_norms: tuple[Array, ...]
    """For queries and for keys, in the models that have them."""
    attention_out: Projection
    mlp_norm: Array
    gate_up: Projection
    down: Projection


class Weights(NamedTuple):
    dtype: DType
    """That of the activations and the KV cache."""
    embedding: Array
    layers: list[Layer]
    norm: Array
    head: Array


class _Entry(NamedTuple):
    file: str
    dtype: str
    shape: tuple[int, ...]


class _Checkpoint:
    def __init__(self, files: ModelFiles, dtype: DType | None, keep_narrower: bool) -> None:
        self._files, self._keep_narrower = files, keep_narrower
        self.unread: dict[str, _Entry] = {}
        for file in self._shards():
            with self._opened(file) as tensors:
                for name in tensors.keys():  # noqa: SIM118 - It is no dict.
                    if name in self.unread:
                        raise files.error(file, f"has {name}, as {self.unread[name].file} does")
                    part = tensors.get_slice(name)
                    self.unread[name] = _Entry(file, part.get_dtype(), tuple(part.get_shape()))
        self.dtype = dtype or _STORED[self._entry(_EMBEDDING).dtype]

    def _shards(self) -> list[str]:
        has_index = self._files.find(_INDEX, may_download=False)  # Then no network is needed.
        if self._files.find(_SINGLE, may_download=not has_index) or not self._files.find(_INDEX):
            return [_SINGLE]
        places = self._files.read_json(_INDEX).get("weight_map")
        if not isinstance(places, dict) or not all(isinstance(f, str) for f in places.values()):
            raise self._files.error(_INDEX, "'weight_map' needs to map tensors to file names")
        return sorted(set(places.values()))

    @contextlib.contextmanager
    def _opened(self, file: str) -> Iterator[Any]:
        try:
            with safe_open(self._files.path(file), "numpy") as tensors:
                yield tensors
        except (SafetensorError, OSError) as error:
            raise self._files.error(file, f"is damaged or unreadable: {error}") from None

    def _entry(self, name: str, shape: tuple[int, ...] | None = None) -> _Entry:
        if name not in self.unread:
            raise self._files.error("config.json", f"calls for {name}, which the weights lack")
        entry = self.unread[name]
        if entry.dtype not in _STORED:
            raise self._files.error(entry.file, f"{name} needs a float dtype, got {entry.dtype}")
        if shape not in (None, entry.shape):
            problem = f"calls for {name} of shape {shape}, but the weights have {entry.shape}"
            raise self._files.error("config.json", problem)
        return entry

    def read(self, rows: dict[str, int], *columns: int) -> Array:
        """The named tensors, one under the other."""
        entries = [self._entry(name, (count, *columns)) for name, count in rows.items()]
        stored = {_STORED[entry.dtype] for entry in entries}
        is_narrower = len(stored) == 1 and all(dtype.size < self.dtype.size for dtype in stored)
        dtype = stored.pop() if is_narrower and self._keep_narrower else self.dtype
        rest = joined = _aligned((sum(rows.values()), *columns), dtype)
        step = max(_PIECE_ELEMENTS // math.prod(columns), 1)
        for name, count in rows.items():
            file = self.unread.pop(name).file
            for start in range(0, count, step):
                # Closing the file unmaps its pages, which would count as the process's memory.
                with self._opened(file) as tensors:
                    piece = tensors.get_slice(name)[start : min(start + step, count)]
                ops.cast(piece, rest[: len(piece)])
                rest = rest[len(piece) :]
        return joined


def _aligned(shape: tuple[int, ...], dtype: DType) -> Array:
    """On a cache line, so that no vector is read from two."""
    size = math.prod(shape) * dtype.size
    memory = np.empty(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype.numpy).reshape(shape)


def read_weights(
    files: ModelFiles, config: Config, dtype: DType | None, keep_narrower: bool = True
) -> Weights:
    """Without a `dtype`, the checkpoint's own is used. Widening a weight changes no result and
    costs bandwidth, so one that is stored in fewer bits stays so if `keep_narrower`."""
    checkpoint = _Checkpoint(files, dtype, keep_narrower)
    embedding = checkpoint.read({_EMBEDDING: config.vocabulary}, config.hidden)
    head = embedding
    if not config.ties_embeddings or _HEAD in checkpoint.unread:
        head = checkpoint.read({_HEAD: config.vocabulary}, config.hidden)
    if config.ties_embeddings and head is not embedding:
        if not all(map(_same_bits, head, embedding)):
            raise files.error("config.json", f"ties {_HEAD} to the embedding, but the two differ")
        head = embedding
    layers = [_read_layer(checkpoint, config, number) for number in range(len(config.windows))]
    norm = checkpoint.read({"model.norm.weight": config.hidden})
    for name in checkpoint.unread:
        if not name.endswith("rotary_emb.inv_freq"):
            raise files.error("config.json", f"has no place for the weights' {name}")
    return Weights(checkpoint.dtype, embedding, layers, norm, head)


def _same_bits(a: Array, b: Array) -> bool:
    return a.tobytes() == b.tobytes()


def _read_layer(checkpoint: _Checkpoint, config: Config, number: int) -> Layer:
    def norm(name: str, size: int = config.hidden) -> Array:
        return checkpoint.read({f"model.layers.{number}.{name}.weight": size})

    def projection(block: str, depth: int, **widths: int) -> Projection:
        def named(part: str) -> dict[str, int]:
            return {f"model.layers.{number}.{block}.{n}_proj.{part}": widths[n] for n in widths}

        has_bias = any(name in config.biased for name in widths)
        weight = checkpoint.read(named("weight"), depth)
        return weight, checkpoint.read(named("bias")) if has_bias else None

    hidden, inner = config.hidden, config.intermediate
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    normalised = "qk" if config.normalises_heads else ""
    return Layer(
        attention_norm=norm("input_layernorm"),
        qkv=projection("self_attn", hidden, q=queries, k=keys, v=keys),
        head_norms=tuple(norm(f"self_attn.{name}_norm", config.head_size) for name in normalised),
        attention_out=projection("self_attn", queries, o=hidden),
        mlp_norm=norm("post_attention_layernorm"),
        gate_up=projection("mlp", hidden, gate=inner, up=inner),
        down=projection("mlp", inner, down=hidden),
    )

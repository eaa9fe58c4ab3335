"""Assembles a model's weights from a checkpoint of either kind.

Every tensor is checked before the first is read. Each is then written straight to its final place.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from infini import ops, quantization
from infini.core import dtypes
from infini.core.allocation import aligned_empty
from infini.core.dtypes import DType
from infini.formats.mixtures import format_for
from infini.formats.packed import PANEL, PackedWeight
from infini.loaders.checkpoint import Checkpoint, Floats, Name, Quantized
from infini.loaders.config import read_dtype
from infini.loaders.files import ModelError, ModelFiles
from infini.loaders.gguf import GgufFile
from infini.loaders.gguf_checkpoint import GgufCheckpoint
from infini.loaders.safetensors_checkpoint import SafetensorsCheckpoint
from infini.models.config import Config
from infini.models.weights import Array, Layer, Matrix, Projection, Weights

_Stored = dict[Name, Floats | Quantized]
_EMBEDDING, _HEAD, _NORM = Name("embedding"), Name("head"), Name("norm")
_FLOAT_FORMATS = {
    dtypes.float16: "f16",
    dtypes.bfloat16: "bf16",
    dtypes.float32: "f32",
    dtypes.float64: "f32",
}


def read_weights(
    model: ModelFiles | GgufFile,
    config: Config,
    dtype: DType | None,
    quantize: str | None = None,
    keep_narrower: bool = True,
    pack: bool = False,
) -> Weights:
    """Without a `dtype`, a float model computes in its configuration's, or else its embedding's. A
    quantised one computes in float32, with a float16 KV cache. `quantize` names a mixture.

    Widening a weight changes no result and costs bandwidth, so one that is stored in fewer bits
    stays so if `keep_narrower`. With `pack`, float matrices are packed too, which gives a token the
    same bits in any batch.
    """
    checkpoint: Checkpoint = (
        GgufCheckpoint(model, config)
        if isinstance(model, GgufFile)
        else SafetensorsCheckpoint(model, config)
    )
    stored = {name: checkpoint.take(name, shape) for name, shape in _shapes(config)}
    checkpoint.refuse_the_rest()
    if quantize:
        if formats := _formats(stored):
            problem = f"is already quantised, to {', '.join(formats)}"
            raise ModelError(f"{model.source} {problem}; --quantize needs float weights")
        stored = {name: _in_mixture(quantize, config, name, each) for name, each in stored.items()}

    embedding = stored[_EMBEDDING]
    if isinstance(embedding, Floats) and not _formats(stored):
        dtype = cache_dtype = dtype or read_dtype(model) or embedding.dtype
    else:
        dtype, cache_dtype = dtype or dtypes.float32, dtype or dtypes.float16
    reader = _Reader(stored, dtype, keep_narrower, pack)
    # The largest tensors go first, while there is room for their pages of the file.
    table = reader.matrix([_EMBEDDING])
    head = table if config.ties_embeddings else reader.matrix([_HEAD])
    layers = [reader.layer(number) for number in range(len(config.windows))]
    return Weights(dtype, cache_dtype, table, layers, reader.floats([_NORM]), head)


def _shapes(config: Config) -> Iterator[tuple[Name, tuple[int, ...]]]:
    hidden, inner = config.hidden, config.intermediate
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    in_layer: dict[str, tuple[int, ...]] = {
        "attention_norm": (hidden,),
        "q": (queries, hidden),
        "k": (keys, hidden),
        "v": (keys, hidden),
        "o": (hidden, queries),
        "mlp_norm": (hidden,),
        "gate": (inner, hidden),
        "up": (inner, hidden),
        "down": (hidden, inner),
    }
    if config.normalises_heads:
        in_layer["q_norm"] = in_layer["k_norm"] = (config.head_size,)
    yield _EMBEDDING, (config.vocabulary, hidden)
    if not config.ties_embeddings:
        yield _HEAD, (config.vocabulary, hidden)
    for layer in range(len(config.windows)):
        for role, shape in in_layer.items():
            yield Name(role, layer), shape
            if role in config.biased:
                yield Name(role, layer, "bias"), shape[:1]
    yield _NORM, (hidden,)


def _formats(stored: _Stored) -> list[str]:
    return sorted({each.format for each in stored.values() if isinstance(each, Quantized)})


def _in_mixture(
    mixture: str, config: Config, name: Name, tensor: Floats | Quantized
) -> Floats | Quantized:
    if not isinstance(tensor, Floats) or len(tensor.shape) == 1:
        return tensor
    role = "head" if name == _EMBEDDING and config.ties_embeddings else name.role
    format = format_for(mixture, role, tensor.shape[1], name.layer or 0, len(config.windows))

    def write(out: PackedWeight) -> None:
        for rows, piece in tensor.pieces():
            try:
                quantization.quantize_into(piece, out.narrow(rows.start, len(piece)))
            except ValueError:
                raise tensor.error(
                    f"has a value that is not finite, or too large for {format}"
                ) from None

    return tensor if format == "f16" else Quantized(tensor.shape, format, None, write)


class _Reader:
    def __init__(self, stored: _Stored, dtype: DType, keep_narrower: bool, pack: bool) -> None:
        self._stored, self._dtype = stored, dtype
        self._keep_narrower, self._pack = keep_narrower, pack

    def layer(self, number: int) -> Layer:
        def norm(role: str) -> Array:
            return self.floats([Name(role, number)])

        def projection(*roles: str) -> Projection:
            return self._projection([Name(role, number) for role in roles])

        has_head_norms = Name("q_norm", number) in self._stored
        return Layer(
            attention_norm=norm("attention_norm"),
            qkv=projection("q", "k", "v"),
            head_norms=(norm("q_norm"), norm("k_norm")) if has_head_norms else (),
            attention_out=projection("o"),
            mlp_norm=norm("mlp_norm"),
            gate_up=projection("gate", "up"),
            down=projection("down"),
        )

    def _projection(self, names: Sequence[Name]) -> Projection:
        parts = [[names[0]]]
        for previous, name in itertools.pairwise(names):
            if not self._can_fuse(previous, name):
                parts.append([])
            parts[-1].append(name)
        return tuple((self.matrix(part), self._bias(part)) for part in parts)

    def _can_fuse(self, first: Name, second: Name) -> bool:
        a, b = self._stored[first], self._stored[second]
        if (_bias_of(first) in self._stored) != (_bias_of(second) in self._stored):
            return False
        if isinstance(a, Floats) or isinstance(b, Floats):
            return type(a) is type(b)
        same_order = np.array_equal(np.asarray(a.order), np.asarray(b.order))
        return a.format == b.format and same_order and a.shape[0] % PANEL == 0

    def _bias(self, names: Sequence[Name]) -> Array | None:
        biases = [_bias_of(name) for name in names]
        return self.floats(biases) if biases[0] in self._stored else None

    def matrix(self, names: Sequence[Name]) -> Matrix:
        """The named tensors, one under the other."""
        tensors = [each for name in names if isinstance(each := self._stored[name], Quantized)]
        if not tensors:
            return self._packed_floats(names) if self._pack else self.floats(names)
        first, rows = tensors[0], sum(tensor.shape[0] for tensor in tensors)
        joined = quantization.empty(first.format, rows, first.shape[1], first.order)
        start = 0
        for tensor in tensors:
            tensor.write(joined.narrow(start, tensor.shape[0]))
            start += tensor.shape[0]
        return joined

    def floats(self, names: Sequence[Name]) -> Array:
        tensors, dtype = self._floats_and_dtype(names)
        rows = sum(tensor.shape[0] for tensor in tensors)
        rest = joined = aligned_empty((rows, *tensors[0].shape[1:]), dtype.numpy)
        for tensor in tensors:
            for place, piece in tensor.pieces():
                ops.cast(piece, rest[place])
            rest = rest[tensor.shape[0] :]
        return joined

    def _packed_floats(self, names: Sequence[Name]) -> PackedWeight:
        tensors, dtype = self._floats_and_dtype(names)
        rows = sum(tensor.shape[0] for tensor in tensors)
        joined = quantization.empty(_FLOAT_FORMATS[dtype], rows, tensors[0].shape[1])
        pieces = (piece for tensor in tensors for _, piece in tensor.pieces())
        for start, piece in _in_whole_panels(pieces):
            quantization.quantize_into(piece, joined.narrow(start, len(piece)))
        return joined

    def _floats_and_dtype(self, names: Sequence[Name]) -> tuple[list[Floats], DType]:
        tensors = [each for name in names if isinstance(each := self._stored[name], Floats)]
        dtype, *others = {tensor.dtype for tensor in tensors}
        is_kept = self._keep_narrower and not others and dtype.size < self._dtype.size
        return tensors, dtype if is_kept else self._dtype


def _in_whole_panels(pieces: Iterable[Array]) -> Iterator[tuple[int, Array]]:
    """Gives the same rows in runs that each start a panel, with the number of each run's first."""
    start, rest = 0, None
    for piece in pieces:
        run = piece if rest is None else np.vstack([rest, piece], dtype="f4", casting="unsafe")
        whole = len(run) - len(run) % PANEL
        if whole:
            yield start, run[:whole]
        start, rest = start + whole, run[whole:] if whole < len(run) else None
    if rest is not None:
        yield start, rest


def _bias_of(name: Name) -> Name:
    return name._replace(kind="bias")

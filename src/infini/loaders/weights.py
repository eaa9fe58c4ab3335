"""Assembles a model's weights from a checkpoint of either kind.

Every tensor is checked before the first is read. Each is then written straight to its final place.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

from infini import ops, quantization
from infini.core import dtypes
from infini.core.allocation import aligned_empty
from infini.core.dtypes import DType
from infini.formats.mixtures import format_for
from infini.formats.packed import PackedWeight
from infini.loaders.checkpoint import Checkpoint, Floats, Name, Quantized
from infini.loaders.config import read_dtype
from infini.loaders.files import ModelError, ModelFiles
from infini.loaders.gguf import GgufFile
from infini.loaders.gguf_checkpoint import GgufCheckpoint
from infini.loaders.safetensors_checkpoint import SafetensorsCheckpoint
from infini.loaders.stacking import obstacle, stack
from infini.models.config import Config
from infini.models.weights import Array, Experts, Layer, Matrix, Projection, Weights

_Stored = dict[Name, Floats | Quantized]
_Shapes = dict[str, tuple[int, ...]]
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
    keep_quantized: bool = False,
) -> Weights:
    """Without a `dtype`, a float model computes in its configuration's, or else its embedding's. A
    quantised one computes in float32, with a float16 KV cache. `quantize` names a mixture. It is
    refused for a model that is already quantised, or with `keep_quantized` has no effect on one.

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
    for layer in sorted(config.routing.layers):
        stored |= _experts(checkpoint, config, layer)
    checkpoint.refuse_the_rest()
    if quantize and not (keep_quantized and _formats(stored)):
        if formats := _formats(stored):
            problem = f"is already quantised, to {', '.join(formats)}"
            raise ModelError(f"{model.source} {problem}; --quantize needs float weights")
        stored = {name: _in_mixture(quantize, config, name, each) for name, each in stored.items()}

    embedding = stored[_EMBEDDING]
    if isinstance(embedding, Floats) and not _formats(stored):
        dtype = cache_dtype = dtype or read_dtype(model) or embedding.dtype
    else:
        dtype, cache_dtype = dtype or dtypes.float32, dtype or dtypes.float16
    reader = _Reader(stored, dtype, keep_narrower, pack, checkpoint.norm_offset)
    # The largest tensors go first, while there is room for their pages of the file.
    table = reader.matrix([_EMBEDDING])
    head = table if config.ties_embeddings else reader.matrix([_HEAD])
    layers = [reader.layer(number) for number in range(len(config.windows))]
    norm = reader.norm(_NORM, config.logit_divisor)
    return Weights(dtype, cache_dtype, table, layers, norm, head)


def _shapes(config: Config) -> Iterator[tuple[Name, tuple[int, ...]]]:
    hidden, inner = config.hidden, config.intermediate
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    attention: _Shapes = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden)}
    mlp: _Shapes = {"gate": (inner, hidden), "up": (inner, hidden)}
    if config.traits.stores_fused:
        attention, mlp = {"qkv": (queries + 2 * keys, hidden)}, {"gate_up": (2 * inner, hidden)}
    mlp["down"] = (hidden, inner)
    router = {"router": (config.routing.experts, hidden)}
    common = {
        "attention_norm": (hidden,),
        **attention,
        "o": (hidden, queries),
        "mlp_norm": (hidden,),
    }
    if config.traits.normalises_heads:
        common["q_norm"] = common["k_norm"] = (config.head_size,)
    if config.traits.normalises_outputs:
        common["attention_out_norm"] = common["mlp_out_norm"] = (hidden,)
    yield _EMBEDDING, (config.vocabulary, hidden)
    if not config.ties_embeddings:
        yield _HEAD, (config.vocabulary, hidden)
    for layer in range(len(config.windows)):
        for role, shape in (common | (router if layer in config.routing.layers else mlp)).items():
            yield Name(role, layer), shape
            if role in config.biased:
                yield Name(role, layer, "bias"), shape[:1]
    yield _NORM, (hidden,)


def _experts(checkpoint: Checkpoint, config: Config, layer: int) -> _Stored:
    """Stacks them as `fused_moe` takes them."""

    def stacked(shape: tuple[int, int], *roles: str) -> Floats | Quantized:
        places = itertools.product(range(config.routing.experts), roles)
        tensors = [checkpoint.take(Name(role, layer, expert=n), shape) for n, role in places]
        for upper, lower in itertools.pairwise(tensors):
            if problem := obstacle(upper, lower):
                raise lower.error(f"{problem}, so it cannot be stacked with the other experts")
        return stack(tensors)

    hidden, inner = config.hidden, config.routing.intermediate
    return {
        Name("experts_gate_up", layer): stacked((inner, hidden), "gate", "up"),
        Name("experts_down", layer): stacked((hidden, inner), "down"),
    }


def _formats(stored: _Stored) -> list[str]:
    return sorted({each.format for each in stored.values() if isinstance(each, Quantized)})


def _in_mixture(
    mixture: str, config: Config, name: Name, tensor: Floats | Quantized
) -> Floats | Quantized:
    if not isinstance(tensor, Floats) or len(tensor.shape) == 1 or name.role == "router":
        return tensor
    role = "head" if name == _EMBEDDING and config.ties_embeddings else name.role
    role = {"qkv": "v", "experts_down": "down"}.get(role, role)
    place = name.layer or 0, len(config.windows), config.routing.experts
    format = format_for(mixture, role, tensor.shape[1], *place)

    def write(out: PackedWeight) -> None:
        for rows, piece in tensor.pieces():
            try:
                quantization.quantize_into(piece, out.narrow(rows.start, len(piece)))
            except ValueError:
                raise tensor.error(
                    f"has a value that is not finite, or too large for {format}"
                ) from None

    return tensor if format == "f16" else Quantized(tensor.shape, format, None, write, tensor.error)


class _Reader(NamedTuple):
    stored: _Stored
    dtype: DType
    keep_narrower: bool
    pack: bool
    norm_offset: float

    def layer(self, number: int) -> Layer:
        def present(*roles: str) -> list[Name]:
            return [name for role in roles if (name := Name(role, number)) in self.stored]

        return Layer(
            attention_norm=self.norm(Name("attention_norm", number)),
            qkv=self._projection(present("q", "k", "v", "qkv")),
            head_norms=tuple(map(self.norm, present("q_norm", "k_norm"))),
            attention_out=self._projection(present("o")),
            mlp_norm=self.norm(Name("mlp_norm", number)),
            gate_up=self._projection(present("gate", "up", "gate_up")),
            down=self._projection(present("down")),
            experts=self._experts(number) if present("router") else None,
            output_norms=tuple(map(self.norm, present("attention_out_norm", "mlp_out_norm"))),
        )

    def _experts(self, layer: int) -> Experts:
        router = self.matrix([Name("router", layer)])
        names = Name("experts_gate_up", layer), Name("experts_down", layer)
        if self.pack or any(isinstance(self.stored[name], Quantized) for name in names):
            return Experts(router, *(self._packed([name]) for name in names))
        arrays = (self.floats([name]) for name in names)
        return Experts(router, *(a.reshape(router.shape[0], -1, a.shape[1]) for a in arrays))

    def _projection(self, names: Sequence[Name]) -> Projection:
        parts = [[name] for name in names[:1]]
        for previous, name in itertools.pairwise(names):
            if not self._can_fuse(previous, name):
                parts.append([])
            parts[-1].append(name)
        return tuple((self.matrix(part), self._bias(part)) for part in parts)

    def _can_fuse(self, first: Name, second: Name) -> bool:
        if (_bias_of(first) in self.stored) != (_bias_of(second) in self.stored):
            return False
        return not obstacle(self.stored[first], self.stored[second])

    def _bias(self, names: Sequence[Name]) -> Array | None:
        biases = [_bias_of(name) for name in names]
        return self.floats(biases) if biases[0] in self.stored else None

    def norm(self, name: Name, divisor: float = 1) -> Array:
        if not self.norm_offset and divisor == 1:
            return self.floats([name])
        weight = self._replace(dtype=dtypes.float32, keep_narrower=False).floats([name])
        weight += self.norm_offset
        weight /= divisor
        return weight

    def matrix(self, names: Sequence[Name]) -> Matrix:
        """The named tensors, one under the other."""
        is_packed = self.pack or isinstance(self.stored[names[0]], Quantized)
        return self._packed(names) if is_packed else self.floats(names)

    def _packed(self, names: Sequence[Name]) -> PackedWeight:
        tensor = stack([self.stored[name] for name in names])
        rows, columns = tensor.shape
        if isinstance(tensor, Quantized):
            tensor.write(out := quantization.empty(tensor.format, rows, columns, tensor.order))
            return out
        out = quantization.empty(_FLOAT_FORMATS[self._dtype_for(tensor)], rows, columns)
        for place, piece in tensor.pieces():
            quantization.quantize_into(piece, out.narrow(place.start, len(piece)))
        return out

    def floats(self, names: Sequence[Name]) -> Array:
        tensor = cast("Floats", stack([self.stored[name] for name in names]))
        out = aligned_empty(tensor.shape, self._dtype_for(tensor).numpy)
        for place, piece in tensor.pieces():
            ops.cast(piece, out[place])
        return out

    def _dtype_for(self, tensor: Floats) -> DType:
        is_kept = self.keep_narrower and tensor.dtype.size < self.dtype.size
        return tensor.dtype if is_kept else self.dtype


def _bias_of(name: Name) -> Name:
    return name._replace(kind="bias")

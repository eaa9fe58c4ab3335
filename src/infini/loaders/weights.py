"""Assembles a model's weights from a checkpoint of either kind.

Every tensor is checked before the first is read. Each is then written straight to its final place.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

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
from infini.loaders.shapes import EMBEDDING, HEAD, NORM, shapes
from infini.loaders.stacking import obstacle, stack
from infini.models.config import Config
from infini.models.weights import Array, Experts, Layer, Matrix, Projection, Recurrent, Weights

_Stored = dict[Name, Floats | Quantized]
_UNQUANTIZED = ("router", "shared_router", "conv")
_MIXTURE_ROLES = {"qkv": "v", "recurrent_qkv": "v", "experts_down": "down", "shared_down": "down"}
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
    """Reads and checks all of a model's weights.

    Without a `dtype`, a float model computes in its configuration's dtype, or else in its
    embedding's. A quantised model computes in float32, with a float16 KV cache. `quantize` names a
    mixture of formats. It is refused for a model that is already quantised, or with
    `keep_quantized` has no effect on one.

    Widening a weight changes no result and costs bandwidth, so with `keep_narrower` a weight that
    is stored in fewer bits stays so. With `pack`, float matrices are packed too, which gives a
    token the same bits in any batch.
    """
    checkpoint: Checkpoint = (
        GgufCheckpoint(model, config)
        if isinstance(model, GgufFile)
        else SafetensorsCheckpoint(model, config)
    )
    stored = {
        name: checkpoint.take(name, shape) for name, shape in shapes(config, checkpoint.fuses_mlp)
    }
    for layer in sorted(config.routing.layers):
        stored |= _experts(checkpoint, config, layer)
    checkpoint.refuse_the_rest()
    if quantize and not (keep_quantized and _formats(stored)):
        if formats := _formats(stored):
            problem = f"is already quantised, to {', '.join(formats)}"
            raise ModelError(f"{model.source} {problem}; --quantize needs float weights")
        stored = {name: _in_mixture(quantize, config, name, each) for name, each in stored.items()}

    embedding = stored[EMBEDDING]
    if isinstance(embedding, Floats) and not _formats(stored):
        dtype = cache_dtype = dtype or read_dtype(model) or embedding.dtype
    else:
        dtype, cache_dtype = dtype or dtypes.float32, dtype or dtypes.float16
    reader = _Reader(stored, dtype, keep_narrower, pack, checkpoint.norm_offset)
    # The largest tensors go first, while there is room for their pages of the file.
    table = reader.matrix([EMBEDDING])
    head = table if config.ties_embeddings else reader.matrix([HEAD])
    layers = [reader.layer(number) for number in range(len(config.windows))]
    norm = reader.norm(NORM, config.logit_divisor)
    return Weights(dtype, cache_dtype, table, layers, norm, head)


def _experts(checkpoint: Checkpoint, config: Config, layer: int) -> _Stored:
    """Returns one layer's expert weights, stacked as `fused_moe` takes them."""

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
    if not isinstance(tensor, Floats) or len(tensor.shape) == 1 or name.role in _UNQUANTIZED:
        return tensor
    role = "head" if name == EMBEDDING and config.ties_embeddings else name.role
    role = _MIXTURE_ROLES.get(role, role)
    peers: Sequence[int] = range(len(config.windows))
    if role == "v" and config.traits.recurrence == "mamba2":  # Mamba-2's layers have no such role.
        peers = config.attention_layers
    place = peers.index(name.layer or 0), len(peers), config.routing.experts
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

        mixing = present("q", "k", "v", "qkv", "recurrent_in")
        mixing += present("recurrent_qkv", "recurrent_gate", "beta", "dt")
        gate_up = present("gate", "up", "gate_up", "shared_gate", "shared_up", "shared_gate_up")
        return Layer(
            attention_norm=self.norm(Name("attention_norm", number)),
            qkv=self._projection(mixing),
            head_norms=tuple(map(self.norm, present("q_norm", "k_norm"))),
            attention_out=self._projection(present("o", "recurrent_out")),
            mlp_norm=self.norm(Name("mlp_norm", number)),
            gate_up=self._projection(gate_up),
            down=self._projection(present("down", "shared_down")),
            experts=self._experts(number) if present("router") else None,
            output_norms=tuple(map(self.norm, present("attention_out_norm", "mlp_out_norm"))),
            recurrent=self._recurrent(number) if present("conv") else None,
            shared_router=self._projection(present("shared_router")),
        )

    def _recurrent(self, layer: int) -> Recurrent:
        def read(role: str, kind: str = "weight") -> Array:
            return self._in_float32(Name(role, layer, kind))

        log_rates, is_mamba = read("decay_rate"), Name("skip", layer) in self.stored
        with np.errstate(over="ignore"):
            decay = -np.exp(log_rates) if is_mamba else log_rates
        return Recurrent(
            conv=np.asfortranarray(read("conv")),  # The kernel's vectors run along the channels.
            conv_bias=read("conv", "bias") if Name("conv", layer, "bias") in self.stored else None,
            decay=decay,
            dt_bias=read("dt_bias"),
            skip=read("skip") if is_mamba else None,
            norm=read("gated_norm"),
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
        weight = self._in_float32(name)
        weight += self.norm_offset
        weight /= divisor
        return weight

    def _in_float32(self, name: Name) -> Array:
        return self._replace(dtype=dtypes.float32, keep_narrower=False).floats([name])

    def matrix(self, names: Sequence[Name]) -> Matrix:
        """Returns the named tensors as one matrix, concatenated along the rows."""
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

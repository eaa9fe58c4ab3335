"""The tensors of a GGUF file, under llama.cpp's names."""

import functools
from collections.abc import Iterator

import numpy as np

from infini import quantization
from infini.core import dtypes
from infini.formats.packed import PackedWeight
from infini.loaders.checkpoint import Floats, Name, Quantized, place_of_expert, row_pieces
from infini.loaders.gguf import GgufFile
from infini.loaders.gguf_orders import column_order, row_order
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
    **{f"shared_{role}": f"ffn_{role}_shexp" for role in ("gate", "up", "down")},
    "shared_router": "ffn_gate_inp_shexp",
    "recurrent_in": "ssm_in",
    "recurrent_qkv": "attn_qkv",
    "recurrent_gate": "attn_gate",
    "beta": "ssm_beta",
    "dt": "ssm_alpha",
    "conv": "ssm_conv1d",
    "gated_norm": "ssm_norm",
    "recurrent_out": "ssm_out",
    "rope_factors": "rope_freqs",
    "short_factors": "rope_factors_short",
    "long_factors": "rope_factors_long",
}
_FUSED = {
    **dict.fromkeys(("q", "k", "v"), "attn_qkv"),
    **dict.fromkeys(("recurrent_qkv", "recurrent_gate"), "attn_qkv_gate"),
    **dict.fromkeys(("beta", "dt"), "ssm_beta_alpha"),
}
"""Maps each role to the fused tensor that may hold it instead, as a range of rows."""
_PARAMETERS = {"decay_rate": "ssm_a", "dt_bias": "ssm_dt.bias", "skip": "ssm_d"}
_FLOATS = {"f32": dtypes.float32, "f16": dtypes.float16, "bf16": dtypes.bfloat16}


def find_tensor(file: GgufFile, name: Name) -> str | None:
    """The file's name for the tensor, or for the fused one that holds it."""
    return next((each for each in _spellings(file, name) if each in file.tensors), None)


def read_factors(file: GgufFile, name: Name, count: int) -> Array:
    source = _require(file, name)
    _check_shape(file, source, (count,), needs_floats=True)
    with file.mapped(source) as data:
        factors = data.view(_FLOATS[file.tensors[source].format].numpy).astype(np.float64).ravel()
    if not (factors > 0).all():
        raise file.error(source, f"needs positive numbers, got {factors.min()}")
    return factors


class GgufCheckpoint:
    norm_offset = 0.0  # The GGUF converter has already added the offset to the weights.

    def __init__(self, file: GgufFile, config: Config) -> None:
        self._file, self._config = file, config
        self.fuses_mlp = config.traits.stores_fused
        is_long = any(rope.short_context for rope in config.ropes)
        factors = ("short_factors", "long_factors") if is_long else ("rope_factors",)
        self._taken = {find_tensor(file, Name(role)) for role in factors}

    def take(self, name: Name, shape: tuple[int, ...]) -> Floats | Quantized:
        file, config = self._file, self._config
        source = _require(file, name)
        start, whole = self._place(name, source, shape)
        _check_shape(file, source, whole, needs_floats=len(shape) == 1 or name.role == "conv")
        self._taken.add(source)
        own = range(start, start + shape[0])
        order, columns = row_order(config, name.role, shape[0]), column_order(config, name.role)
        format, error = file.tensors[source].format, functools.partial(file.error, source)

        def pieces() -> Iterator[tuple[slice, Array]]:
            with file.mapped(source, own if len(shape) == 2 else None) as data:
                values = data.view(_FLOATS[format].numpy)
                values = values if len(shape) == 2 else values.ravel()[own.start : own.stop]
                for rows in row_pieces(shape):
                    piece = np.require(values[rows if order is None else order[rows]], None, "A")
                    yield rows, piece if columns is None else piece.take(columns, axis=1)

        def write(out: PackedWeight) -> None:
            with file.mapped(source, own) as data:
                quantization.pack_blocks(data, out, order)

        if format not in _FLOATS:  # A block may span several heads, so the columns stay in place.
            ours = None if columns is None else np.argsort(columns).astype(np.int32)
            return Quantized(shape, format, ours, write, error)
        floats = Floats(shape, _FLOATS[format], pieces, error)
        return _log_rates(floats) if name.role == "decay_rate" else floats

    def _place(
        self, name: Name, source: str, shape: tuple[int, ...]
    ) -> tuple[int, tuple[int, ...]]:
        """Returns the first row of the tensor in `source`, and the shape that `source` needs."""
        config, sizes = self._config, self._config.recurrence
        if name.expert is not None and "_exps." in source:
            return place_of_expert(config, name, shape, "gate_up" in source)
        if f".{_FUSED.get(name.role)}." in source:
            keys = config.kv_heads * config.head_size
            rows = {"q": config.query_rows, "k": keys, "v": keys}
            rows |= {"recurrent_qkv": sizes.channels, "recurrent_gate": sizes.values}
            rows |= {"beta": sizes.heads, "dt": sizes.heads}
            parts = [role for role, stem in _FUSED.items() if stem == _FUSED[name.role]]
            counts = [rows[role] for role in parts]
            return sum(counts[: parts.index(name.role)]), (sum(counts), *shape[1:])
        if config.traits.recurrence == "mamba2" and name.role in ("decay_rate", "skip"):
            return 0, (sizes.heads, 1)
        if config.traits.recurrence == "mamba2" and name.role == "gated_norm":
            return 0, (sizes.key_heads, sizes.values // sizes.key_heads)
        return 0, shape

    def refuse_the_rest(self) -> None:
        file, count = self._file, len(self._config.windows)
        architecture = file.metadata["general.architecture"]
        # The blocks after the layers predict further tokens, as drafts.
        blocks = range(count, int(file.metadata[f"{architecture}.block_count"]))
        unused = tuple(f"blk.{number}." for number in blocks)
        for name in file.tensors:
            if name not in self._taken and not name.startswith(unused):
                model = f"{architecture} model of {count} block{'s' * (count > 1)}"
                raise file.error(name, f"has no place in a {model}")


def _log_rates(stored: Floats) -> Floats:
    """Recovers `A_log` from a GGUF file, which stores `-exp(A_log)`."""

    def pieces() -> Iterator[tuple[slice, Array]]:
        for rows, piece in stored.pieces():
            rates = -piece.astype(np.float64)
            if not (rates >= 0).all():
                raise stored.error(f"needs negative numbers, got {-rates.min()}")
            yield rows, np.log(np.maximum(rates, np.finfo(np.float32).tiny))

    return stored._replace(dtype=dtypes.float64, pieces=pieces)


def _spellings(file: GgufFile, name: Name) -> list[str]:
    block = "" if name.layer is None else f"blk.{name.layer}."
    if name.role in _PARAMETERS:
        return [block + _PARAMETERS[name.role]]
    stem = _STEMS[name.role]
    if name.role == "mlp_norm" and file.metadata["general.architecture"].startswith("qwen35"):
        stem = "post_attention_norm"
    stems = [stem, _FUSED[name.role]] if name.role in _FUSED else [stem]
    if name.expert is not None:  # Early files of Mixtral have a tensor for each expert.
        fused = [] if name.role == "down" else ["ffn_gate_up_exps"]
        stems = [f"{stem}_exps", *fused, f"{stem}.{name.expert}"]
    return [f"{block}{stem}.{name.kind}" for stem in stems]


def _require(file: GgufFile, name: Name) -> str:
    if source := find_tensor(file, name):
        return source
    raise file.error(_spellings(file, name)[0], "is missing, and the model's keys call for it")


def _check_shape(file: GgufFile, name: str, shape: tuple[int, ...], needs_floats: bool) -> None:
    """Leading axes of 1 do not count, as llama-quantize drops them."""
    tensor = file.tensors[name]
    if (1,) * len(shape) + tensor.shape != (1,) * len(tensor.shape) + shape:
        raise file.error(name, f"has shape {tensor.shape}, and the model's keys call for {shape}")
    if needs_floats and tensor.format not in _FLOATS:
        raise file.error(name, f"needs a float type, got {tensor.format}")

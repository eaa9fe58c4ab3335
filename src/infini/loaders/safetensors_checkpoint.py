"""The tensors of a folder of safetensors files, under transformers' names."""

from collections.abc import Iterator

import numpy as np

from infini.loaders.checkpoint import Floats, Name, Quantized, row_pieces
from infini.loaders.files import ModelFiles
from infini.loaders.quantization_config import read_gptq_file, read_scheme
from infini.loaders.quantized_layers import QuantizedLayer
from infini.loaders.safetensors import FLOATS, Safetensors, Tensor
from infini.models.config import Config
from infini.models.weights import Array

_MODULES = {
    "embedding": "model.embed_tokens",
    "head": "lm_head",
    "norm": "model.norm",
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    **{role: f"self_attn.{role}_proj" for role in ("q", "k", "v", "o")},
    **{role: f"self_attn.{role}" for role in ("q_norm", "k_norm")},
    **{role: f"mlp.{role}_proj" for role in ("gate", "up", "down")},
}
_HEAD = "lm_head.weight"


class SafetensorsCheckpoint:
    def __init__(self, files: ModelFiles, config: Config) -> None:
        self._files, self._config = files, config
        self._scheme = read_scheme(
            files
        )  # It may refuse the model before any weight is downloaded.
        self._tensors = Safetensors(files)
        if not self._scheme and any(name.endswith(".qweight") for name in self._tensors.unread):
            self._scheme = read_gptq_file(files)

    def take(self, name: Name, shape: tuple[int, ...]) -> Floats | Quantized:
        module = ("" if name.layer is None else f"model.layers.{name.layer}.") + _MODULES[name.role]
        if self._scheme and len(shape) == 2:
            if name.role not in self._config.biased:  # AutoGPTQ gave every layer a bias.
                self._tensors.drop_zeros(f"{module}.bias")
            if quantized := QuantizedLayer(self._tensors, self._scheme, module, shape).take():
                return quantized
        tensor = self._tensors.take(f"{module}.{name.kind}", FLOATS, shape)
        if name.role == "embedding" and self._config.ties_embeddings:
            self._drop_tied_head(tensor)

        def pieces() -> Iterator[tuple[slice, Array]]:
            return ((rows, np.require(tensor.map()[rows], None, "A")) for rows in row_pieces(shape))

        return Floats(shape, tensor.dtype, pieces, tensor.error)

    def refuse_the_rest(self) -> None:
        for name in self._tensors.unread:
            if not name.endswith("rotary_emb.inv_freq"):
                raise self._files.error("config.json", f"has no place for the weights' {name}")

    def _drop_tied_head(self, embedding: Tensor) -> None:
        if _HEAD not in self._tensors.unread:
            return
        head = self._tensors.take(_HEAD, FLOATS, embedding.shape)
        narrower = min(head.dtype, embedding.dtype, key=lambda dtype: dtype.size).numpy
        for rows in row_pieces(head.shape):
            a, b = (each.map()[rows].astype(narrower).tobytes() for each in (head, embedding))
            if a != b:
                problem = f"ties {_HEAD} to the embedding, but the two differ"
                raise self._files.error("config.json", problem)

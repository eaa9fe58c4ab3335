"""The tensors of a folder of safetensors files, under transformers' names."""

import re
from collections.abc import Iterator

import numpy as np

from infini.loaders.checkpoint import Floats, Name, Quantized, place_of_expert, row_pieces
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
    "attention_out_norm": "post_attention_layernorm",
    "mlp_out_norm": "post_feedforward_layernorm",
    "router": "mlp.gate",
    **{role: f"self_attn.{role}_proj" for role in ("q", "k", "v", "qkv", "o")},
    **{role: f"self_attn.{role}" for role in ("q_norm", "k_norm")},
    **{role: f"mlp.{role}_proj" for role in ("gate", "up", "gate_up", "down")},
    **{f"shared_{role}": f"mlp.shared_expert.{role}_proj" for role in ("gate", "up", "down")},
    "shared_router": "mlp.shared_expert_gate",
}
_HYBRID_MODULES = {
    "delta_rule": {
        "recurrent_qkv": "linear_attn.in_proj_qkv",
        "recurrent_gate": "linear_attn.in_proj_z",
        "beta": "linear_attn.in_proj_b",
        "dt": "linear_attn.in_proj_a",
        "conv": "linear_attn.conv1d",
        "decay_rate": "linear_attn.A_log",
        "dt_bias": "linear_attn.dt_bias",
        "gated_norm": "linear_attn.norm",
        "recurrent_out": "linear_attn.out_proj",
    },
    "mamba2": {
        "recurrent_in": "mamba.in_proj",
        "conv": "mamba.conv1d",
        "decay_rate": "mamba.A_log",
        "dt_bias": "mamba.dt_bias",
        "skip": "mamba.D",
        "gated_norm": "mamba.norm",
        "recurrent_out": "mamba.out_proj",
        **dict.fromkeys(("gate_up", "shared_gate_up"), "shared_mlp.input_linear"),
        **dict.fromkeys(("down", "shared_down"), "shared_mlp.output_linear"),
    },
}
_PARAMETERS = ("decay_rate", "dt_bias", "skip")
"""These roles are bare parameters, not modules, so their names have no `.weight` suffix."""
_HEAD = "lm_head.weight"
_RENAMINGS = {
    r"^(model\.|language_model\.){0,3}": "model.",
    r"^model\.lm_head\.": "lm_head.",
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.mlp\.router(\.layer)?\.": ".mlp.gate.",
    r"\.mlp\.input_linear\.weight$": ".mlp.experts.gate_up_proj",
    r"\.mlp\.output_linear\.weight$": ".mlp.experts.down_proj",
    r"\.w1\.": ".gate_proj.",
    r"\.w2\.": ".down_proj.",
    r"\.w3\.": ".up_proj.",
}
"""Translates the other names under which transformers finds a tensor."""
_UNUSED = re.compile(
    r"^model\.(vision_tower|multi_modal_projector|visual|mtp)\.|rotary_emb\.inv_freq$"
)


class SafetensorsCheckpoint:
    def __init__(self, files: ModelFiles, config: Config) -> None:
        self._files, self._config = files, config
        self.norm_offset = config.traits.norm_offset
        own = _HYBRID_MODULES.get(config.traits.recurrence or "", {})
        self._modules, self.fuses_mlp = (
            _MODULES | own,
            config.traits.stores_fused or "gate_up" in own,
        )
        # This may refuse the model before any weight is downloaded.
        self._scheme = read_scheme(files)
        self._tensors = Safetensors(files, _usual_name)
        if not self._scheme and any(name.endswith(".qweight") for name in self._tensors.unread):
            self._scheme = read_gptq_file(files)
        self._all_experts: dict[str, Tensor] = {}

    def take(self, name: Name, shape: tuple[int, ...]) -> Floats | Quantized:
        if name.expert is not None and (sliced := self._slice_of_experts(name, shape)):
            return sliced
        module = self._module(name)
        if name.role in _PARAMETERS:
            return _floats(self._tensors.take(module, FLOATS, shape))
        if name.role == "conv" and name.kind == "weight":
            filters = self._tensors.take(f"{module}.weight", FLOATS, (shape[0], 1, shape[1]))
            return _floats(filters._replace(shape=shape))
        if self._scheme and len(shape) == 2:
            if name.role not in self._config.biased:  # AutoGPTQ gave every layer a bias.
                self._tensors.drop_zeros(f"{module}.bias")
            if quantized := QuantizedLayer(self._tensors, self._scheme, module, shape).take():
                return quantized
        tensor = self._tensors.take(f"{module}.{name.kind}", FLOATS, shape)
        if name.role == "embedding" and self._config.ties_embeddings:
            self._drop_tied_head(tensor)
        return _floats(tensor)

    def refuse_the_rest(self) -> None:
        for name, tensor in self._tensors.unread.items():
            if not _UNUSED.search(name):
                problem = f"has no place for the weights' {tensor.name}"
                raise self._files.error("config.json", problem)

    def _module(self, name: Name) -> str:
        module, unread = self._modules[name.role], self._tensors.unread
        if name.expert is not None:
            module = f"mlp.experts.{name.expert}.{name.role}_proj"
        elif name.role == "mlp_norm" and self._config.traits.normalises_outputs:
            module = "pre_feedforward_layernorm"
        elif name.role == "embedding" and self._config.ties_embeddings and _HEAD in unread:
            # A writer that drops shared tensors may keep either of the two.
            is_stored = any(each.startswith(f"{module}.") for each in unread)
            module = module if is_stored else _MODULES["head"]
        return module if name.layer is None else f"model.layers.{name.layer}.{module}"

    def _slice_of_experts(self, name: Name, shape: tuple[int, ...]) -> Floats | None:
        """Returns `None` if each expert has tensors of its own."""
        role = "down" if name.role == "down" else "gate_up"
        source = f"model.layers.{name.layer}.mlp.experts.{role}_proj"
        start, whole = place_of_expert(self._config, name, shape, role == "gate_up")
        if stored := self._tensors.unread.get(source):
            if stored.type not in FLOATS:
                rule = "quantised experts need a tensor for each"
                raise stored.error(f"has all the experts in {stored.type}, and {rule}")
            self._all_experts[source] = self._tensors.take(source, FLOATS, whole)
        if not (tensor := self._all_experts.get(source)):
            return None
        offset = tensor.offset + start * shape[1] * tensor.dtype.size
        return _floats(tensor._replace(shape=shape, offset=offset))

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


def _usual_name(name: str) -> str:
    for pattern, replacement in _RENAMINGS.items():
        name = re.sub(pattern, replacement, name, count=1)
    return name


def _floats(tensor: Tensor) -> Floats:
    def pieces() -> Iterator[tuple[slice, Array]]:
        for rows in row_pieces(tensor.shape):
            yield rows, np.require(tensor.map()[rows], None, "A")

    return Floats(tensor.shape, tensor.dtype, pieces, tensor.error)

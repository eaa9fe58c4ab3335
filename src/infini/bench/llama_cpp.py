"""llama.cpp as a peer, on the same GGUF file, or on one written from the weights that we run."""

import ctypes
import math
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import gguf
import llama_cpp
import numpy as np

import infini
from infini.core import dtypes
from infini.loaders.files import ModelError
from infini.models.config import Config
from infini.models.weights import Array, Projection, Weights


@llama_cpp.llama_log_callback  # type: ignore[untyped-decorator, unused-ignore]
def _ignore_log(level: int, text: bytes, data: object) -> None:
    pass


class LlamaCpp:
    def __init__(self, config: Config, source: Weights | Path, capacity: int) -> None:
        llama_cpp.llama_log_set(_ignore_log, ctypes.c_void_p())
        llama_cpp.llama_backend_init()
        loading = llama_cpp.llama_model_default_params()
        with tempfile.TemporaryDirectory() as folder:
            path = source if isinstance(source, Path) else Path(folder, "model.gguf")
            if isinstance(source, Weights):
                _write(path, config, source)
            model = llama_cpp.llama_model_load_from_file(bytes(path), loading)
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = settings.n_batch = settings.n_ubatch = capacity
        settings.n_threads = settings.n_threads_batch = infini.get_num_threads()
        settings.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
        context = model and llama_cpp.llama_init_from_model(model, settings)
        if not context:
            raise ModelError("llama.cpp cannot load this model")
        self._context, self._vocabulary = context, config.vocabulary

    def restart(self) -> None:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)

    def feed(self, tokens: Sequence[int]) -> Array:
        ids = (llama_cpp.llama_token * len(tokens))(*tokens)
        batch = llama_cpp.llama_batch_get_one(ids, len(tokens))
        if status := llama_cpp.llama_decode(self._context, batch):
            raise ModelError(f"llama.cpp failed with status {status}")
        logits = llama_cpp.llama_get_logits_ith(self._context, -1)
        return np.ctypeslib.as_array(logits, (self._vocabulary,))


def _write(path: Path, config: Config, weights: Weights) -> None:
    architecture = config.architecture.replace("mistral", "llama")
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocabulary)
    writer.add_context_length(config.context)
    writer.add_block_count(len(weights.layers))
    writer.add_embedding_length(config.hidden)
    writer.add_feed_forward_length(config.intermediate)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    writer.add_layer_norm_rms_eps(config.eps)
    # The base of the same slope. A rope scaling is left out: it costs no time.
    slope = math.log(config.ropes[0].frequencies[0] / config.ropes[0].frequencies[1])
    writer.add_rope_freq_base(math.exp(slope * config.head_size / 2))
    for name, tensor in _tensors(config, weights, adjacent_pairs=architecture == "llama"):
        if tensor.ndim == 1:
            writer.add_tensor(name, tensor.astype(np.float32))
        elif weights.dtype is dtypes.bfloat16:
            writer.add_tensor(name, tensor.view(np.uint8), raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _tensors(config: Config, weights: Weights, adjacent_pairs: bool) -> Iterator[tuple[str, Array]]:
    def parts(projection: Projection, **rows: int) -> Iterator[tuple[str, Array]]:
        ((weight, bias),) = projection  # Float weights are always fused.
        for suffix, joined in (("weight", np.asarray(weight)), ("bias", bias)):
            pieces = [] if joined is None else np.split(joined, np.cumsum([*rows.values()])[:-1])
            for name, piece in zip(rows, pieces, strict=False):
                if adjacent_pairs and name in ("attn_q", "attn_k"):
                    halves = piece.reshape(-1, 2, config.head_size // 2, *piece.shape[1:])
                    piece = halves.swapaxes(1, 2).reshape(piece.shape)
                yield f"{name}.{suffix}", piece

    yield "token_embd.weight", np.asarray(weights.embedding)
    yield "output_norm.weight", weights.norm
    if not config.ties_embeddings:
        yield "output.weight", np.asarray(weights.head)
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    for number, layer in enumerate(weights.layers):
        for name, tensor in (
            ("attn_norm.weight", layer.attention_norm),
            ("ffn_norm.weight", layer.mlp_norm),
            *zip(("attn_q_norm.weight", "attn_k_norm.weight"), layer.head_norms, strict=False),
            *parts(layer.qkv, attn_q=queries, attn_k=keys, attn_v=keys),
            *parts(layer.attention_out, attn_output=config.hidden),
            *parts(layer.gate_up, ffn_gate=config.intermediate, ffn_up=config.intermediate),
            *parts(layer.down, ffn_down=config.hidden),
        ):
            yield f"blk.{number}.{name}", tensor

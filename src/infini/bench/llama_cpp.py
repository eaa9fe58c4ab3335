"""llama.cpp as a peer, on the same GGUF file, or on one written from the weights that we run."""

import ctypes
import itertools
import math
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import gguf
import llama_cpp
import numpy as np

import infini
from infini.bench import engines
from infini.bench.engines import Rows
from infini.bench.model_work import STEP_TOKENS, Work
from infini.core import dtypes
from infini.core.integers import ceil_div
from infini.loaders.files import ModelError
from infini.models.config import Config
from infini.models.weights import Array, Projection, Weights

WRITABLE = ("llama", "mistral", "qwen2", "qwen3")
"""The architectures whose float weights `_write` can make a file of."""
_CONTEXT_STEP = 256
"""llama.cpp's contexts hold a multiple of this for each sequence."""


@llama_cpp.llama_log_callback  # type: ignore[untyped-decorator, unused-ignore]
def _ignore_log(level: int, text: bytes, data: object) -> None:
    pass


class Settings(NamedTuple):
    has_flash_attention: bool = True
    is_unified: bool = False
    """Whether all sequences share one buffer of keys and values."""
    cache_type: str = "f16"

    def __str__(self) -> str:
        attention = f"flash attention {'on' if self.has_flash_attention else 'off'}"
        return f"{attention}, {'unified ' * self.is_unified}{self.cache_type} cache"


class LlamaModel:
    def __init__(self, config: Config, source: Weights | Path, quantize: str | None = None) -> None:
        llama_cpp.llama_log_set(_ignore_log, ctypes.c_void_p())
        llama_cpp.llama_backend_init()
        loading = llama_cpp.llama_model_default_params()
        with tempfile.TemporaryDirectory() as folder:
            path = source if isinstance(source, Path) else Path(folder, "model.gguf")
            if isinstance(source, Weights):
                _write(path, config, source)
            if quantize:
                path = _quantized(path, Path(folder, "quantized.gguf"), quantize)
            self.handle = llama_cpp.llama_model_load_from_file(bytes(path), loading)
        if not self.handle:
            raise ModelError("it cannot load this model")
        weakref.finalize(self, llama_cpp.llama_model_free, self.handle)
        self.config = config

    def context(self, work: Work) -> "Context":
        return Context(self, work, Settings())

    def quickest(self, work: Work, tokens: Array, may_quantize_cache: bool) -> "Context":
        """Returns a context with the settings that won a short trial of the work."""
        unified = (False, True) if work.sequences > 1 else (False,)
        choices = [Settings(*pair) for pair in itertools.product((True, False), unified)]
        # llama.cpp quantises values only for flash attention, and only in whole blocks.
        if may_quantize_cache and self.config.head_size % 32 == 0:
            choices += [x._replace(cache_type="q8_0") for x in choices if x.has_flash_attention]
        trial = work._replace(steps=max(work.steps // 8, 1))

        def rate(settings: Settings) -> float:
            context = Context(self, work, settings)
            engines.fill(context, tokens[:1, : work.depth])
            context.copy_first_sequence()
            return max(engines.rate(context, trial, tokens) for _ in range(2))

        return Context(self, work, max(choices, key=rate))


class Context:
    def __init__(self, model: LlamaModel, work: Work, settings: Settings) -> None:
        given = llama_cpp.llama_context_default_params()
        given.n_ctx = work.sequences * ceil_div(work.length, _CONTEXT_STEP) * _CONTEXT_STEP
        given.n_seq_max, given.kv_unified = work.sequences, settings.is_unified
        given.n_batch = given.n_ubatch = STEP_TOKENS
        given.n_threads = given.n_threads_batch = infini.get_num_threads()
        given.swa_full = False
        given.type_k = given.type_v = gguf.GGMLQuantizationType[settings.cache_type.upper()]
        given.flash_attn_type = (
            llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
            if settings.has_flash_attention
            else llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
        )
        self._handle = llama_cpp.llama_init_from_model(model.handle, given)
        if not self._handle:
            raise ModelError(f"llama.cpp cannot run this model with {settings}")
        self._batch = llama_cpp.llama_batch_init(STEP_TOKENS, 0, 1)
        weakref.finalize(self, llama_cpp.llama_free, self._handle)
        weakref.finalize(self, llama_cpp.llama_batch_free, self._batch)
        self.settings, self._model = settings, model
        self._sequences, self._length = work.sequences, 0
        self._saved: list[ctypes.Array[ctypes.c_uint8]] = []

    def rewind(self, length: int) -> None:
        """Cuts each sequence back to `length` tokens. A recurrent model can go back only to the
        start, or to the state that was saved by the last rewind to the then current length."""
        memory, stays = llama_cpp.llama_get_memory(self._handle), length == self._length
        is_recurrent, self._length = bool(self._model.config.recurrence.layers), length
        if is_recurrent and length:
            if stays:
                self._saved = [self._state_of(sequence) for sequence in range(self._sequences)]
            for sequence, state in enumerate(self._saved):
                self._set_state(sequence, state)
            return
        for sequence in range(self._sequences):
            if not llama_cpp.llama_memory_seq_rm(memory, sequence, length, -1):
                raise ModelError("llama.cpp cannot rewind this model")

    def feed(self, rows: Rows) -> Array:
        batch, count = self._batch, 0
        for sequence, row in enumerate(rows):
            for position, token in enumerate(row, self._length):
                batch.token[count], batch.pos[count], batch.logits[count] = token, position, False
                batch.n_seq_id[count], batch.seq_id[count][0] = 1, sequence
                count += 1
            batch.logits[count - 1] = True
        batch.n_tokens = count
        if status := llama_cpp.llama_decode(self._handle, batch):
            raise ModelError(f"llama.cpp failed with status {status}")
        self._length += len(rows[0])
        logits = llama_cpp.llama_get_logits(self._handle)
        return np.ctypeslib.as_array(logits, (len(rows), self._model.config.vocabulary))

    def copy_first_sequence(self) -> None:
        """Copies the first sequence's state to the others, which saves running their prompts.
        Unlike `llama_memory_seq_cp`, this leaves no cache cell shared."""
        state = self._state_of(0)
        for sequence in range(1, self._sequences):
            self._set_state(sequence, state)

    def _state_of(self, sequence: int) -> "ctypes.Array[ctypes.c_uint8]":
        size: int = llama_cpp.llama_state_seq_get_size(self._handle, sequence)
        state = (ctypes.c_uint8 * size)()
        llama_cpp.llama_state_seq_get_data(self._handle, state, len(state), sequence)
        return state

    def _set_state(self, sequence: int, state: "ctypes.Array[ctypes.c_uint8]") -> None:
        if not llama_cpp.llama_state_seq_set_data(self._handle, state, len(state), sequence):
            raise ModelError("llama.cpp cannot copy a sequence of this model")


def _quantized(source: Path, target: Path, mixture: str) -> Path:
    """Does what llama-quantize does, to which "q4_k" also means Q4_K_M."""
    given = llama_cpp.llama_model_quantize_default_params()
    given.ftype = gguf.LlamaFileType[f"MOSTLY_{mixture.upper().replace('_K', '_K_M')}"]
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(given)):
        raise ModelError(f"it cannot quantise this model to {mixture}")
    return target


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
    # Recover the RoPE base from the ratio of the first two frequencies. RoPE scaling is left out,
    # since it does not affect the time.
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

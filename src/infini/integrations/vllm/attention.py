"""The attention back end: vLLM's pages, read and written in place by our kernels."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from vllm.v1.attention import backend
from vllm.v1.attention.backend import AttentionType
from vllm.v1.kv_cache_layout import KVCacheLayout

from infini import ops
from infini.integrations.vllm.steps import run

_CACHE_KINDS = {
    "auto": "auto",
    "float16": "auto",
    "bfloat16": "auto",
    "int8_per_token_head": "int8",
    "fp8": "fp8",
    "fp8_e4m3": "fp8_e4m3",
    "fp8_e5m2": "fp8_e5m2",
}
"""Our operators' `kv_cache_dtype` for each of vLLM's."""
_SCALE_BYTES = 4


def backend_name(config: Any) -> str:
    """Raises for the attention that the back end would not compute as the model means it."""
    kind = config.kv_cache_dtype or "auto"
    if kind not in _CACHE_KINDS:
        raise ValueError(f"--kv-cache-dtype needs one of {', '.join(_CACHE_KINDS)}, got {kind}")
    if reasons := Backend.validate_configuration(device_capability=None, **config._asdict()):
        raise NotImplementedError(f"infini-ops cannot run this attention: {'; '.join(reasons)}")
    return f"{__name__}.Backend"


class Backend(backend.AttentionBackend):
    forward_includes_kv_cache_update = False
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = list(_CACHE_KINDS)

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type["Attention"]:
        return Attention

    @staticmethod
    def get_builder_cls() -> type["BatchBuilder"]:
        return BatchBuilder

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        return (KVCacheLayout.LBHNC,)

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        """Makes room for the scales of an int8 key and value."""
        if not spec.kv_quant_mode.is_per_token_head:
            return spec
        size = spec.head_size + spec.head_size_v + 2 * _SCALE_BYTES
        return replace(spec, state_content_bytes=size)

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return True

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True


class _Image(NamedTuple):
    """Queries that see each other, as the tokens of an image do in Gemma 3."""

    rows: slice
    query_starts: Tensor
    lengths: Tensor
    block_table: Tensor


@dataclass  # vLLM's chunked attention adds an attribute.
class Batch:
    """A step's sequences. The tensors are views of the runner's buffers."""

    tokens: int
    query_starts: Tensor
    lengths: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool
    images: list[_Image]

    @property
    def is_decoding(self) -> bool:
        return self.tokens == self.lengths.shape[0]


class BatchBuilder(backend.AttentionMetadataBuilder):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)  # The base class declares its own abstract.

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Batch:
        step = common_attn_metadata
        return Batch(
            step.num_actual_tokens,
            step.query_start_loc,
            step.seq_lens,
            step.block_table_tensor,
            step.slot_mapping,
            step.causal,
            list(_images(step)),
        )


def _images(step: Any) -> Iterator[_Image]:
    """The scheduler never ends a step inside an image, but a cached prefix may end there. The last
    token alone sees the whole image anyway, so a step that may be recorded has none."""
    for sequence, spans in (step.mm_req_doc_ranges or {}).items():
        for first, last in spans:
            start, stop = step.query_start_loc[sequence : sequence + 2].tolist()
            length = int(step.seq_lens[sequence])
            rows = slice(max(start, stop - length + first), stop - length + last + 1)
            if rows.start + 1 < rows.stop <= stop:
                counts = torch.tensor(
                    [0, rows.stop - rows.start, last + 1], dtype=torch.int32, device="cpu"
                )
                table = step.block_table_tensor[sequence : sequence + 1]
                yield _Image(rows, counts[:2], counts[2:], table)


class Attention(backend.AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype, self.sinks = float(scale), kv_cache_dtype, sinks
        self.attn_type = attn_type
        self._pages: Tensor | None = None
        self._kind = _CACHE_KINDS[kv_cache_dtype]
        self._has_cache = attn_type not in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
        reach = -1 if sliding_window is None else sliding_window - 1
        slopes = (
            None
            if alibi_slopes is None
            else torch.tensor(alibi_slopes, dtype=torch.float32, device="cpu")
        )
        self._scoring: dict[str, Any] = {
            "alibi_slopes": slopes,
            "softmax_scale": self.scale,
            "window_size": (reach, reach),
            "softcap": float(logits_soft_cap or 0),
        }

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if not self._has_cache:
            return
        cache, count = self._views(layer, kv_cache), slot_mapping.shape[0]
        key, value = key[:count], value[:count]
        if self._kind == "int8":
            run(ops.quantize_and_cache, key, value, slot_mapping, **cache)
            return
        run(
            ops.reshape_and_cache_flash,
            key,
            value,
            slot_mapping,
            kv_cache_dtype=self._kind,
            **cache,
        )

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Batch | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if (batch := attn_metadata) is None:  # vLLM is measuring memory, and has no cache yet.
            return output.zero_()
        if not self._has_cache:
            return self._encode(query, key, value, batch, output)
        settings = self._views(layer, kv_cache) | self._scoring
        causal = batch.causal and self.attn_type == AttentionType.DECODER
        self._attend(query, batch, output, causal=causal, **settings)
        for image in batch.images if layer.use_mm_prefix else ():
            settings["window_size"] = (settings["window_size"][0], -1)
            self._attend(query[image.rows], image, output[image.rows], causal=False, **settings)
        return output

    def _encode(
        self, query: Tensor, key: Tensor, value: Tensor, batch: Batch, out: Tensor
    ) -> Tensor:
        tensors = query, key, value, batch.query_starts, batch.query_starts
        settings = self._scoring | {"max_seqlen_q": batch.tokens, "max_seqlen_k": batch.tokens}
        if self.sinks is None:
            run(ops.flash_attn_varlen_func, *tensors, **settings, out=out)
            return out
        sums = torch.empty(self.num_heads, len(query), dtype=torch.float32, device="cpu")
        settings |= {"softmax_lse": sums, "s_dmask": query.new_empty(0), "return_attn_probs": True}
        run(ops.flash_attn_varlen_func, *tensors, **settings, out=out)
        # Scale the output by the share of the softmax that the attention sink does not take.
        return out.mul_(torch.sigmoid(sums.T - self.sinks)[..., None])

    def _attend(self, query: Tensor, batch: Batch | _Image, out: Tensor, **settings: Any) -> None:
        run(
            ops.paged_attention,
            query,
            kv_cache_dtype=self._kind,
            cu_seqlens_q=batch.query_starts,
            seq_lens=batch.lengths,
            block_table=batch.block_table,
            sinks=self.sinks,
            **settings,
            out=out,
        )

    def _views(self, layer: Any, pages: Tensor) -> dict[str, Any]:
        if self._pages is not pages:
            self._pages, self._parts = pages, self._split(layer, pages)
        return self._parts

    def _split(self, layer: Any, pages: Tensor) -> dict[str, Any]:
        """vLLM gives each head of a page one run of memory, `[pages, heads, tokens, content]`. We
        fill that with its keys, then its values, and for int8 the scales of each."""
        tokens, sizes = pages.shape[2], [self.head_size, layer.head_size_v]
        sizes += [_SCALE_BYTES] * 2 * (self._kind == "int8")
        parts = torch.split(pages.flatten(2), [tokens * size for size in sizes], dim=2)
        keys, values = (
            torch.unflatten(part, 2, (tokens, -1)).transpose(1, 2) for part in parts[:2]
        )
        views = {"key_cache": keys, "value_cache": values}
        if self._kind == "int8":
            k_scale, v_scale = (part.view(torch.float32).transpose(1, 2) for part in parts[2:])
            views |= {"k_scale": k_scale, "v_scale": v_scale}
        elif self._kind != "auto":
            views |= {"k_scale": layer._k_scale, "v_scale": layer._v_scale}
        return views

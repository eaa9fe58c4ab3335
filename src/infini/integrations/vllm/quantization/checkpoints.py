"""Layers that take the tensors of a quantised checkpoint.

No pattern in the configuration is matched. Each layer has its usual float weight, whose pages cost
nothing until they are written, and an empty parameter for each tensor that the scheme may have. It
keeps what the checkpoint offers those, which is still in the mapped file, and packs it at the end.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from infini.formats.packed import PackedWeight
from infini.integrations.vllm import linear
from infini.integrations.vllm.quantization import matrices, methods
from infini.loaders.checkpoint import Quantized
from infini.loaders.quantization_config import WHOLE, Scheme

_BESIDE_BYTES = {"weight_scale": 0, "weight_zero_point": 0} | dict.fromkeys(
    ("input_scale", "input_zero_point", "activation_scale")
)
_TENSORS: dict[str, dict[str, int | None]] = {
    "gptq": {"qweight": 1, "qzeros": 1, "scales": 1, "g_idx": None},
    "awq": {"qweight": 1, "qzeros": 1, "scales": 1},
    "fp8": _BESIDE_BYTES | {"weight_scale_inv": 0},
    "compressed-tensors": _BESIDE_BYTES
    | {"weight_packed": 0, "weight_shape": None, "weight_g_idx": None},
}
"""Each tensor's axis of output channels, for the models that rearrange those as they load."""


def method_for(config: Any, layer: Any, prefix: str) -> Any:
    if isinstance(layer, LinearBase):
        return _CheckpointLinear(config.scheme)
    if isinstance(layer, VocabParallelEmbedding):
        return _CheckpointEmbedding(config.scheme)
    if isinstance(layer, RoutedExperts):
        return _CheckpointExperts(layer.moe_config, config.scheme)
    return BaseKVCacheMethod(config) if isinstance(layer, Attention | MLAAttention) else None


def _parameter(data: Tensor, **attributes: Any) -> Tensor:
    parameter = torch.nn.Parameter(data, requires_grad=False)
    vars(parameter).update(attributes)
    return parameter


def _is_floats(name: str, tensor: Tensor) -> bool:
    return name == "weight" and tensor.is_floating_point() and tensor.itemsize > 1


class _Shards:
    """Collects a layer's tensors from each of the checkpoint's matrices that vLLM fuses into it."""

    def __init__(self, layer: Any, scheme: Scheme, load: Callable[..., None]) -> None:
        self._prefix, self._scheme, self._load = layer.prefix, scheme, load
        self._tensors: dict[Any, dict[str, Tensor]] = collections.defaultdict(dict)
        self._float_rows: dict[Any, int] = {}
        self._parts: list[PackedWeight] = []
        has_scalars = scheme.method == "fp8" or all(rows == WHOLE for rows, _ in scheme.tiles)
        for name, axis in _TENSORS[scheme.method].items():
            is_scalar = name in _BESIDE_BYTES and has_scalars
            facts = {"weight_loader": self.loader(name), "output_dim": None if is_scalar else axis}
            layer.register_parameter(
                name, _parameter(torch.empty(0, dtype=torch.float32, device="cpu"), **facts)
            )

    def loader(self, name: str) -> Callable[..., None]:
        def load(param: Tensor, loaded_weight: Tensor, *given: Any, **named: Any) -> None:
            shard = tuple(each for each in (*given, *named.values()) if each is not None)
            if _is_floats(name, loaded_weight):
                self._load(param, loaded_weight, *shard)
                self._float_rows[shard] = len(loaded_weight)
            else:
                self._tensors[shard][name] = loaded_weight

        return load

    def install(self, layer: Any) -> bool:
        """Returns whether the layer is quantised. Those that are tied share these shards."""
        if self._tensors:
            self._parts = matrices.pack(list(self._matrices(layer)))
            self._tensors.clear()
        if self._parts:
            linear.install(layer, self._parts)
        return bool(self._parts)

    def _matrices(self, layer: Any) -> Iterator[Quantized]:
        weight, found = layer.weight.detach(), dict[int, Quantized]()
        width = weight.shape[1]
        first = 0 if width == layer.input_size else layer.tp_rank * width
        for shard, tensors in self._tensors.items():
            name = self._prefix + "".join(f"[{each}]" for each in shard)
            shape = matrices.stored_rows(name, tensors, self._scheme), layer.input_size
            runs, columns = self._runs(len(weight), shard, shape[0]), range(first, first + width)
            parts = matrices.stored(name, tensors, self._scheme, shape, [*runs.values()], columns)
            found.update(zip(runs, parts, strict=True))
        for shard, count in self._float_rows.items():
            for row, run in self._runs(len(weight), shard, count).items():
                found[row] = matrices.rounded(self._prefix, weight[row : row + len(run)])
        row = 0
        while row in found:
            yield found[row]
            row += found.pop(row).shape[0]
        # A vocabulary is padded at its end, and so are some merged layers.
        if found or (row < len(weight) and not getattr(layer, "padding_size", 0)):
            raise matrices.error(self._prefix, f"has no weights for its row {row}")
        if row < len(weight):
            yield matrices.rounded(self._prefix, weight[row:].zero_())

    def _runs(self, rows: int, shard: Any, count: int) -> dict[int, range]:
        """Returns the runs of a shard's `count` rows that this process takes, by where they go.

        The layer's own loader shows that, when it is given the rows' numbers in their place.
        """
        probe = _parameter(torch.zeros(rows, 1, dtype=torch.int64, device="cpu"), output_dim=0)
        try:
            self._load(probe, torch.arange(1, count + 1, device="cpu")[:, None], *shard)
        except (AssertionError, RuntimeError):
            raise matrices.error(
                self._prefix, f"has no place for a matrix of {count} rows"
            ) from None
        pairs = ((row, number - 1) for row, number in enumerate(probe[:, 0].tolist()) if number)
        runs = (list(run) for _, run in itertools.groupby(pairs, lambda pair: pair[1] - pair[0]))
        return {run[0][0]: range(run[0][1], run[-1][1] + 1) for run in runs}


class _TakesShards:
    """A mixin that loads quantised shards, and passes calls on to a float layer's method."""

    _floats: Any

    def __init__(self, scheme: Scheme) -> None:
        self._scheme = scheme

    def create_weights(self, layer: Any, *sizes: Any, weight_loader: Any, **others: Any) -> None:
        self._shards = shards = _Shards(layer, self._scheme, weight_loader)
        self._floats.create_weights(layer, *sizes, weight_loader=shards.loader("weight"), **others)
        layer.weight.shards = shards

    def process_weights_after_loading(self, layer: Any) -> None:
        for name in _TENSORS[self._scheme.method]:
            delattr(layer, name)
        # A tied head has the embedding's weight.
        if not getattr(layer.weight, "shards", self._shards).install(layer):
            self._floats.process_weights_after_loading(layer)


class _CheckpointLinear(_TakesShards, LinearMethodBase):
    """The method of a linear layer from a quantised checkpoint. It does not inherit from
    `UnquantizedLinearMethod`, because vLLM's models rework the weights of those."""

    def __init__(self, scheme: Scheme) -> None:
        super().__init__(scheme)
        self._floats = UnquantizedLinearMethod()

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Any:
        return layer.cpu_linear(x, layer.weight, bias)


class _CheckpointEmbedding(_TakesShards, methods.Embedding):
    _floats = methods.Embedding()


class _CheckpointExperts(methods.Experts):
    def __init__(self, moe: Any, scheme: Scheme) -> None:
        super().__init__(moe)
        self._scheme = scheme
        self._tensors: dict[tuple[int, str], dict[str, Tensor]] = collections.defaultdict(dict)
        self._in_floats: set[tuple[int, str]] = set()
        self._names = [*itertools.product(("w13", "w2"), _TENSORS[scheme.method])]

    def create_weights(self, layer: Any, *sizes: Any, **others: Any) -> None:
        super().create_weights(layer, *sizes, **others)
        for name in methods.EXPERT_WEIGHTS:
            getattr(layer, name).weight_loader = functools.partial(self._load, layer, "weight")
        for stage, name in self._names:
            facts: dict[str, Any] = {"weight_loader": functools.partial(self._load, layer, name)}
            if name == "weight_scale_inv":  # vLLM then transposes it wherever it does the codes.
                facts["quant_method"] = "block"
            layer.register_parameter(
                f"{stage}_{name}", _parameter(torch.empty(0, device="cpu"), **facts)
            )

    def _load(
        self,
        layer: Any,
        name: str,
        param: Tensor,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool:
        """The arguments from `param` on are those of the layer's own loader."""
        expert = expert_id if layer.expert_map is None else int(layer.expert_map[expert_id])
        if expert < 0:
            return False
        is_floats, has_all = _is_floats(name, loaded_weight), loaded_weight.ndim == 3
        if is_floats:
            layer.weight_loader(param, loaded_weight, weight_name, shard_id, expert_id)
        for number, tensor in enumerate(loaded_weight) if has_all else [(expert, loaded_weight)]:
            if is_floats:
                self._in_floats.add((number, shard_id))
            else:
                self._tensors[number, shard_id][name] = tensor
        return True

    def process_weights_after_loading(self, layer: Any) -> None:
        for stage, name in self._names:
            delattr(layer, f"{stage}_{name}")
        if not self._tensors:
            super().process_weights_after_loading(layer)
            return
        experts = range(self.moe.num_local_experts)
        stages = ("w1", "w3") if self.moe.is_act_and_mul else ("w1",), ("w2",)
        found = ([[self._matrix(layer, n, x) for x in stage] for n in experts] for stage in stages)
        self.install(layer, *found)

    def _matrix(self, layer: Any, expert: int, shard: str) -> Quantized:
        name, (hidden, inner) = f"{layer.layer_name}[{expert}].{shard}", layer.w2_weight.shape[1:]
        if tensors := self._tensors.pop((expert, shard), None):
            own = range(self.moe.tp_rank * inner, (self.moe.tp_rank + 1) * inner)
            step = -1 if shard == "w2" else 1
            rows, columns = (own, range(hidden))[::step]
            height, width = (inner * self.moe.tp_size, hidden)[::step]
            return matrices.stored(name, tensors, self._scheme, (height, width), [rows], columns)[0]
        if (expert, shard) not in self._in_floats:
            raise matrices.error(name, "is missing")
        if shard == "w2":
            return matrices.rounded(name, layer.w2_weight[expert])
        return matrices.rounded(name, layer.w13_weight[expert].split(inner)[shard == "w3"])

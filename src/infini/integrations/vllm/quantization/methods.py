"""What the layers do with quantised weights, wherever those came from."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from infini.integrations.vllm import linear, moe
from infini.integrations.vllm.quantization import matrices
from infini.loaders.checkpoint import Quantized

EXPERT_WEIGHTS = ("w13_weight", "w2_weight")
ByExpert = Sequence[Sequence[Quantized]]


class Embedding(UnquantizedEmbeddingMethod):
    def embedding(self, layer: Any, ids: Tensor) -> Tensor:
        if not hasattr(layer, "packed"):
            return torch.nn.functional.embedding(ids, layer.weight)
        # Any other part is the padding of the vocabulary.
        return linear.look_up(layer.packed[0], ids, layer.params_dtype)


class Experts(moe.FloatExperts):
    def install(self, layer: Any, *stages: ByExpert) -> None:
        """Takes each expert's matrices for the first product, and for the second."""
        shapes = [getattr(layer, name).flatten(0, 1).shape for name in EXPERT_WEIGHTS]
        fused = [matrices.fuse([x for expert in stage for x in expert]) for stage in stages]
        self._separate = None
        if all(
            x[0].shape == due and x[0].order is None for x, due in zip(fused, shapes, strict=True)
        ):
            weights = [matrices.pack(each)[0] for each in fused]
        else:  # The experts differ in their formats, or in their orders of columns.
            self._separate = [[matrices.pack(expert) for expert in stage] for stage in stages]
            weights = [stage[0][0] for stage in self._separate]
        self.adopt(layer, *weights)
        self._is_fused = self._is_fused and not self._separate
        for name, weight in zip(EXPERT_WEIGHTS, weights, strict=True):
            stand_in = None if self._separate else linear.stand_in(weight, layer.params_dtype)
            setattr(layer, name, stand_in)

    def _product(self, stage: int, expert: int, x: Tensor) -> Tensor:
        if not self._separate:
            return super()._product(stage, expert, x)
        bias = None if (biases := self._biases[stage]) is None else biases[expert]
        return linear.multiply_parts(self._separate[stage][expert], x, bias)

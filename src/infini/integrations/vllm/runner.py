"""vLLM's CPU model runner, with our sampler and with recorded decoding steps."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import torch
from vllm.forward_context import get_forward_context
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner

from infini.integrations.vllm import attention, layers, rotation, sampler, states, steps
from infini.integrations.vllm.platform import LOGGER
from infini.integrations.vllm.quantization import on_load

_EAGER_STEPS = 2
"""A batch size is recorded once it has run this often, since many come up only in passing."""


class ModelRunner(StandaloneCPUModelRunner):
    def load_model(self, *arguments: Any, **keywords: Any) -> None:
        super().load_model(*arguments, **keywords)
        on_load.pack_embeddings(self.model, self.model_config)
        layers.replace_torch_modules(self.model)
        rotation.replace_rotations(self.model)
        sampler.adopt(self.sampler)
        self._steps = _RecordedSteps(self.model.forward)

    def initialize_kv_cache(self, *arguments: Any, **keywords: Any) -> None:
        super().initialize_kv_cache(*arguments, **keywords)
        self._steps.clear()
        if self._may_record():
            self.model.forward = self._steps

    def reload_weights(self, *arguments: Any, **keywords: Any) -> None:
        raise NotImplementedError(
            "infini-ops cannot reload weights, since it has packed them; start a new engine"
        )

    def sample_tokens(self, *arguments: Any, **keywords: Any) -> Any:
        """vLLM would trace its log-probabilities for each kind of shape, and fail at the ninth."""
        with torch.compiler.set_stance("force_eager"):
            return super().sample_tokens(*arguments, **keywords)

    def _may_record(self) -> bool:
        """Whether all that changes between decoding steps lies in the runner's own buffers."""
        backends = {group.backend for groups in self.attn_groups for group in groups}
        return backends <= {attention.Backend, states.Backend} and not (
            self.model_config.enforce_eager
            or self.is_pooling_model
            or self.lora_config
            or self.dp_size > 1
            or self.vllm_config.kv_transfer_config
        )


class _RecordedSteps:
    """Stands for the model's `forward`, and replays the steps that have one token a sequence."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        functools.update_wrapper(self, forward, updated=())
        self._forward = forward
        self._can_record = True
        self.clear()

    def clear(self) -> None:
        self._arena = steps.Arena()
        self._recorded: dict[object, steps.Step] = {}
        self._counts = collections.Counter[object]()

    def __call__(self, **inputs: Any) -> Any:
        key = _key(inputs) if self._can_record else None
        if key is None:
            return self._forward(**inputs)
        if step := self._recorded.get(key):
            return step.replay()
        self._counts[key] += 1
        if self._counts[key] <= _EAGER_STEPS:
            return self._forward(**inputs)
        with torch.compiler.set_stance("force_eager"):
            step = steps.Step(functools.partial(self._forward, **inputs), self._arena)
        if step.obstacle:
            LOGGER.info("Decoding steps are not recorded, as the model calls %s.", step.obstacle)
            self._can_record = False
        else:
            if not self._recorded:
                LOGGER.info("Decoding steps are recorded and replayed.")
            self._recorded[key] = step
        return step.result


def _key(inputs: dict[str, Any]) -> object:
    """Returns what a recording of this step would fix, or `None` if it is not to be recorded."""
    by_layer = get_forward_context().attn_metadata
    if not by_layer or not (batch := next(iter(by_layer.values()))).is_decoding:
        return None
    key: list[object] = [batch.tokens]
    for value in inputs.values():
        for each in value.tensors.values() if hasattr(value, "tensors") else (value,):
            if not (each is None or isinstance(each, torch.Tensor)):
                return None
            key.append(each if each is None else (each.data_ptr(), each.shape))
    return tuple(key)

"""What `--quantization` and a checkpoint's `quantization_config` can name.

The server's front end imports this too, so the layers' code is imported when a model is built.
"""

from typing import Any

import torch
from vllm.model_executor.layers.quantization import QuantizationConfig, register_quantization_config

from infini.formats.mixtures import MIXTURES


class _Config(QuantizationConfig):
    name: str

    def get_name(self) -> str:
        return self.name

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []


class OnLoad(_Config):
    """Rounds a checkpoint of floats."""

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "OnLoad":
        raise ValueError(f"--quantization {cls.name} needs a model of floats, got {config!r:.80}")

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from infini.integrations.vllm.quantization import on_load

        return on_load.method_for(self, layer, prefix)

    def __reduce__(self) -> tuple[Any, ...]:
        return _on_load, (self.name,), vars(self)


_ON_LOAD = {name: type("OnLoad", (OnLoad,), {"name": name}) for name in MIXTURES}
"""vLLM makes a configuration from its class alone."""


def _on_load(name: str) -> Any:
    return _ON_LOAD[name]()


def register() -> None:
    for name, config in _ON_LOAD.items():
        register_quantization_config(name)(config)

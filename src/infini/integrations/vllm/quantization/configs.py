"""What `--quantization` and a checkpoint's `quantization_config` can name.

The server's front end imports this too, so the layers' code is imported when a model is built.
"""

from typing import Any

import torch
from vllm.model_executor.layers.quantization import QuantizationConfig, register_quantization_config
from vllm.model_executor.layers.quantization.online.base import OnlineQuantizationConfig
from vllm.model_executor.layers.quantization.utils import quant_utils

from infini.formats.mixtures import MIXTURES
from infini.integrations.vllm.quantization import matrices
from infini.loaders.quantization_config import WHOLE

_CHECKPOINTS = ("gptq", "awq", "compressed-tensors", "fp8")
_FLOAT8 = ("fp8", "fp8_per_tensor", "fp8_per_channel", "fp8_per_block")
_FLOAT8_TILES = {
    quant_utils.kFp8StaticTensorSym: (WHOLE, WHOLE),
    quant_utils.kFp8StaticChannelSym: (1, WHOLE),
    quant_utils.kFp8Static128BlockSym: (128, 128),
}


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


class _OnLoad(_Config):
    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        raise ValueError(f"--quantization {cls.name} needs a model of floats, got {config!r:.80}")

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from infini.integrations.vllm.quantization import on_load

        return on_load.method_for(self, layer, prefix)


# vLLM makes a configuration from its class alone, and pickles it for its workers.
class Q8(_OnLoad):
    name = "q8_0"


class Q4(_OnLoad):
    name = "q4_0"


class Q4K(_OnLoad):
    name = "q4_k"


class Float8(_OnLoad, OnlineQuantizationConfig):
    """For these names, vLLM passes over any class that is not a subclass of its own."""

    name = "fp8_per_tensor"

    def __init__(self, args: Any) -> None:
        super().__init__(args)
        keys = {spec and spec.weight for spec in (args.linear, args.moe)}
        if len(keys) > 1 or not keys <= _FLOAT8_TILES.keys() or args.ignore or args.targets:
            raise ValueError("infini-ops takes no --quantization-config")
        self.tile = _FLOAT8_TILES[keys.pop()]


class Checkpoint(_Config):
    """Reads the checkpoints that `infini.LLM` reads.

    vLLM's own classes for these refuse act-order, some widths and float32, and they round the
    shards of an FP8 layer again, to one scale. So this takes their place, and not their kernels'.
    """

    name = "infini"

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        self.scheme = matrices.scheme_of(settings)
        self.kv_cache_scheme = cache = settings.get("kv_cache_scheme")
        """If the checkpoint has a KV cache scheme, vLLM's cache defaults to float8."""
        due = {"type": "float", "num_bits": 8, "strategy": "tensor"}
        if cache and not due.items() <= cache.items():
            raise ValueError(f"the model's 'kv_cache_scheme' needs {due}, got {cache!r:.200}")

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Checkpoint":
        return cls(config | {"quant_method": config["quant_method"].replace("_", "-")})

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str:
        method = hf_quant_cfg["quant_method"]
        if method not in _CHECKPOINTS:
            known = ", ".join(_CHECKPOINTS)
            raise ValueError(f"the model's 'quant_method' needs one of {known}, got {method!r:.80}")
        if user_quant not in (None, cls.name, method, f"auto_{method}", f"{method}_marlin"):
            problem = f"the model is already quantised, with {method}"
            raise ValueError(f"{problem}; --quantization {user_quant} needs float weights")
        return cls.name

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from infini.integrations.vllm.quantization import checkpoints

        return checkpoints.method_for(self, layer, prefix)

    @staticmethod
    def get_cache_scale_mapper() -> Any:
        from vllm.model_executor.layers.quantization.fp8 import Fp8Config

        return Fp8Config.get_cache_scale_mapper()

    @staticmethod
    def get_checkpoint_weight_mapper() -> Any:
        """Returns an empty mapper, because vLLM's own drops the order of the columns."""
        from vllm.model_executor.models.utils import WeightsMapper

        return WeightsMapper()


_CONFIGS = {each.name: each for each in (Q8, Q4, Q4K, Checkpoint)} | dict.fromkeys(_FLOAT8, Float8)


def register() -> None:
    for name, config in _CONFIGS.items():
        register_quantization_config(name)(config)


def verify(name: str) -> None:
    """vLLM's other methods need kernels that its wheel lacks."""
    if name not in _CONFIGS:
        known = ", ".join((*MIXTURES, *_FLOAT8))
        raise ValueError(f"--quantization needs one of {known} for a model of floats, got {name!r}")

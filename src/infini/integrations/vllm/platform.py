"""The platform, through which vLLM finds every other part of the plugin."""

import os
from typing import Any

import psutil
from vllm.logger import init_logger
from vllm.platforms import Platform
from vllm.platforms.cpu import CpuPlatform

from infini.integrations.vllm import patches, refusals

LOGGER = init_logger("vllm.infini")
_FIT_TO_CACHE = -1
"""vLLM's value for `--max-model-len auto`."""


class InfiniPlatform(CpuPlatform):
    """vLLM is still being imported when it loads this, so methods import what they need."""

    simple_compile_backend = "eager"  # Inductor would need a C++ compiler.

    def __init__(self) -> None:
        patches.drop_misleading_messages()
        patches.hide_triton()

    @classmethod
    def import_kernels(cls) -> None:
        from infini.integrations.vllm import kernels  # noqa: F401

        patches.leave_cores_to_workers()

    @classmethod
    def import_ir_kernels(cls) -> None:
        from infini.integrations.vllm import layers  # noqa: F401

    @classmethod
    def get_default_ir_op_priority(cls, vllm_config: Any) -> Any:
        from vllm.config.kernel import IrOpPriorityConfig

        ours = ["infini", "native"]
        return IrOpPriorityConfig.with_default(["native"], rms_norm=ours, fused_add_rms_norm=ours)

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        from infini.integrations.vllm.quantization import configs

        configs.register()
        # DeepSeek's latent attention then runs as ordinary attention, with a larger cache.
        os.environ["VLLM_MLA_DISABLE"] = "1"

    @classmethod
    def verify_quantization(cls, quant: str) -> None:
        from infini.integrations.vllm.quantization import configs

        configs.verify(quant)

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: Any) -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        # Recorded steps take the place of both compilation and graphs.
        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        """Checks and adjusts vLLM's configuration. `CpuPlatform`'s method is not called, because it
        requires Triton and sets up libraries that we do not use."""
        parallel, model = vllm_config.parallel_config, vllm_config.model_config
        if model is not None:
            refusals.check_model(model)
            if refusals.is_recurrent(model):
                _keep_states_in_float32(vllm_config.cache_config, model)
            vllm_config.scheduler_config.disable_chunked_mm_input |= model.is_mm_prefix_lm
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "infini.integrations.vllm.worker.Worker"
        parallel.disable_custom_all_reduce = True
        # If this is left unset, vLLM decides by where the GPUs are.
        parallel.numa_bind = bool(parallel.numa_bind)
        # A replica's own configuration no longer tells of the others on its machine.
        machine = {"replicas": max(parallel.data_parallel_size_local, 1), "nodes": _nodes(parallel)}
        vllm_config.additional_config = {"infini": machine} | vllm_config.additional_config
        # Scheduling ahead would take a core from the kernels.
        vllm_config.scheduler_config.async_scheduling = False
        vllm_config.profiler_config.torch_profiler_dump_cuda_time_total = False
        if gibibytes := os.environ.get("VLLM_CPU_KVCACHE_SPACE"):
            if not gibibytes.isdecimal() or not int(gibibytes):
                rule = "a whole number of GiB, from 1"
                raise ValueError(f"VLLM_CPU_KVCACHE_SPACE needs {rule}, got {gibibytes!r:.80}")
            vllm_config.cache_config.kv_cache_memory_bytes = int(gibibytes) << 30
        if model is not None and model.original_max_model_len is None:
            model.original_max_model_len = _FIT_TO_CACHE
        os.environ["VLLM_DISABLE_SHARED_EXPERTS_STREAM"] = "1"

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        refusals.check_request(params)

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: Any) -> None:
        """Keeps vLLM's usual page size, on which our attention is as fast as on `CpuPlatform`'s
        larger one."""
        Platform.update_block_size_for_backend.__func__(cls, vllm_config)

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        from infini.integrations.vllm import attention

        return attention.backend_name(attn_selector_config)

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "infini.integrations.vllm.communicator.Communicator"

    @classmethod
    def get_current_memory_usage(cls, device: Any = None) -> int:
        """Returns this process's resident bytes. `CpuPlatform` counts the whole machine's."""
        return int(psutil.Process().memory_info().rss)

    @classmethod
    def opaque_attention_op(cls) -> bool:
        return False  # A recording can then take in the calls that attention makes.

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True


def _keep_states_in_float32(cache: Any, model: Any) -> None:
    refusals.check_states(cache, model)
    if cache.mamba_ssm_cache_dtype not in ("auto", "float32"):
        LOGGER.warning("Recurrent states are kept in float32, not %s.", cache.mamba_ssm_cache_dtype)
    cache.mamba_ssm_cache_dtype = "float32"


def _nodes(parallel: Any) -> list[int] | None:
    """The NUMA nodes that the user has chosen, which are vLLM's devices on a CPU."""
    text = os.environ.get("CPU_VISIBLE_MEMORY_NODES")
    if parallel.assigned_physical_gpu_ids or not text:
        return parallel.assigned_physical_gpu_ids  # type: ignore[no-any-return]
    if not all(node.strip().isdecimal() for node in text.split(",")):
        raise ValueError(f"CPU_VISIBLE_MEMORY_NODES needs a list such as 0,1, got {text!r:.80}")
    return list(map(int, text.split(",")))

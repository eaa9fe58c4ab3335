"""The worker: a process's device, its model runner and the size of its KV cache."""

from typing import Any

import psutil
import torch
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu_worker import init_worker_distributed_environment

from infini.core import memory
from infini.integrations.vllm import layers, patches  # noqa: F401
from infini.integrations.vllm.platform import LOGGER, InfiniPlatform
from infini.integrations.vllm.runner import ModelRunner

_LARGEST_DEFAULT_CACHE = 4 << 30


class Worker(CPUWorker):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        patches.apply()
        super().__init__(*arguments, **keywords)

    def init_device(self) -> None:
        """`CPUWorker`'s asks for libraries that we do not use, and names its own runner."""
        self.device = torch.device("cpu")
        init_worker_distributed_environment(
            self.vllm_config,
            self.rank,
            self.distributed_init_method,
            self.local_rank,
            InfiniPlatform.dist_backend,
        )
        set_random_seed(self.model_config.seed)
        self.model_runner = ModelRunner(self.vllm_config, self.device)

    def load_model(self, *arguments: Any, **keywords: Any) -> None:
        """vLLM's ends by leaving torch one thread, as suits a GPU's host."""
        threads = torch.get_num_threads()
        super().load_model(*arguments, **keywords)
        torch.set_num_threads(threads)

    def determine_available_memory(self) -> int:
        """Returns the bytes of the KV cache. vLLM's default is nearly all of the machine's."""
        cache = self.cache_config
        if cache.kv_cache_memory_bytes is not None or cache.gpu_memory_utilization is not None:
            return int(super().determine_available_memory())
        free = min(psutil.virtual_memory().available, memory.total() - self._resident_bytes())
        size = min(free // 4, _LARGEST_DEFAULT_CACHE) // self.parallel_config.local_world_size
        LOGGER.info("The KV cache takes %.2f GiB; --kv-cache-memory-bytes sets that.", size / 2**30)
        return int(size)

    def _resident_bytes(self) -> int:
        """Estimates what this machine's workers hold together."""
        return int(psutil.Process().memory_info().rss * self.parallel_config.local_world_size)

"""The worker: a process's cores, its model runner and the size of its KV cache."""

import contextlib
import multiprocessing
import os
from typing import Any

import psutil
import torch
from vllm import envs
from vllm.utils import cpu_resource_utils
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu_worker import init_worker_distributed_environment

from infini.core import memory
from infini.integrations.vllm import layers, patches, recurrent, resources  # noqa: F401
from infini.integrations.vllm.platform import LOGGER, InfiniPlatform
from infini.integrations.vllm.quantization import configs
from infini.integrations.vllm.runner import ModelRunner
from infini.runtime import threads


class Worker(CPUWorker):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        """Skips `CPUWorker.__init__`, which insists on a NUMA node for each worker and binds memory
        to it. Binding is not needed, since Linux puts a page on the node of the thread that first
        writes it."""
        patches.apply()
        configs.register()  # A draft model's is looked up in this process.
        super(CPUWorker, self).__init__(*arguments, **keywords)
        self._machine = self.vllm_config.additional_config["infini"]
        self._local_workers = self._machine["replicas"] * self.parallel_config.local_world_size

    def init_device(self) -> None:
        """Replaces `CPUWorker`'s method, which asks for libraries that we do not use, and creates
        vLLM's own runner."""
        self.device = torch.device("cpu")
        self._take_cores()
        init_worker_distributed_environment(
            self.vllm_config,
            self.rank,
            self.distributed_init_method,
            self.local_rank,
            InfiniPlatform.dist_backend,
        )
        set_random_seed(self.model_config.seed)
        self.model_runner = ModelRunner(self.vllm_config, self.device)

    def _take_cores(self) -> None:
        """A lone worker with no setting is left as it is, since it may be the user's process."""
        binding, nodes = envs.VLLM_CPU_OMP_THREADS_BIND or "auto", self._machine["nodes"]
        if self._local_workers > 1 or nodes or binding not in ("auto", "nobind"):
            parallel = self.parallel_config
            replica = (parallel.data_parallel_rank_local or 0) % self._machine["replicas"]
            worker = replica * parallel.local_world_size + self.local_rank
            share = resources.share_of(
                worker, self._local_workers, _allowed_cpus(nodes), binding, threads.allowed_cpus()
            )
            for thread in psutil.Process().threads():
                with contextlib.suppress(ProcessLookupError):  # The thread has ended since.
                    os.sched_setaffinity(thread.id, share.cpus)
            if not os.environ.get("OMP_NUM_THREADS"):
                torch.set_num_threads(share.threads)
            threads.reconsider()
        cpus = ",".join(map(str, sorted(os.sched_getaffinity(0))))
        LOGGER.info("infini-ops runs %d thread(s) on CPUs %s.", threads.get_num_threads(), cpus)

    def load_model(self, *arguments: Any, **keywords: Any) -> None:
        """Restores torch's thread count, which vLLM's method sets to 1, as suits a GPU's host."""
        count = torch.get_num_threads()
        super().load_model(*arguments, **keywords)
        torch.set_num_threads(count)

    def compile_or_warm_up_model(self) -> Any:
        """A long step allocates tensors so large that malloc would map each anew. The weights and
        the cache are in place by now, so what it keeps is one step's activations."""
        if multiprocessing.parent_process():  # Otherwise this is the user's own process.
            memory.keep_freed_memory()
        return super().compile_or_warm_up_model()

    def determine_available_memory(self) -> int:
        """Returns the bytes of the KV cache. vLLM's default is nearly all of the machine's."""
        cache, held = self.cache_config, InfiniPlatform.get_current_memory_usage()
        now = resources.Memory(memory.total(), psutil.virtual_memory().available, held)
        size = resources.cache_bytes(
            now, self._local_workers, cache.kv_cache_memory_bytes, cache.gpu_memory_utilization
        )
        LOGGER.info("The KV cache takes %.2f GiB; --kv-cache-memory-bytes sets that.", size / 2**30)
        return size


def _allowed_cpus(nodes: list[int] | None) -> list[resources.Cpu]:
    every = cpu_resource_utils.get_allowed_cpu_list()
    cpus = [resources.Cpu(cpu.numa_node, cpu.physical_core, cpu.id) for cpu in every]
    present = {cpu.node for cpu in cpus}
    if not present.issuperset(nodes or ()):
        raise ValueError(
            "--device-ids or CPU_VISIBLE_MEMORY_NODES needs NUMA nodes that this process may use, "
            f"which are {sorted(present)}, got {nodes}"
        )
    return [cpu for cpu in cpus if cpu.node in (nodes or present)]

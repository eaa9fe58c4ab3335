"""Every change that the plugin makes to vLLM where that has no extension point.

Some are made while vLLM is still being imported, so each function imports what it needs.
"""

import contextlib
import importlib
import logging
import re
from typing import Any

_UNTRUE_HERE = {
    "vllm.config.compilation": ("Enabled custom fusions",),
    "vllm.config.vllm": ("Inductor compilation was disabled by user settings",),
    "vllm.distributed.device_communicators.cpu_communicator": ("CPU SHM communicator disabled",),
    "vllm.triton_utils.importing": ("Triton not installed",),
    "vllm.utils.torch_utils": ("Reducing Torch threads", "OMP_NUM_THREADS=%s is set"),
}
"""The beginnings of messages that our own choices cause, by their loggers."""


def _is_true(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith(_UNTRUE_HERE[record.name])


def drop_misleading_messages() -> None:
    for name in _UNTRUE_HERE:
        logging.getLogger(name).addFilter(_is_true)


def hide_triton() -> None:
    """Where vLLM finds a GPU, or an empty `CUDA_VISIBLE_DEVICES`, it gives CPU tensors to Triton.

    Its module asks for the platform just before it looks for Triton. So that module is half
    imported now, or else importing it makes a second platform, for which it is.
    """
    module: Any = importlib.import_module("vllm.triton_utils.importing")
    module.find_spec = lambda name: None


def leave_cores_to_workers() -> None:
    """vLLM's executor insists on a NUMA node for each worker, and keeps a core of each idle."""
    from vllm.utils.ompmultiprocessing import OMPProcessManager

    OMPProcessManager.__init__ = lambda self, config: None
    OMPProcessManager.configure_omp_envs = lambda self, rank, local_rank: contextlib.nullcontext()


def apply() -> None:
    """Makes the changes that only a worker needs."""
    from vllm.model_executor.layers import utils, vocab_parallel_embedding
    from vllm.model_executor.layers.fused_moe.router import router_factory
    from vllm.model_executor.layers.rotary_embedding.fope import FourierRotaryEmbedding

    from infini.integrations.vllm import linear, moe

    # Every unquantised linear layer and output head gets its product from this function, which
    # knows only the kernels of vLLM's CPU build. Out-of-tree layers are matched by their exact
    # class, and would miss the many subclasses that models define.
    for module in (utils, vocab_parallel_embedding):
        module.dispatch_cpu_unquantized_gemm = linear.pack_floats
    # A platform cannot choose the router of a mixture of experts.
    router_factory.CPURouter = moe.Router
    # It inherits a call of the plain rotary kernel, which would misread its table.
    FourierRotaryEmbedding.forward_cpu = FourierRotaryEmbedding.forward_native
    # A layer's parameters take codes of any dtype, and vLLM would warn of each.
    logging.getLogger("vllm.model_executor.models.utils").addFilter(_is_not_about_codes)


def _is_not_about_codes(record: logging.LogRecord) -> bool:
    return not re.match(
        r"Attempted to load .* dtype torch.(int|float8).* into", record.getMessage()
    )

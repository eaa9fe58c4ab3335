"""The patches that every process needs while vLLM is still being imported. See `patches.py`."""

import contextlib
import importlib
import logging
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

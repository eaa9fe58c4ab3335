"""Plans calls for GPUs that are not here, and compiles their kernels with Triton's own launcher."""

import contextlib
import importlib.util
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

from infini import conformance
from infini.backends import triton as backend
from infini.core import dtypes, platforms
from infini.core.contract import CONTRACTS
from infini.dispatch.call import Call, Verifier
from infini.samples.generators import InputGenerator
from tests.support.operators import TESTED, forget_plans


class Target(NamedTuple):
    platform: str
    backend: str
    architecture: int | str
    warp_size: int
    shared_memory: int
    processors: int


TARGETS = {
    "sm_80": Target("nvidia", "cuda", 80, 32, 163 << 10, 108),
    "sm_90": Target("nvidia", "cuda", 90, 32, 227 << 10, 132),
    "gfx942": Target("amd", "hip", "gfx942", 64, 64 << 10, 304),
}
"""Every kernel is compiled for these: an A100, an H100 and an MI300X."""
ALL_TARGETS = {**TARGETS, "sm_89": Target("nvidia", "cuda", 89, 32, 99 << 10, 58)}
"""With an L4, for kernels whose tiles follow the device."""
BY_THE_VENDOR = ("convolution", "gemm", "linear", "matmul")
"""Their planners call torch, and launch kernels only to convert or copy."""


class Driver:
    """Stands in for a GPU's. It loads what fits the target, and hands launches to `on_launch`."""

    def __init__(self, name, on_launch=None):
        self._name, self._target = name, ALL_TARGETS[name]
        self.launcher_cls = lambda source, metadata: on_launch
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {
                "max_shared_mem": self._target.shared_memory,
                "multiprocessor_count": self._target.processors,
            },
            load_binary=lambda *_: (None, None, 0, 0, 1024),
        )

    def get_current_device(self):
        return self._name  # Triton keeps its kernels by device.

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget(*self._target[1:4])


def driving(driver):
    import triton

    return mock.patch.object(triton.runtime.driver, "_active", driver)


def planner_name(name):
    """The operator whose Triton planner serves this one, if there is one."""
    contract = CONTRACTS[name]
    while contract is not None and contract.name not in backend._planners():
        contract = contract.target
    return contract and contract.name


def served_operators():
    has_triton = importlib.util.find_spec("triton")
    return [name for name in TESTED if has_triton and planner_name(name)]


def launches(name, arguments, platform="nvidia"):
    """What a call would launch on that platform. The arrays are never read."""
    contract = CONTRACTS[name]
    pending = conformance.bound(contract, arguments).pending
    if pending:
        arguments = conformance.with_outputs(
            contract, arguments, InputGenerator(dtypes.float32, name)
        )
    call = conformance.bound(contract, arguments)
    call.platform = platforms.PLATFORMS[platform]
    while call.contract.name != planner_name(name):
        call = call.redirected()
    return backend._planners()[call.contract.name].program(call).launches


def launches_on(name, arguments, target):
    """What a call would launch on that GPU, whose own limits come before its platform's."""
    with driving(Driver(target)):
        return launches(name, arguments, ALL_TARGETS[target].platform)


def compile_launch(launch, target, aligned=None):
    """Triton's compiled kernel, with `asm` and `metadata`."""
    with driving(Driver(target)):
        compiled = launch.compile(aligned)
    assert compiled.asm["cubin" if ALL_TARGETS[target].backend == "cuda" else "hsaco"]
    assert compiled.metadata.shared <= ALL_TARGETS[target].shared_memory
    return compiled


def compile_call(name, arguments, target):
    planned = launches_on(name, arguments, target)
    assert planned
    return [compile_launch(launch, target) for launch in planned]


@contextlib.contextmanager
def contents_unchecked():
    """Lets bad indices reach the interpreted kernels, as they do on an accelerator."""
    forget_plans()
    try:
        with mock.patch.object(Call, "verifier", lambda call: Verifier(call.name, [])):
            yield
    finally:
        forget_plans()

"""Asks a DLPack producer for its capsule, and tells it the stream on which the data is needed."""

import contextlib
import numbers
import sys
from typing import Any

from infini.core import platforms
from infini.runtime import _launcher
from infini.runtime.forking import delays_fork

DEVICES = {1: "cpu", 2: "cuda", 3: "cpu", 10: "cuda", 11: "cpu", 13: "cuda", 14: "xpu"}
"""torch's name for each DLPack device type. Pinned memory counts as CPU memory."""
ALREADY_TOLD = object()
"""Passed as the stream when a call reads a producer a second time, having already told it one."""
_ROCM = 10
_CUDA_LEGACY_STREAM, _NO_ORDER = 1, -1
_find_platform = delays_fork(platforms.find)


def export(producer: Any, stream: object) -> object:
    """Returns the producer's DLPack capsule. The producer makes `stream` wait for its pending work.

    `stream` is the call's argument of that name, which has not been checked yet.
    """
    if hasattr(producer, "__dlpack_device__"):
        capsule, (device_type, number) = None, producer.__dlpack_device__()
    else:
        capsule = _capsule(producer)
        _, device_type, number, *_ = _launcher.read_capsule(capsule)
    # The standard defines stream values only for CUDA and ROCm.
    if DEVICES.get(device_type) != "cuda" or not _find_platform("cuda"):
        return capsule or _capsule(producer)
    if stream is ALREADY_TOLD and not is_jax(producer):
        return _unordered(producer)
    cuda = sys.modules["torch"].cuda
    handle = current = cuda.current_stream(number).cuda_stream
    if isinstance(stream, numbers.Integral) and int(stream) >= 0:
        handle = int(stream)
    # On ROCm the handles 1 and 2 may not be passed. Handle 1 is the default stream and handle 2
    # waits for that stream, so both are passed as the default.
    default = 0 if device_type == _ROCM else _CUDA_LEGACY_STREAM
    is_default = handle <= (2 if device_type == _ROCM else 1)
    # Each device has its own default stream, and a producer uses that of the current device.
    with contextlib.nullcontext() if cuda.current_device() == number else cuda.device(number):
        # Waiting for work outside a graph would invalidate the graph's capture.
        if not is_default and _is_capturing(cuda, number, None if handle == current else handle):
            return _unordered(producer)
        try:
            return _capsule(producer, stream=default if is_default else handle)
        except (TypeError, RuntimeError):
            # Some producers accept no stream. The standard then has them assume the default one.
            capsule = _capsule(producer)
        if not is_default:
            cuda.ExternalStream(handle, number).wait_stream(cuda.default_stream(number))
        return capsule


def is_jax(producer: object) -> bool:
    return isinstance(producer, getattr(sys.modules.get("jax"), "Array", ()))


def _is_capturing(cuda: Any, number: int, handle: int | None) -> bool:
    """Whether the stream is capturing a graph. A `handle` of `None` means the current stream.

    torch can query only the current stream, so any other is made current first.
    """
    with cuda.stream(cuda.ExternalStream(handle, number)) if handle else contextlib.nullcontext():
        return bool(cuda.is_current_stream_capturing())


def _unordered(producer: Any) -> object:
    if not is_jax(producer):  # JAX would pass -1 to its runtime as if it were a stream's handle.
        with contextlib.suppress(TypeError, RuntimeError):
            return _capsule(producer, stream=_NO_ORDER)
    return _capsule(producer)


def _capsule(producer: Any, **options: int) -> object:
    try:
        return producer.__dlpack__(max_version=(1, 0), **options)
    except TypeError:
        return producer.__dlpack__(**options)

"""Asks a DLPack producer for its capsule, and tells it the stream on which the data is needed."""

import contextlib
import numbers
import sys
from typing import Any

from infini.core import platforms
from infini.runtime import _launcher
from infini.runtime.forking import delays_fork

DEVICES = {1: "cpu", 2: "cuda", 3: "cpu", 10: "cuda", 11: "cpu", 13: "cuda", 14: "xpu"}
"""torch's name for each of DLPack's types of device. Pinned memory counts as the host's."""
ALREADY_TOLD = object()
"""In place of a stream, for a call that reads a producer a second time."""
_ROCM = 10
_CUDA_LEGACY_STREAM, _NO_ORDER = 1, -1
_find_platform = delays_fork(platforms.find)


def export(producer: Any, stream: object) -> object:
    """The producer makes the stream wait for its own work on the data.

    `stream` is the call's argument of that name, which nothing has checked yet.
    """
    if hasattr(producer, "__dlpack_device__"):
        capsule, (device_type, number) = None, producer.__dlpack_device__()
    else:
        capsule = _capsule(producer)
        _, device_type, number, *_ = _launcher.read_capsule(capsule)
    # The standard gives streams a form only on CUDA and ROCm.
    if DEVICES.get(device_type) != "cuda" or not _find_platform("cuda"):
        return capsule or _capsule(producer)
    if stream is ALREADY_TOLD and not is_jax(producer):
        return _unordered(producer)
    cuda = sys.modules["torch"].cuda
    handle = current = cuda.current_stream(number).cuda_stream
    if isinstance(stream, numbers.Integral) and int(stream) >= 0:
        handle = int(stream)
    # ROCm's 1 and 2 may not be passed. The one is its default stream, and the other waits for that.
    default = 0 if device_type == _ROCM else _CUDA_LEGACY_STREAM
    is_default = handle <= (2 if device_type == _ROCM else 1)
    # Each device has a default stream of its own, and a producer takes the current device's.
    with contextlib.nullcontext() if cuda.current_device() == number else cuda.device(number):
        # To wait for work outside a graph would spoil its capture.
        if not is_default and _is_capturing(cuda, number, None if handle == current else handle):
            return _unordered(producer)
        try:
            return _capsule(producer, stream=default if is_default else handle)
        except (TypeError, RuntimeError):
            # Some producers take no stream. With none, the standard has them assume the default.
            capsule = _capsule(producer)
        if not is_default:
            cuda.ExternalStream(handle, number).wait_stream(cuda.default_stream(number))
        return capsule


def is_jax(producer: object) -> bool:
    return isinstance(producer, getattr(sys.modules.get("jax"), "Array", ()))


def _is_capturing(cuda: Any, number: int, handle: int | None) -> bool:
    """torch can ask only of the current stream, for which `handle` is `None`."""
    with cuda.stream(cuda.ExternalStream(handle, number)) if handle else contextlib.nullcontext():
        return bool(cuda.is_current_stream_capturing())


def _unordered(producer: Any) -> object:
    if not is_jax(producer):  # It hands -1 to its runtime as it would a stream's handle.
        with contextlib.suppress(TypeError, RuntimeError):
            return _capsule(producer, stream=_NO_ORDER)
    return _capsule(producer)


def _capsule(producer: Any, **options: int) -> object:
    try:
        return producer.__dlpack__(max_version=(1, 0), **options)
    except TypeError:
        return producer.__dlpack__(**options)

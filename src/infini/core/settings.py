"""Reads the `INFINI_OPS_*` environment variables. A call that has a plan reads none of them."""

import functools
import os
from collections.abc import Callable
from enum import IntEnum
from pathlib import Path


class Debug(IntEnum):
    """The levels of `INFINI_OPS_DEBUG`. Each also prints what the lower ones do."""

    COMPILES = 1
    IR = 2
    ASSEMBLY = 3


def _text(name: str) -> str:
    return os.environ.get(f"INFINI_OPS_{name}", "").strip()


def _switch(name: str) -> bool:
    return _text(name)[:1] not in ("", "0")


def _whole_number(name: str) -> int:
    text = _text(name) or "0"
    if not text.isdecimal() or len(text) > 18:
        raise ValueError(f"INFINI_OPS_{name} needs a whole number, got {text!r:.80}")
    return int(text)


def threads() -> int:
    return _whole_number("THREADS")


def debug_level() -> int:
    return _whole_number("DEBUG")


def checked() -> bool:
    return _switch("CHECKED")


def instruction_set() -> str:
    return _text("CPU").lower()


def cuda_platform() -> str:
    return _text("PLATFORM").lower()


def triton_may_interpret() -> bool:
    """Whether `TRITON_INTERPRET` is set. Only Triton knows which values turn its interpreter on."""
    return bool(os.environ.get("TRITON_INTERPRET"))


# The answer is cached because our kernels keep the mode in which they were defined.
@functools.cache
def triton_interprets() -> bool:
    """Whether Triton interprets kernels instead of compiling them.

    This imports Triton and decorates a function, because older forks have no setting to read.
    """
    import triton

    def kernel() -> None:
        pass

    return not isinstance(triton.jit(kernel), triton.JITFunction)


def selected_operators() -> str:
    return _text("OPS")


def selected_torch_operators() -> str:
    return _text("TORCH_OPS")


def preferred_slots() -> str:
    return _text("PREFER")


@functools.cache
def trace_calls() -> bool:
    return _switch("TRACE_CALLS")


# The result is cached because at shutdown an import fails, even of a module that is loaded.
@functools.cache
def _user_cache_dir() -> Callable[[str], str]:
    import platformdirs

    return platformdirs.user_cache_dir


def cache_directory() -> Path:
    try:
        path = _text("CACHE_DIR") or _user_cache_dir()("infini-ops")
    except RuntimeError:  # There is no home directory.
        path = "~/.cache/infini-ops"
    return Path(os.path.expanduser(path))

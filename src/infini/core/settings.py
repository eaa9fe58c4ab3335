"""Every `INFINI_OPS_*` variable that Python reads. None is read on the path of a planned call."""

import functools
import os
from collections.abc import Callable
from enum import IntEnum
from pathlib import Path


class Debug(IntEnum):
    """Each level of `INFINI_OPS_DEBUG` also prints what the lower ones do."""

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
    """Whether Triton's own variable is set. Only Triton knows which values turn it on."""
    return bool(os.environ.get("TRITON_INTERPRET"))


@functools.cache  # Our kernels stay what they were when they were defined.
def triton_interprets() -> bool:
    """Imports Triton, and sees what it makes of a function. Older forks have no knob to read."""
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


@functools.cache  # At shutdown an import fails, even of a module that is loaded.
def _user_cache_dir() -> Callable[[str], str]:
    import platformdirs

    return platformdirs.user_cache_dir


def cache_directory() -> Path:
    try:
        path = _text("CACHE_DIR") or _user_cache_dir()("infini-ops")
    except RuntimeError:  # There is no home directory.
        path = "~/.cache/infini-ops"
    return Path(os.path.expanduser(path))

"""What a back end answers with, and how that becomes the launcher's plan."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

THREADED = 1
FLUSH_DENORMALS = 2

Operands = tuple[Any, ...]
"""The tensors and numbers of a running call, as the caller passed them, then the new outputs."""
FaultHandler = Callable[[Operands, int], None]
"""Raises the exception for a kernel's status."""


class Source(IntEnum):
    """What the launcher adds to one of a step's words in each call."""

    TENSOR_ADDRESS = 0
    REAL_NUMBER = 1
    WHOLE_NUMBER = 2
    SHARED_SCRATCH = 3
    ENTROPY = 4


class Step(NamedTuple):
    """Runs `kernel(words, task, thread_scratch)` for each task. A status but 0 ends the call."""

    kernel: int
    tasks: int
    flags: int
    words: tuple[int, ...]
    patches: tuple[int, ...]
    """Runs of three: the index of a word, a `Source`, and an operand."""


class Work(NamedTuple):
    """Either compiled steps, or a Python function."""

    steps: tuple[Step, ...] = ()
    shared_scratch: int = 0
    thread_scratch: int = 0
    release_gil: bool = False
    function: Callable[[Operands], None] | None = None
    on_fault: FaultHandler | None = None

"""What a back end answers with, and the plan that the launcher makes of it."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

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
    """Flattened triples: the index of a word, a `Source`, and an operand."""


class Work(NamedTuple):
    """Either compiled steps, or a Python function."""

    steps: tuple[Step, ...] = ()
    shared_scratch: int = 0
    thread_scratch: int = 0
    is_long: bool = False
    """Whether it takes microseconds or more, which makes releasing the GIL worth while."""
    threads: int = 0
    """The number of threads for which the tasks were cut, or 0 if they suit any."""
    function: Callable[[Operands], None] | None = None
    on_fault: FaultHandler | None = None


class Plan(NamedTuple):
    """What a planner returns to the launcher."""

    name: str
    work: Work
    written: tuple[int, ...] = ()
    """The indices of the operands that the call writes."""
    guards: tuple[tuple[int, float, float, bool], ...] = ()
    """For a number: its operand, the range that the plan serves, and whether it must be whole."""
    allocators: tuple[tuple[Callable[[], object], int], ...] = ()
    """For each output that the call returns, a function that makes it, and its bytes."""
    trace: str | None = None
    """A line for standard error in each call."""
    slot: int = 0
    summarize: "Callable[[tuple[Any, ...], tuple[str, ...] | None, int, int], Summary] | None" = (
        None
    )
    """Takes the planner's arguments and the slot, when the plan is first recorded or profiled."""
    edition: int = 0
    """Of the order that chose the slot, with which the plan lapses. It is 0 for a named slot."""


class Summary(Protocol):
    name: str
    slot: int
    shapes: str

    def name_of(self, operand: int) -> str:
        """Returns the parameter that this tensor was passed for."""

    def work(self, operands: Operands) -> tuple[int, int]:
        """Returns the bytes and the FLOPs of a call that has just run, or 0 for the unknown."""

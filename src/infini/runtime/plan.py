"""The `Work` that a back end returns for a call, and the `Plan` that the launcher runs."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

THREADED = 1
FLUSH_DENORMALS = 2

Operands = tuple[Any, ...]
"""A running call's tensors and numbers as the caller passed them, then its allocated outputs."""
FaultHandler = Callable[[Operands, int], None]
"""A function that raises the exception for a kernel's non-zero status."""


class Source(IntEnum):
    """The kinds of value that the launcher adds, in each call, to one of a step's `words`."""

    TENSOR_ADDRESS = 0
    REAL_NUMBER = 1
    WHOLE_NUMBER = 2
    SHARED_SCRATCH = 3
    ENTROPY = 4


class Step(NamedTuple):
    """A kernel launch, which runs `kernel(words, task, thread_scratch)` for each task.

    `words` are the kernel's 64-bit arguments. A non-zero status ends the call.
    """

    kernel: int
    tasks: int
    flags: int
    words: tuple[int, ...]
    patches: tuple[int, ...]
    """The words to patch in each call, as flattened triples of word index, `Source` and operand."""


class Work(NamedTuple):
    """What a plan runs: either compiled steps or a Python function."""

    steps: tuple[Step, ...] = ()
    shared_scratch: int = 0
    thread_scratch: int = 0
    is_long: bool = False
    """Whether the work takes microseconds or more, which makes releasing the GIL worthwhile."""
    threads: int = 0
    """The number of threads that the tasks were sized for, or 0 if they suit any number."""
    function: Callable[[Operands], None] | None = None
    on_fault: FaultHandler | None = None


class Plan(NamedTuple):
    """What a planner returns to the launcher."""

    name: str
    work: Work
    written: tuple[int, ...] = ()
    """The indices of the operands that the call writes."""
    guards: tuple[tuple[int, float, float, bool], ...] = ()
    """The conditions for reusing the plan. Each holds a number's operand index, its lowest and
    highest allowed value, and whether it must be whole."""
    allocators: tuple[tuple[Callable[[], object], int], ...] = ()
    """For each output that the call returns, a function that allocates it and its size in bytes."""
    trace: str | None = None
    """A line to print to standard error in each call."""
    slot: int = 0
    summarize: "Callable[[tuple[Any, ...], tuple[str, ...] | None, int, int], Summary] | None" = (
        None
    )
    """Makes the `Summary` from the planner's arguments and the slot. It is called when the plan is
    first recorded or profiled."""
    edition: int = 0
    """The version of the slot order under which the slot was chosen. The plan expires when that
    order changes. It is 0 if the call named its slot."""


class Summary(Protocol):
    name: str
    slot: int
    shapes: str

    def name_of(self, operand: int) -> str:
        """Returns the name of the parameter that this operand was passed for."""

    def work(self, operands: Operands) -> tuple[int, int]:
        """Returns the bytes moved and the FLOPs of a call that has just run, each 0 if unknown."""

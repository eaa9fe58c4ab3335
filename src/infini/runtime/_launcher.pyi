from collections.abc import Callable, Sequence
from typing import Any, final

@final
class Plan:
    def __new__(
        cls,
        name: str,
        written: tuple[int, ...],
        guards: tuple[tuple[int, float, float, bool], ...],
        allocators: tuple[tuple[Callable[[], object], int], ...],
        trace: bytes | None,
        steps: tuple[tuple[int, int, int, tuple[int, ...], tuple[int, ...]], ...],
        shared_scratch: int,
        thread_scratch: int,
        release_gil: bool,
        function: Callable[[tuple[Any, ...]], None] | None,
        on_fault: Callable[[tuple[Any, ...], int], None] | None,
        /,
    ) -> Plan: ...

@final
class Operator:
    __name__: str
    _detour: Callable[..., Any]
    """If set, it gets the calls that torch has to see: traced ones, and those for autograd."""
    def __new__(
        cls, planner: Callable[[tuple[Any, ...], tuple[str, ...] | None, int], Plan], /
    ) -> Operator: ...
    def __call__(self, *arguments: Any, **keywords: Any) -> Any: ...
    def _run_directly(self, *arguments: Any, **keywords: Any) -> Any: ...

def set_hooks(
    convert: Callable[[Any], tuple[int, object]],
    describe_tensor: Callable[..., object],
    describe_number: Callable[[int, float], object],
    on_new_thread: Callable[[], None],
    /,
) -> None: ...
def adopt_torch(
    tensor: type,
    parameter: type,
    exchange_api: object,
    bump_versions: Callable[[Any], None],
    layout: tuple[int, int, int, int, int, int],
    /,
) -> None: ...
def watch_torch(
    count_dispatch_modes: Callable[[], int],
    is_jit_tracing: Callable[[], bool],
    is_grad_enabled: Callable[[], bool],
    forward_ad: object,
    thread_has_key: int,
    tracer_key: int,
    /,
) -> None: ...
def read_capsule(
    capsule: object, /
) -> tuple[int, int, int, int, tuple[int, ...], tuple[int, ...] | None, int]: ...
def run_calls(calls: Sequence[tuple[Any, ...]], /) -> None: ...
def clear_plans(operator: Operator, /) -> None: ...
def configure_threads(chosen: int, allowed: int, pool_lost: bool, /) -> bool: ...
def thread_count() -> int: ...

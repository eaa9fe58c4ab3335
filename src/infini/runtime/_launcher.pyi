from collections.abc import Callable, Sequence
from typing import Any, final

from infini.runtime.plan import FaultHandler, Operands, Plan, Summary

BUILD: int
CACHED_PLANS: int
MAX_THREADS: int

@final
class Recording:
    _is_paused: bool
    def __enter__(self) -> Recording: ...
    def __exit__(self, kind: object, error: object, traceback: object, /) -> None: ...
    def replay(self) -> None: ...

@final
class Operator:
    __name__: str
    _call_through_torch: Callable[..., Any]
    """If set, it gets the calls that torch has to see: traced ones, and those for autograd."""
    def __new__(
        cls, planner: Callable[[tuple[Any, ...], tuple[str, ...] | None, int], Plan], /
    ) -> Operator: ...
    def __call__(self, *arguments: Any, **keywords: Any) -> Any: ...
    def _run_directly(self, *arguments: Any, **keywords: Any) -> Any: ...

def set_hooks(
    convert: Callable[[Any, object], tuple[int, object]],
    describe_tensor: Callable[..., object],
    describe_number: Callable[[int, float], object],
    /,
) -> None: ...
def adopt_torch(
    tensor: type,
    parameter: type,
    storage: type,
    exchange_api: object,
    bump_versions: Callable[[Any], None],
    get_storage: Callable[[Any], object],
    layout: tuple[int, ...],
    /,
) -> None: ...
def adopt_plugin(tensor: object, address: int, device_code: int, /) -> None:
    """If the tensor is on torch's PrivateUse1 device, the launcher reads its like from now on."""

def watch_torch(
    count_dispatch_modes: Callable[[], int],
    is_jit_tracing: Callable[[], bool],
    is_grad_enabled: Callable[[], bool],
    forward_ad: object,
    thread_has_key: int,
    tracer_key: int,
    /,
) -> None: ...
def adapter_arguments(
    operands: Operands, sources: tuple[tuple[int | None, object, bytes | None], ...], /
) -> tuple[Any, ...] | None:
    """Returns `None` if a tensor is misaligned, or no longer has its source's form."""

def c_arguments(
    values: tuple[object, ...], conversions: tuple[tuple[Any, ...], ...], /
) -> tuple[Any, ...] | None:
    """Returns `None` if their numbers differ."""

def read_capsule(
    capsule: object, /
) -> tuple[int, int, int, int, tuple[int, ...], tuple[int, ...] | None, int]: ...
def run_calls(calls: Sequence[tuple[Any, ...]], /) -> None: ...
def clear_plans(operator: Operator, /) -> None: ...
def share_plan(
    operator: Operator, values: tuple[object, ...], keywords: tuple[str, ...], /
) -> tuple[int, int] | None:
    """Plans a call for the runtime's other client, and runs nothing. Returns the addresses of the
    operator's cache and of a new reference to the plan, or `None` if an output is left out."""

def plan_functions(address: int, /) -> tuple[Callable[[Operands], None], FaultHandler]: ...
def take_plan(address: int, /) -> bytes | None:
    """Gives up the reference. Returns the plan's bytes, unless it needs Python to run."""

def order_edition() -> int: ...
def publish_order(text: str, outdates_plans: bool, /) -> None: ...
def current_recording() -> Recording | None: ...
def set_profiler(on_call: Callable[[Summary, Operands, int, int], None] | None, /) -> None: ...
def watch_torch_profiler(
    flags: dict[str, Any], name: str, open_range: Callable[[str, Operands], object], /
) -> None: ...
def set_greeter(greet: Callable[[], None], /) -> None: ...
def configure_threads(
    chosen: int, fallback: int, allowed: int, is_passive: bool, openmp_stack: int, greet: int, /
) -> None: ...
def openmp_is_lost() -> None: ...
def find_openmp() -> int: ...
def thread_count() -> int: ...

"""Records a model's forward pass, as a CUDA graph does, and replays it without the model's Python.

Our operators are replayed in C, in as few runs as torch's own operators between them allow. This
module needs torch and not vLLM.
"""

import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from infini.integrations.vllm import translations
from infini.runtime import _launcher
from infini.runtime.recording import record

_ALIGNMENT = 64
_ATEN: Any = torch.ops.aten
_ALLOCATIONS = (
    *(_ATEN.empty, _ATEN.empty_like, _ATEN.empty_strided),
    *(_ATEN.new_empty, _ATEN.new_empty_strided),
)
_READS_ON_HOST = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__)
"""The methods that read a tensor's values without going through torch's dispatcher."""
_READ_LISTS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
"""The functions that read the tensors in a list without going through torch's dispatcher."""


class _State(threading.local):
    tape: "_Tape | None" = None


_state = _State()


def run(function: Callable[..., object], /, *arguments: Any, **keywords: Any) -> None:
    """Calls an operator that is given its outputs, or any function that only writes to its tensor
    arguments. A step that is being recorded keeps the call whole."""
    if (tape := _state.tape) is None:
        function(*arguments, **keywords)
        return
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        tape.call(function, arguments, keywords)
        tape.add(function, arguments, keywords)


def is_recording() -> bool:
    return _state.tape is not None


class Arena:
    """The memory in which steps keep their intermediate tensors. They run one at a time."""

    def __init__(self) -> None:
        self._memory = torch.empty(0, dtype=torch.uint8, device="cpu")

    def reserve(self, size: int) -> torch.UntypedStorage:
        if size > len(self._memory):
            self._memory = torch.empty(2 * size, dtype=torch.uint8, device="cpu")
        return self._memory.untyped_storage()


class Step:
    """Runs `forward` and records it. Shapes, numbers and the addresses of inputs are then fixed."""

    def __init__(self, forward: Callable[[], Any], arena: Arena) -> None:
        tape = _Tape()
        try:
            _state.tape = tape
            with _HostReads(tape), tape:
                self.result = forward()
        finally:
            _state.tape = None
        self.obstacle = tape.obstacle
        """The name of a call that keeps the step from being replayed, if it has made one."""
        self._parts = [] if tape.obstacle else _build(tape, arena)

    def replay(self) -> Any:
        """Returns the first run's result, whose tensors it has written anew."""
        for part in self._parts:
            part()
        return self.result


@dataclass
class _Buffer:
    """A storage that the step has allocated, and the first and last of the calls that use it."""

    reference: StorageWeakRef
    size: int
    first: int
    last: int
    storage: Any = None
    start: int = 0


@dataclass
class _View:
    """Describes a tensor in a buffer, and does not keep that alive."""

    buffer: _Buffer
    dtype: torch.dtype
    offset: int
    shape: torch.Size
    strides: tuple[int, ...]

    def tensor(self) -> Tensor:
        offset = self.buffer.start // self.dtype.itemsize + self.offset
        empty = torch.empty(0, dtype=self.dtype, device="cpu")
        return empty.set_(self.buffer.storage, offset, self.shape, self.strides)


class _Call(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    results: dict[int, Any]
    """The new tensors, by their places among the results."""


def _map(convert: Callable[[Any], Any], value: Any) -> Any:
    """Unlike torch's `tree_map`, it leaves a packed weight whole."""
    if type(value) in (list, tuple):
        return type(value)(_map(convert, each) for each in value)
    if type(value) is dict:
        return {name: _map(convert, each) for name, each in value.items()}
    return convert(value)


def _storage_of(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


class _Tape(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[_Call] = []
        self.buffers: dict[int, _Buffer] = {}
        self.obstacle: str | None = None

    def __torch_dispatch__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if function.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with self:
                return function.decompose(*arguments, **keywords)
        if function is _ATEN.lift_fresh.default:  # The step may go on to change the constant.
            function = _ATEN.clone.default
        result = self.call(function, arguments, keywords)
        if function.is_view or torch.Tag.inplace_view in function.tags:
            return result
        leaves = tree_leaves(result)
        if _depends_on_data(function, arguments) or not all(
            each is None or isinstance(each, Tensor) for each in leaves
        ):
            self.obstacle = str(function)
            return result
        given = {
            _storage_of(x) for x in tree_leaves((arguments, keywords)) if isinstance(x, Tensor)
        }
        new = {n: x for n, x in enumerate(leaves) if x is not None and _storage_of(x) not in given}
        for tensor in new.values():
            reference = StorageWeakRef(tensor.untyped_storage())  # type: ignore[no-untyped-call]
            now = len(self.calls)
            self.buffers.setdefault(_storage_of(tensor), _Buffer(reference, 0, now, now))
        is_idle = function.namespace == "aten" and not (new or function._schema.is_mutable)
        if not is_idle and function.overloadpacket not in _ALLOCATIONS:
            self.add(function, arguments, keywords, new)
        return result

    def call(self, function: Any, arguments: Any, keywords: Any) -> Any:
        """Calls the function with recording paused, so that its inner calls are not recorded."""
        try:
            _state.tape = None
            return function(*arguments, **keywords)
        finally:
            _state.tape = self

    def add(self, function: Any, arguments: Any, keywords: Any, new: Any = None) -> None:
        self.calls.append(_Call(function, *_map(self._describe, (arguments, keywords, new or {}))))

    def _describe(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or not (buffer := self.buffers.get(_storage_of(value))):
            return value
        buffer.size, buffer.last = value.untyped_storage().nbytes(), len(self.calls)
        return _View(buffer, value.dtype, int(value.storage_offset()), value.shape, value.stride())


def _depends_on_data(function: Any, arguments: Any) -> bool:
    """Whether the shapes or numbers that the call returns depend on what its tensors hold."""
    if function is _ATEN.index.Tensor:
        return any(x is not None and x.dtype in (torch.bool, torch.uint8) for x in arguments[1])
    return bool(
        {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & {*function.tags}
    )


class _HostReads(TorchFunctionMode):
    def __init__(self, tape: _Tape) -> None:
        self._tape = tape

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if function in _READS_ON_HOST and _state.tape:
            self._tape.obstacle = f"Tensor.{function.__name__}"
        elif function in _READ_LISTS and _state.tape:
            lists = [
                x for x in (*arguments, *(keywords or {}).values()) if isinstance(x, list | tuple)
            ]
            if any(isinstance(x, Tensor) for x in tree_leaves(lists)):
                self._tape.obstacle = f"{function.__name__} on a list of tensors"
        return function(*arguments, **(keywords or {}))


def _place(buffers: list[_Buffer], arena: Arena) -> None:
    """A buffer that outlives the step, as its result does, stays where it is. The others share the
    arena, and reuse what earlier calls are done with, which is still in the processor's caches."""
    live: list[_Buffer] = []
    shared, size = [], 0
    for buffer in buffers:
        buffer.storage = torch.UntypedStorage._new_with_weak_ptr(buffer.reference.cdata)
        if buffer.storage is not None:
            continue
        live = sorted((x for x in live if x.last >= buffer.first), key=lambda x: x.start)
        for other in live:
            if buffer.start + buffer.size <= other.start:
                break
            buffer.start = -(-(other.start + other.size) // _ALIGNMENT) * _ALIGNMENT
        live.append(buffer)
        shared.append(buffer)
        size = max(size, buffer.start + buffer.size)
    storage = arena.reserve(size)
    for buffer in shared:
        buffer.storage = storage


def _build(tape: _Tape, arena: Arena) -> list[Callable[[], object]]:
    _place(list(tape.buffers.values()), arena)

    def real(value: Any) -> Any:
        return value.tensor() if isinstance(value, _View) else value

    parts: list[Callable[[], object]] = []
    calls = (_translated(_Call(x.function, *_map(real, tuple(x[1:])))) for x in tape.calls)
    for is_ours, group in itertools.groupby(calls, key=_is_ours):
        if not is_ours:
            parts += (partial(_call_and_copy, *call) for call in group)
            continue
        with record() as recording:
            for call in group:
                call.function(*call.arguments, **call.keywords)
        parts.append(recording.replay)
    return parts


def _translated(call: _Call) -> _Call:
    found = translations.operator_call(call.function, call.arguments, call.keywords, call.results)
    return _Call(found[0], found[1:], {}, {}) if found else call


def _is_ours(call: _Call) -> bool:
    return isinstance(call.function, _launcher.Operator)


def _call_and_copy(function: Any, arguments: Any, keywords: Any, outs: dict[int, Any]) -> None:
    result = function(*arguments, **keywords)
    if outs:
        results = (result,) if isinstance(result, Tensor) else tree_leaves(result)
        for place, out in outs.items():
            out.copy_(results[place])

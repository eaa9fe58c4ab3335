"""One launch of a kernel: planned once, and given each call's addresses and numbers."""

import functools
import re
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl

from infini.backends.triton.language import INTERPRETED
from infini.core.dtypes import DType
from infini.core.platform_facts import KernelLimits
from infini.core.tensor import Library, Number, Tensor
from infini.dispatch import torch_bridge
from infini.runtime import readers
from infini.runtime.plan import Operands

_STRIDE = re.compile(r"(\w+)_stride(\d+)")
_MAX_NARROW_INDEX = 2**31 - 2**20  # Leaves room for the masked lanes of the last tile.
_INTERPRETER = threading.Lock()


class Computed(NamedTuple):
    """An argument that is worked out from a number in each call."""

    number: Number
    convert: Callable[[Any], object]

    def read(self, operands: Operands) -> object:
        return self.convert(self.number.read(operands))


class Pointer:
    """All that Triton reads of a tensor, and far cheaper to make than a view."""

    __slots__ = ("address", "dtype")

    def __init__(self, address: int, dtype: torch.dtype) -> None:
        self.address = address
        self.dtype = dtype

    def data_ptr(self) -> int:
        return self.address


def _first_element(address: int, dtype: torch.dtype) -> torch.Tensor:
    """The interpreter takes nothing but real tensors."""
    host = torch.device("cpu")
    storage = torch._C._construct_storage_from_data_pointer(address, host, dtype.itemsize)
    return torch.empty(0, dtype=dtype, device=host).set_(storage, 0, (1,), (1,))


def triton_dtype(dtype: DType) -> Any:
    return getattr(tl, dtype.name)


@functools.cache
def _stride_parameters(names: tuple[str, ...]) -> list[tuple[str, str, int]]:
    return [(m[0], m[1], int(m[2])) for m in map(_STRIDE.fullmatch, names) if m]


def _needs_wide_indices(tensor: Tensor) -> bool:
    low, high = tensor.reach()
    return max(high - low, tensor.size) > _MAX_NARROW_INDEX


class Launch:
    def __init__(
        self,
        kernel: Any,
        tasks: int,
        given: Mapping[str, Any],
        options: Mapping[str, object],
        limits: KernelLimits,
    ) -> None:
        self.kernel, self.tasks, self.options = kernel, tasks, options
        self.tensors = {name: x for name, x in given.items() if isinstance(x, Tensor)}
        self._max_programs = limits.max_programs

        is_wide = tasks > _MAX_NARROW_INDEX or any(map(_needs_wide_indices, self.tensors.values()))
        known: dict[str, Any] = {"first_task": 0, "INDEX": tl.int64 if is_wide else tl.int32}
        for name, owner, axis in _stride_parameters(tuple(kernel.arg_names)):
            if name not in given:
                known[name] = None if given[owner] is None else given[owner].strides[axis]
        if unknown := given.keys() - kernel.arg_names:
            raise TypeError(f"{kernel.__name__} has no parameters {sorted(unknown)}")
        known.update(given)

        self.arguments = {name: known[name] for name in kernel.arg_names}
        self._first_task = kernel.arg_names.index("first_task")
        self._values = list(self.arguments.values())
        self._pointers: list[tuple[int, Tensor, torch.dtype]] = []
        self._numbers: list[tuple[int, Computed]] = []
        for place, value in enumerate(self._values):
            if isinstance(value, Tensor) and not value.size and not INTERPRETED.value:
                # Triton refuses an address outside the device's memory, unless it is null.
                self._values[place] = Pointer(0, torch_bridge.torch_dtype(value.dtype))
            elif isinstance(value, Tensor):
                self._pointers.append((place, value, torch_bridge.torch_dtype(value.dtype)))
            elif isinstance(value, Number):
                self._numbers.append((place, Computed(value, float)))
            elif isinstance(value, Computed):
                self._numbers.append((place, value))
            elif isinstance(value, DType):
                self._values[place] = triton_dtype(value)

    def variant(self) -> tuple[object, ...]:
        """What Triton compiles apart, but for the alignment of addresses."""
        traits: list[object] = [self.kernel, *self.options.items()]
        for parameter, value in zip(self.kernel.params, self.arguments.values(), strict=True):
            if isinstance(value, Tensor):
                traits.append(value.dtype)
            elif parameter.is_constexpr or value is None:
                traits.append(str(value))
            elif isinstance(value, int) and not parameter.do_not_specialize:
                traits.append((value == 1, value % 16 == 0))
            else:
                traits.append(None)
        return tuple(traits)

    def compile(self) -> Any:
        """Compiles and loads the kernel on the current device, for the call being planned."""
        values = self._values.copy()
        for place, tensor, dtype in self._pointers:
            values[place] = Pointer(tensor.argument.address + tensor.offset, dtype)
        for place, computed in self._numbers:
            values[place] = computed.convert(computed.number.example)
        compiled = self.kernel.run(*values, grid=(1,), warmup=True, **self.options)
        compiled[1, 1, 1]  # Loads it, which fails if the device has too little shared memory.
        return compiled

    def __call__(self, operands: Operands) -> None:
        values = self._values.copy()
        point = _first_element if INTERPRETED.value else Pointer
        for place, tensor, dtype in self._pointers:
            source = operands[tensor.argument.operand]
            is_torch = tensor.argument.library == Library.TORCH
            address = source.data_ptr() if is_torch else readers.address_of(source)
            values[place] = point(address + tensor.offset, dtype)
        for place, computed in self._numbers:
            values[place] = computed.read(operands)
        for first in range(0, self.tasks, self._max_programs):
            values[self._first_task] = first
            grid = (min(self.tasks - first, self._max_programs),)
            if INTERPRETED.value:
                with _INTERPRETER, np.errstate(all="ignore"):
                    self.kernel.run(*values, grid=grid, warmup=False)
            else:
                self.kernel.run(*values, grid=grid, warmup=False, **self.options)

"""One launch of a kernel as it was planned: its arguments, and how to compile or interpret it."""

import functools
import re
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl

from infini.backends.triton.language import INTERPRETED, also_varying
from infini.core.dtypes import DType
from infini.core.platform_facts import KernelLimits
from infini.core.tensor import Library, Number, Tensor
from infini.dispatch import torch_bridge
from infini.runtime import readers
from infini.runtime.plan import Operands

ALIGNMENT = 16
"""Triton compiles wide loads and stores for an address that is a multiple of this."""
_STRIDE = re.compile(r"(\w+)_stride(\d+)")
_MAX_NARROW_INDEX = 2**31 - 2**20  # Leaves room for the masked lanes of the last tile.
_INTERPRETER = threading.Lock()


class Computed(NamedTuple):
    """An argument that is worked out from a number in each call."""

    number: Number
    convert: Callable[[Any], Any]

    @property
    def example(self) -> object:
        return self.convert(self.number.example)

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


class Address(NamedTuple):
    """A tensor among a kernel's arguments."""

    place: int
    tensor: Tensor
    dtype: torch.dtype

    def read(self, operands: Operands) -> int:
        argument = self.tensor.argument
        source = operands[argument.operand]
        start = (
            source.data_ptr() if argument.library == Library.TORCH else readers.address_of(source)
        )
        return start + self.tensor.offset


def _first_element(address: int, dtype: torch.dtype) -> torch.Tensor:
    """The interpreter takes nothing but real tensors."""
    host = torch.device("cpu")
    if not address:  # An empty tensor of torch's has no memory, which the interpreter refuses.
        return torch.empty(1, dtype=dtype, device=host)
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
        self.max_programs = limits.max_programs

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
        self.values = list(self.arguments.values())
        """For Triton, once a call's `addresses` and `numbers` are put in their places."""
        self.addresses: list[Address] = []
        self.numbers: list[tuple[int, Computed]] = []
        for place, value in enumerate(self.values):
            if isinstance(value, Tensor) and not value.size and not INTERPRETED.value:
                # Triton refuses an address outside the device's memory, unless it is null.
                self.values[place] = Pointer(0, torch_bridge.torch_dtype(value.dtype))
            elif isinstance(value, Tensor):
                self.addresses.append(Address(place, value, torch_bridge.torch_dtype(value.dtype)))
            elif isinstance(value, Number):
                self.numbers.append((place, Computed(value, float)))
            elif isinstance(value, Computed):
                self.numbers.append((place, value))
            elif isinstance(value, DType):
                self.values[place] = triton_dtype(value)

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

    def aligned_places(self, as_planned: bool = False) -> frozenset[int]:
        """Of the tensors whose alignment counts, those that are aligned if the caller's are, or
        else in the call being planned."""
        return frozenset(
            place
            for place, tensor, _ in self.addresses
            if not self.kernel.params[place].do_not_specialize
            and tensor.offset % ALIGNMENT == 0
            and not (as_planned and tensor.argument.address % ALIGNMENT)
        )

    def assuming(self, aligned: frozenset[int]) -> Any:
        """The kernel, blind to the alignment of every tensor but those in these places."""
        others = (address.place for address in self.addresses if address.place not in aligned)
        return also_varying(self.kernel, frozenset(self.kernel.arg_names[at] for at in others))

    def compile(self, aligned: frozenset[int] | None = None) -> Any:
        """Compiles and loads the kernel on the current device, for tensors that are aligned in
        these places, or else as in the call being planned."""
        kernel = self.assuming(self.aligned_places(as_planned=True) if aligned is None else aligned)
        values = self.values.copy()
        for place, _, dtype in self.addresses:
            values[place] = Pointer(0, dtype)
        for place, computed in self.numbers:
            values[place] = computed.example
        compiled = kernel.run(*values, grid=(1,), warmup=True, **self.options)
        compiled[1, 1, 1]  # Loads it, which fails if the device has too little shared memory.
        return compiled

    def filled_in(self, operands: Operands, point: Callable[[int, torch.dtype], Any]) -> list[Any]:
        """A running call's arguments, with what `point` makes of each address."""
        values = self.values.copy()
        for address in self.addresses:
            values[address.place] = point(address.read(operands), address.dtype)
        for place, computed in self.numbers:
            values[place] = computed.read(operands)
        return values

    def run(self, kernel: Any, values: list[Any], options: Mapping[str, object]) -> None:
        """Triton's own way to launch, which every version and fork has."""
        for first in range(0, self.tasks, self.max_programs):
            values[self._first_task] = first
            grid = (min(self.tasks - first, self.max_programs),)
            kernel.run(*values, grid=grid, warmup=False, **options)

    def __call__(self, operands: Operands) -> None:
        """Interprets it."""
        values = self.filled_in(operands, _first_element)
        with _INTERPRETER, np.errstate(all="ignore"):
            self.run(self.kernel, values, {})

"""One planned launch of a kernel: its arguments, and how to compile, run or interpret it."""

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
    """A kernel argument that is computed in each call from one of the call's numbers."""

    number: Number
    convert: Callable[[Any], Any]

    @property
    def example(self) -> object:
        return self.convert(self.number.example)

    def read(self, operands: Operands) -> object:
        return self.convert(self.number.read(operands))


class Pointer:
    """An address and a dtype, which are all that Triton reads of a tensor.

    A `Pointer` is far cheaper to create than a torch view.
    """

    __slots__ = ("address", "dtype")

    def __init__(self, address: int, dtype: torch.dtype) -> None:
        self.address = address
        self.dtype = dtype

    def data_ptr(self) -> int:
        return self.address


class Address(NamedTuple):
    """A tensor argument of a kernel, and its position among the arguments."""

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
    """Returns a one-element tensor at `address`, as the interpreter accepts only real tensors."""
    host = torch.device("cpu")
    if not address:  # An empty torch tensor has a null address, which the interpreter refuses.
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
        """The arguments for Triton. Each call fills in those in `addresses` and `numbers`."""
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
        """Returns a key for everything that Triton specialises on, except address alignment."""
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
        """Returns the positions of the tensor arguments that may be assumed to be aligned.

        Tensors that the kernel declares as varying are left out. By default the caller's tensors
        are taken to be aligned. With `as_planned`, their addresses in the planned call decide.
        """
        return frozenset(
            place
            for place, tensor, _ in self.addresses
            if not self.kernel.params[place].do_not_specialize
            and tensor.offset % ALIGNMENT == 0
            and not (as_planned and tensor.argument.address % ALIGNMENT)
        )

    def assuming(self, aligned: frozenset[int]) -> Any:
        """Returns the kernel, specialised on alignment only for the tensors at these positions."""
        others = (address.place for address in self.addresses if address.place not in aligned)
        return also_varying(self.kernel, frozenset(self.kernel.arg_names[at] for at in others))

    def compile(self, aligned: frozenset[int] | None = None) -> Any:
        """Compiles the kernel and loads it on the current device.

        `aligned` holds the positions of the aligned tensors, and defaults to the planned call's.
        """
        kernel = self.assuming(self.aligned_places(as_planned=True) if aligned is None else aligned)
        values = self.values.copy()
        for place, _, dtype in self.addresses:
            values[place] = Pointer(0, dtype)
        for place, computed in self.numbers:
            values[place] = computed.example
        compiled = kernel.run(*values, grid=(1,), warmup=True, **self.options)
        # Indexing loads the kernel, which fails if the device has too little shared memory.
        compiled[1, 1, 1]
        return compiled

    def filled_in(self, operands: Operands, point: Callable[[int, torch.dtype], Any]) -> list[Any]:
        """Returns the arguments for one call, with each tensor as `point(address, dtype)`."""
        values = self.values.copy()
        for address in self.addresses:
            values[address.place] = point(address.read(operands), address.dtype)
        for place, computed in self.numbers:
            values[place] = computed.read(operands)
        return values

    def run(self, kernel: Any, values: list[Any], options: Mapping[str, object]) -> None:
        """Launches through Triton's standard `run`, which every version and fork has."""
        for first in range(0, self.tasks, self.max_programs):
            values[self._first_task] = first
            grid = (min(self.tasks - first, self.max_programs),)
            kernel.run(*values, grid=grid, warmup=False, **options)

    def __call__(self, operands: Operands) -> None:
        """Runs the launch in Triton's interpreter."""
        values = self.filled_in(operands, _first_element)
        with _INTERPRETER, np.errstate(all="ignore"):
            self.run(self.kernel, values, {})

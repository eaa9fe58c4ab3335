"""Collects the kernel launches and scratch buffers that serve one call."""

import contextlib
import math
import struct
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from infini import jit
from infini.core import dtypes, platforms
from infini.core.dtypes import DType
from infini.core.errors import InvalidArgument
from infini.core.tensor import Argument, Library, Number, Shape, Tensor, dense_strides
from infini.jit.kernel import GroupType, Type, Variant
from infini.runtime import plan, threads
from infini.runtime.plan import Source, Step

_SHARED, _PER_THREAD = -2, -3  # These operand numbers mark a tensor as a scratch buffer.
_PAGE = 4096
_MAX_SCRATCH = 1 << 46
_named = tuple.__new__
"""Makes a named tuple in a third of the time that calling its class takes."""

# A cost is an estimate of the nanoseconds that one core would take.
BYTES_PER_NANOSECOND = 25
FLOPS_PER_NANOSECOND = 64
_WORTH_THREADS = 3000
"""The least cost for which a step uses several threads. Starting and joining the threads takes
about half of this."""
TASK_COST = 2000
"""The cost to aim for in one task, which makes the overhead of claiming a task negligible."""


class Int64Arg(NamedTuple):
    """Passes a `Number` as an int64 instead of a float64."""

    number: Number


class Entropy:
    """Passes an int64 that is random in each call."""


class Program:
    def __init__(self) -> None:
        self.target = jit.current_target()
        self.steps: list[Step] = []
        self.cost = 0.0
        self._shared_bytes = 0
        self._per_thread_bytes = 0
        self._reused_bytes = 0, 0
        self._kernel_bytes = 0
        self._threads = 0

    @property
    def threads(self) -> int:
        """The thread count, for sizing tasks only. Reading it ties the plan to this count."""
        self._threads = self._threads or threads.get_num_threads()
        return self._threads

    def buffer(self, dtype: DType, shape: Shape) -> Tensor:
        """Returns a contiguous scratch buffer that all steps and threads share."""
        buffer, self._shared_bytes = _carve(_SHARED, self._shared_bytes, dtype, shape)
        return buffer

    def thread_buffer(self, dtype: DType, shape: Shape) -> Tensor:
        """Returns a scratch buffer of which each thread has its own copy. Unlike with
        `jit.scratch`, the size is not compiled into the kernel."""
        buffer, self._per_thread_bytes = _carve(_PER_THREAD, self._per_thread_bytes, dtype, shape)
        return buffer

    @contextlib.contextmanager
    def reusing_buffers(self) -> Iterator[None]:
        """Releases the buffers that are allocated inside the block, so later steps can reuse
        them."""
        before = self._shared_bytes, self._per_thread_bytes
        yield
        self._reused_bytes = self._most_bytes()
        self._shared_bytes, self._per_thread_bytes = before

    def _most_bytes(self) -> tuple[int, int]:
        shared, per_thread = self._reused_bytes
        return max(shared, self._shared_bytes), max(per_thread, self._per_thread_bytes)

    def run(
        self,
        kernel: jit.Kernel,
        tasks: int,
        *arguments: object,
        cost: float,
        flush_denormals: bool = False,
        **constants: Hashable,
    ) -> None:
        """Adds a step that runs `kernel` once for each of `tasks` tasks.

        The kernel gets tensors as arrays, ints as int64, and floats and `Number`s as float64.
        Tuples and `Struct`s keep their form. `None`, bools, functions and `constants` are compiled
        in.

        Subnormal operands can make arithmetic a hundred times slower, so kernels whose results are
        sums set `flush_denormals` to treat them as zero. That also allows x86's bfloat16
        instructions.
        """
        if not tasks:
            return
        words: list[int] = []
        patches: list[int] = []
        types = _pack(arguments, words, patches)
        variant = _named(Variant, (types, tuple(constants.items()), flush_denormals))
        address, scratch_bytes = kernel.compiled(variant, self.target)
        flags = plan.FLUSH_DENORMALS * flush_denormals
        if tasks > 1 and cost >= _WORTH_THREADS:
            flags |= plan.THREADED
        self.steps.append(_named(Step, (address, tasks, flags, tuple(words), tuple(patches))))
        self.cost += cost
        self._kernel_bytes = max(self._kernel_bytes, scratch_bytes)

    def work(self, on_fault: plan.FaultHandler) -> plan.Work:
        shared, per_thread = self._most_bytes()
        shared = jit.ceil_div(shared, _PAGE) * _PAGE
        per_thread = jit.ceil_div(self._kernel_bytes + per_thread, _PAGE) * _PAGE
        if shared + per_thread > _MAX_SCRATCH:
            raise InvalidArgument(
                MemoryError, f"cannot allocate {shared + per_thread} bytes of scratch memory"
            )
        steps, is_long = tuple(self.steps), self.cost >= _WORTH_THREADS
        return _named(
            plan.Work, (steps, shared, per_thread, is_long, self._threads, None, on_fault)
        )


def _carve(operand: int, used: int, dtype: DType, shape: Shape) -> tuple[Tensor, int]:
    argument = Argument(operand, Library.OTHER, platforms.HOST, 0, True)
    size = jit.ceil_div(math.prod(shape) * dtype.size, 64) * 64
    if used + size > _MAX_SCRATCH:
        raise InvalidArgument(MemoryError, f"cannot allocate {used + size} bytes of scratch memory")
    return Tensor(argument, dtype, shape, dense_strides(shape), used), used + size


def _plain_tuple(*members: object) -> tuple[object, ...]:
    return members


def _pack(arguments: Iterable[Any], words: list[int], patches: list[int]) -> tuple[Type, ...]:
    """Appends the arguments to `words` as 64-bit values, and returns their types. `patches` gets an
    entry for each word that must be completed at call time, such as a tensor's address."""
    types: list[Type] = []
    for argument in arguments:
        kind = type(argument)
        if kind is Tensor:
            types.append(_pack_tensor(argument, words, patches))
        elif kind is int:
            words.append(argument)
            types.append(dtypes.int64)
        elif argument is None or kind is bool or callable(argument):
            types.append(argument)
        elif isinstance(argument, jit.Struct):
            types.append(_named(GroupType, (kind, _pack(vars(argument).values(), words, patches))))
        elif kind is not Int64Arg and isinstance(argument, tuple):
            make = _plain_tuple if kind is tuple else kind
            types.append(_named(GroupType, (make, _pack(argument, words, patches))))
        else:
            types.append(_pack_number(argument, words, patches))
    return tuple(types)


def _pack_number(argument: object, words: list[int], patches: list[int]) -> DType:
    if isinstance(argument, Entropy):
        patches += len(words), Source.ENTROPY, 0
        words.append(0)
        return dtypes.int64
    is_int64 = isinstance(argument, Int64Arg)
    number = argument.number if isinstance(argument, Int64Arg) else argument
    if isinstance(number, Number) and number.operand is not None:
        source = Source.WHOLE_NUMBER if is_int64 else Source.REAL_NUMBER
        patches += len(words), source, number.operand
        words.append(0)
    elif isinstance(number, Number | float):
        value = number.read(()) if isinstance(number, Number) else number
        words.append(int(value) if is_int64 else struct.unpack("q", struct.pack("d", value))[0])
    else:
        raise TypeError(f"a kernel cannot take {argument!r} at run time")
    return dtypes.int64 if is_int64 else dtypes.float64


def _pack_tensor(tensor: Tensor, words: list[int], patches: list[int]) -> jit.ArrayType:
    operand, shape, strides = tensor.argument.operand, tensor.shape or (1,), tensor.strides or (1,)
    if operand >= 0:
        patches += len(words), Source.TENSOR_ADDRESS, operand
    elif operand == _SHARED:
        patches += len(words), Source.SHARED_SCRATCH, 0
    words.append(tensor.offset)
    words += shape + strides
    last = 1 if shape[-1] <= 1 else strides[-1] if strides[-1] in (0, 1) else None
    is_column_major = last is None and len(shape) > 1 and strides[-2] == 1
    fields = tensor.dtype, len(shape), last, is_column_major, operand == _PER_THREAD
    return _named(jit.ArrayType, fields)

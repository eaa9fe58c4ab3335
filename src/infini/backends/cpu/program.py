"""Collects the kernel launches and scratch buffers that serve one call."""

import math
import struct
from collections.abc import Hashable
from typing import NamedTuple

from infini import jit
from infini.core import dtypes, plan, platforms, threads
from infini.core.dtypes import DType
from infini.core.errors import Refusal
from infini.core.plan import Source, Step
from infini.core.tensor import Argument, Library, Number, Shape, Tensor, dense_strides
from infini.jit.kernel import GroupType, Type, Variant

_SHARED, _PER_THREAD = -2, -3  # The operand numbers of scratch buffers.
_PAGE = 4096
_MAX_SCRATCH = 1 << 46

# A cost is an estimate of the nanoseconds that one core would take.
BYTES_PER_NANOSECOND = 25
FLOPS_PER_NANOSECOND = 64
_WORTH_THREADS = 3000
"""Starting and joining the team takes about half of this."""
TASK_COST = 2000
"""Long enough to make claiming a task negligible."""


class Whole(NamedTuple):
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
        self._kernel_bytes = 0

    @property
    def threads(self) -> int:
        """For sizing tasks. No result may depend on it."""
        return threads.get_num_threads()

    def buffer(self, dtype: DType, shape: Shape) -> Tensor:
        """Dense scratch memory that all steps and threads share."""
        buffer, self._shared_bytes = _carve(_SHARED, self._shared_bytes, dtype, shape)
        return buffer

    def thread_buffer(self, dtype: DType, shape: Shape) -> Tensor:
        """Like `jit.scratch`, for a size that is not compiled in."""
        buffer, self._per_thread_bytes = _carve(_PER_THREAD, self._per_thread_bytes, dtype, shape)
        return buffer

    def run(
        self,
        kernel: jit.Kernel,
        tasks: int,
        *arguments: object,
        cost: float,
        flush_denormals: bool = False,
        **constants: Hashable,
    ) -> None:
        """Adds a step. Tensors become arrays, ints int64, floats and `Number`s float64, and tuples
        stay tuples. `None`, bools and `constants` are compiled in.

        Subnormal operands can make arithmetic a hundred times slower, so kernels whose results
        are sums ask to `flush_denormals` to zero. That also allows x86's bfloat16 instructions.
        """
        if not tasks:
            return
        words: list[int] = []
        patches: list[int] = []
        types = tuple([_pack(argument, words, patches) for argument in arguments])
        variant = Variant(types, tuple(constants.items()), flush_denormals)
        address, scratch_bytes = kernel.compiled(variant, self.target)
        flags = plan.FLUSH_DENORMALS * flush_denormals
        if tasks > 1 and cost >= _WORTH_THREADS:
            flags |= plan.THREADED
        self.steps.append(Step(address, tasks, flags, tuple(words), tuple(patches)))
        self.cost += cost
        self._kernel_bytes = max(self._kernel_bytes, scratch_bytes)

    def work(self, on_fault: plan.FaultHandler) -> plan.Work:
        shared = jit.ceil_div(self._shared_bytes, _PAGE) * _PAGE
        per_thread = jit.ceil_div(self._kernel_bytes + self._per_thread_bytes, _PAGE) * _PAGE
        if shared + per_thread > _MAX_SCRATCH:
            raise Refusal(
                MemoryError, f"cannot allocate {shared + per_thread} bytes of scratch memory"
            )
        release_gil = self.cost >= _WORTH_THREADS
        return plan.Work(tuple(self.steps), shared, per_thread, release_gil, None, on_fault)


def _carve(operand: int, used: int, dtype: DType, shape: Shape) -> tuple[Tensor, int]:
    argument = Argument(operand, Library.OTHER, platforms.HOST, 0, True)
    size = jit.ceil_div(math.prod(shape) * dtype.size, 64) * 64
    if used + size > _MAX_SCRATCH:
        raise Refusal(MemoryError, f"cannot allocate {used + size} bytes of scratch memory")
    return Tensor(argument, dtype, shape, dense_strides(shape), used), used + size


def _plain_tuple(*members: object) -> tuple[object, ...]:
    return members


def _pack(argument: object, words: list[int], patches: list[int]) -> Type:
    """Appends the argument's words and their patches, and returns its type."""
    if type(argument) is Tensor:
        return _pack_tensor(argument, words, patches)
    if type(argument) is int:
        words.append(argument)
        return dtypes.int64
    if argument is None or type(argument) is bool:
        return argument
    if isinstance(argument, float):
        words.append(struct.unpack("q", struct.pack("d", argument))[0])
        return dtypes.float64
    if isinstance(argument, Number | Whole):
        is_whole = isinstance(argument, Whole)
        number = argument.number if isinstance(argument, Whole) else argument
        if number.operand is None:
            return _pack((int if is_whole else float)(number.read(())), words, patches)
        patches += (
            len(words),
            Source.WHOLE_NUMBER if is_whole else Source.REAL_NUMBER,
            number.operand,
        )
        words.append(0)
        return dtypes.int64 if is_whole else dtypes.float64
    if isinstance(argument, Entropy):
        patches += len(words), Source.ENTROPY, 0
        words.append(0)
        return dtypes.int64
    if isinstance(argument, tuple):
        make = _plain_tuple if type(argument) is tuple else type(argument)
        return GroupType(make, tuple([_pack(member, words, patches) for member in argument]))
    raise TypeError(f"a kernel cannot take {argument!r} at run time")


def _pack_tensor(tensor: Tensor, words: list[int], patches: list[int]) -> jit.ArrayType:
    operand, shape, strides = tensor.argument.operand, tensor.shape or (1,), tensor.strides or (1,)
    if operand >= 0:
        patches += len(words), Source.TENSOR_ADDRESS, operand
    elif operand == _SHARED:
        patches += len(words), Source.SHARED_SCRATCH, 0
    words += tensor.offset, *shape, *strides
    last = 1 if shape[-1] <= 1 else strides[-1] if strides[-1] in (0, 1) else None
    is_column_major = last is None and len(shape) > 1 and strides[-2] == 1
    return jit.ArrayType(tensor.dtype, len(shape), last, is_column_major, operand == _PER_THREAD)

"""Finds out whether ATen accepts a call's shapes and dtypes, by running it on dummy tensors.

The CPU kernel decides, since torch's meta kernels let many wrong calls through. To keep planning
cheap, a call passes early if it passes with smaller sizes, or if it is large and passes on the meta
device. Only a run at full size can refuse a call.
"""

import re
from collections.abc import Callable
from typing import Any

import torch

from infini.backends.aten.derived import exceptions, scalars
from infini.backends.aten.derived.execution import Execution
from infini.backends.aten.derived.forms import Form
from infini.core import dtypes, platforms
from infini.core.contract import Arguments
from infini.core.errors import InvalidArgument
from infini.core.tensor import Number, Tensor, dense_strides
from infini.dispatch import torch_bridge
from infini.dispatch.call import Call

SMALL_CALL = 2**16
"""Up to this many elements, a run on the CPU costs about as much as one on the meta device."""

_POSITIONS = ("index", "indices", "target", "sorter")
_WIDER = {
    dtypes.float16: dtypes.float32,
    dtypes.bfloat16: dtypes.float32,
    dtypes.float32: dtypes.float64,
    dtypes.complex32: dtypes.complex64,
    dtypes.complex64: dtypes.complex128,
}
_NO_KERNEL = re.compile(
    "not implemented for '|Unsupported (dtype|datatype)|Low precision dtypes"
    "|support tensors of type|either float or double dtype|of float, double, cfloat"
)


def check(call: Call, form: Form, arguments: Arguments, only_compares_sizes: bool) -> None:
    numbers = {n.operand: _stand_in(call, n) for n in call.numbers if n.operand is not None}

    def refusal(device: str, change: Callable[[Tensor], Tensor] = lambda t: t) -> Exception | None:
        changed = {name: _mapped(change, value) for name, value in arguments.items()}
        try:
            with (
                torch._C._InferenceMode(True),
                torch._C._DisableAutocast(),
                torch._C._DisableTorchDispatch(),
                torch._C.DisableTorchFunction(),
            ):
                blanks = _Blanks(call.name, changed, numbers, device)
                Execution(call, form, changed, device, False).rehearse(blanks)
        except Exception as error:  # Meta kernels are Python, and may raise any exception.
            return error
        return None

    def refusal_on_cpu(change: Callable[[Tensor], Tensor] = lambda t: t) -> Exception | None:
        """Returns why ATen's CPU kernel refuses the call, if it does. A missing kernel for a dtype
        does not count, since a provider may have one."""
        error = refusal("cpu", change)
        if lacks_kernel(error) and any(t.dtype.bits == 16 and t.dtype in _WIDER for t in tensors):
            error = refusal("cpu", lambda t: change(t).reinterpret(_WIDER.get(t.dtype, t.dtype)))
        return refusal("meta") and error if lacks_kernel(error) else error

    tensors = call.tensors
    if only_compares_sizes:
        if not refusal_on_cpu(_shrinker(tensors)):
            return
    elif sum(t.size for t in tensors) > SMALL_CALL and _suits_meta(call) and not refusal("meta"):
        return
    error = refusal_on_cpu()
    # An accelerator's kernel may take what the CPU's does not.
    if error and (call.device == platforms.HOST or refusal(str(call.device))):
        if isinstance(error, InvalidArgument):
            raise error
        raise InvalidArgument(
            type(error) if isinstance(error, RuntimeError) else RuntimeError, str(error)
        )


def lacks_kernel(error: Exception | None) -> bool:
    """Whether ATen has said that it has no kernel for a dtype."""
    return error is not None and _NO_KERNEL.search(str(error)) is not None


def _stand_in(call: Call, number: Number) -> float:
    """Returns the value to rehearse `number` with.

    ATen accepts or refuses that value just as it does every other for which the plan is reused.
    """
    if number.name in exceptions.NUMBERS_THAT_CHOOSE.get(call.name, ()):
        return number.pinned()
    decides_dtype = scalars.converter(call, number.name) is not float
    decides_dtype &= call.name not in exceptions.COMPARISONS
    if decides_dtype and not (number.is_whole() and number.is_within(-(2**63), 2**64 - 1)):
        return 0.5
    if number.name in exceptions.BOUNDED_NUMBERS.get(call.name, ()):
        _ = number.is_within(0, 0) or number.is_within(0, 1)
        return number.example
    return number.example if number.low == number.high else 1


def _shrinker(tensors: list[Tensor]) -> Callable[[Tensor], Tensor]:
    """Returns a function that shrinks each size to its rank among the call's sizes.

    Equal sizes stay equal, their order is kept, and 0 and 1 are unchanged.
    """
    sizes = sorted({0, 1}.union(*(tensor.shape for tensor in tensors)))

    def shrink(tensor: Tensor) -> Tensor:
        shape = tuple(map(sizes.index, tensor.shape))
        return tensor.view(shape, dense_strides(shape))

    return shrink


def _suits_meta(call: Call) -> bool:
    """Whether a meta kernel can be trusted to check the call.

    Few meta kernels check dtypes or empty tensors, so only ordinary calls are left to them.
    """
    positions = {t.dtype for t in call.tensors if _holds_positions(t)}
    others = {t.dtype for t in call.tensors if not _holds_positions(t)}
    is_usual = positions <= {dtypes.int64} and len(others) == 1
    is_usual &= all(tensor.size for tensor in call.tensors)
    return is_usual and call.name not in exceptions.LAX_ON_META


def _holds_positions(tensor: Tensor) -> bool:
    return tensor.name.partition("[")[0] in _POSITIONS and not tensor.dtype.is_float


def _mapped(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(_mapped(change, item) for item in value)
    return change(value) if isinstance(value, Tensor) else value


class _Blanks(torch_bridge.Running):
    """A mock of a running call, whose tensors hold dummy values that the operator accepts."""

    def __init__(
        self, operator: str, arguments: Arguments, numbers: dict[int, float], device: str
    ) -> None:
        self._operator, self._arguments, self._device = operator, arguments, device
        operands: Any = dict(numbers)
        for value in arguments.values():
            for item in value if isinstance(value, tuple) else (value,):
                if isinstance(item, Tensor) and item.argument.is_read:
                    operands[item.argument.operand] = self._blank(item)
        super().__init__(operands)

    def tensor(self, view: Tensor) -> torch.Tensor:
        blank: torch.Tensor = self.operands[view.argument.operand]
        return blank

    def _blank(self, view: Tensor) -> torch.Tensor:
        dtype, operator = torch_bridge.torch_dtype(view.dtype), self._operator
        blank = torch.empty(view.shape, dtype=dtype, device=self._device)
        if operator == "internal_scaled_mm" and view.rank == 2 and view.strides[0] == 1:
            blank = blank.view(view.shape[::-1]).T  # One operand must be column-major.
        if self._device == "meta":
            return blank
        if operator.startswith("linalg_tensor"):
            # These operators reshape the tensor into a matrix, so random values keep it invertible.
            generator = torch.Generator().manual_seed(0)
            drawn = torch.rand(view.shape, generator=generator, dtype=torch.float32, device="cpu")
            return blank.copy_(drawn)
        if operator == "linalg_lstsq" and not self._arguments["residuals"].size:
            return blank.zero_()  # Only a matrix of full rank has residuals.
        if operator == "rrelu_with_noise" and view.dtype.is_float:
            return blank.fill_(-1)  # Noise is drawn only for negative values.
        if exceptions.INVERTS.search(operator) and view.rank > 1 and "pivots" not in view.name:
            blank.zero_().diagonal(0, -2, -1).fill_(1)
            return blank
        is_index = _holds_positions(view) or operator.startswith("internal_convert_indices")
        return blank.fill_(0 if is_index else 1)

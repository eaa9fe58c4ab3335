"""Operators written as plain PyTorch functions, which are called formulas.

A formula is passed the arguments that it names. The formula returns the new values of the tensors
that its operator writes, in the order of the parameters, or writes them itself and returns `None`.

Run on float64 tensors, a formula is the reference for every other slot. Run on the call's own
dtypes, it is the baseline in `infini bench`. Autograd differentiates formulas, so a formula must
not overwrite a result that a derivative needs.

A formula of a line or two is declared with its contract. The others are in this package's modules.
"""

from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple, TypeVar

import torch

from infini.core.contract import CONTRACTS, Contract, named_parameters
from infini.core.tensor import Tensor
from infini.dispatch import torch_bridge
from infini.dispatch.call import Call
from infini.runtime.plan import Work

Function = TypeVar("Function", bound=Callable[..., Any])


class Formula(NamedTuple):
    function: Callable[..., Any]
    other_slots: tuple[int, ...]
    names: tuple[str, ...] | None = None
    """The names of the arguments that the formula takes, if they are not those of its
    parameters."""

    def plan(self, call: Call) -> Work:
        return torch_bridge.work(call, self.runner(call))

    def runner(self, call: Call) -> Callable[[torch_bridge.Running], None]:
        names = named_parameters(self.function) if self.names is None else self.names
        inputs = [call.arguments[name] for name in names or ()]
        signature = max(call.contract.signatures, key=len)
        written = [call.arguments[p.name] for p in signature if p.type in ("out", "inout")]
        written = [tensor for tensor in written if tensor is None or tensor.argument.is_written]

        def run(running: torch_bridge.Running) -> None:
            results = self.function(*map(running.value, inputs))
            if call.contract.definition:
                results = _as_outputs(call, results, written)
            results = (results,) if isinstance(results, torch.Tensor) else results or ()
            for tensor, result in zip(
                written[len(written) - len(results) :], results, strict=False
            ):
                if tensor is not None and result is not None:
                    running.tensor(tensor).copy_(result)

        return run


def _as_outputs(call: Call, results: Any, outputs: list[Tensor]) -> list[torch.Tensor]:
    """Checks the results of a user's reference function, and reshapes them like the outputs.

    A result may omit a reduced last axis of size 1, but may not rely on broadcasting.
    """
    found = list(results) if isinstance(results, tuple | list) else [results]
    if len(found) != len(outputs) or not all(isinstance(x, torch.Tensor) for x in found):
        rule = f"a torch tensor for each of its {len(outputs)} outputs"
        got = ", ".join(type(result).__name__ for result in found)
        raise TypeError(f"{call.name}: `reference` needs to return {rule}, got {got}")
    for result, out in zip(found, outputs, strict=True):
        if out.shape not in (result.shape, (*result.shape, 1)):
            rule = f"shape {out.shape} for `{out.name}`"
            got = str(tuple(result.shape))
            raise ValueError(f"{call.name}: `reference` needs to return {rule}, got {got}")
    return [result.reshape(out.shape) for result, out in zip(found, outputs, strict=True)]


FORMULAS = {
    name: Formula(MethodType(contract.torch_formula, torch), ())
    for name, contract in CONTRACTS.items()
    if contract.torch_formula
}


def formula_of(contract: Contract) -> Formula | None:
    """Returns the operator's formula. The formula of a user's operator is its reference."""
    definition = contract.definition
    if definition is None or definition.reference is None:
        return FORMULAS.get(contract.name)
    names = tuple(p.name for p in definition.signature if p.type != "out")
    return Formula(definition.reference, (), names)


def formula(*other_slots: int) -> Callable[[Function], Function]:
    """Returns a decorator that registers a function as the formula of the operator of that name.

    The formula serves slot 8, and also `other_slots`.
    """

    def register(function: Function) -> Function:
        FORMULAS[function.__name__] = Formula(function, other_slots)
        return function

    return register


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """Converts the tensor to the dtype that kernels compute in."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def signed(tensor: torch.Tensor) -> torch.Tensor:
    """Views a uint16, uint32 or uint64 tensor as signed, and returns other tensors unchanged.

    torch has little arithmetic for those dtypes, and signed arithmetic wraps to the same bits.
    """
    return viewed_as(tensor, _SIGNED.get(tensor.dtype, tensor.dtype))


def viewed_as(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Returns the tensor viewed as `dtype`, or the tensor itself if it has that dtype already.

    `Tensor.view(dtype)` would detach the tensor from autograd even in that case.
    """
    return tensor if tensor.dtype == dtype else tensor.view(dtype)

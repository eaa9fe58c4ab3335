"""Matches and checks a call from metadata alone: tensors may be fake, and sizes symbolic."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from infini.core import dtypes, platforms
from infini.core.contract import Contract
from infini.core.errors import InvalidArgument
from infini.core.tensor import Argument, Integer, Library, Number, Tensor, Unreadable
from infini.dispatch import torch_bridge
from infini.dispatch.call import Call
from infini.integrations.dispatcher import shapes
from infini.runtime import readers


class _CallWithoutAddresses(Call):
    def _judge_overlap(self) -> None:
        """Does nothing, since the launcher checks overlap and devices when the call runs."""


class Binding(torch_bridge.Running):
    """A checked call, `call`, together with the actual values of its arguments. Tensors from
    libraries other than torch are copied."""

    def __init__(
        self, contract: Contract, arguments: Sequence[Any], keywords: Mapping[str, Any]
    ) -> None:
        super().__init__(())
        self.foreign: list[Tensor] = []
        self._whole: list[Tensor] = []
        self._stream = keywords.get("stream")
        try:
            values = [self._describe(value) for value in (*arguments, *keywords.values())]
            match = contract.match(values, list(keywords))
            for parameter, place in match.places:
                if parameter.type in ("~int", "float") and place is not None:
                    values[place] = self._with_example_value(values[place])
            self.call: Call = _CallWithoutAddresses(contract, match, values, len(self.operands))
        except InvalidArgument as refusal:
            raise refusal.for_operator(contract.name) from None

    def _describe(self, value: Any, is_in_list: bool = False) -> Any:
        operand = len(self.operands)
        if isinstance(value, list | tuple):
            return tuple(self._describe(item, is_in_list=True) for item in value)
        if (
            isinstance(value, torch.Tensor)
            and value.layout == torch.strided
            and not value.is_nested
        ):
            return self._describe_tensor(value)
        if isinstance(value, torch.SymInt) and not is_in_list:
            self.operands += (value,)
            return Integer(operand, value)  # type: ignore[arg-type]
        if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            value = value.node.pytype(value)
        value = readers.exported(value, self._stream)
        described = readers.describe(value, operand)
        if isinstance(described, Number):
            plain = int(value) if type(described) is Integer else float(value)
            if is_in_list:
                return plain
            self.operands += (plain,)
        elif isinstance(described, Tensor):
            handle = int(self._stream) if isinstance(self._stream, numbers.Integral) else None
            with (
                torch.utils._python_dispatch._disable_current_modes(),
                torch_bridge.on_stream(described.argument.device, handle),
            ):
                copy = torch_bridge.Running((*self.operands, value)).tensor(described).clone()
            self.foreign.append(described := self._describe_tensor(copy))
        return described

    def _describe_tensor(self, tensor: torch.Tensor) -> Any:
        name = str(tensor.dtype).removeprefix("torch.")
        if name not in dtypes.BY_NAME:
            return Unreadable(TypeError, f"its dtype, {name}, is not supported")
        argument = Argument(len(self.operands), Library.TORCH, platforms.HOST, 0, True)
        self.operands += (tensor,)
        self._whole.append(
            Tensor(argument, dtypes.BY_NAME[name], shapes.for_checks(tensor.shape), tensor.stride())
        )
        return self._whole[-1]

    def _with_example_value(self, number: Any) -> Any:
        """Replaces a symbolic integer by its example value, or by 1 if it has none. Checking the
        symbol would add guards, and the real number is checked at run time anyway."""
        if type(number) is Integer and isinstance(symbol := self.value(number), torch.SymInt):
            return Integer(number.operand, 1 if symbol.node.hint is None else symbol.node.hint)
        return number

    def allocate(self, names: Sequence[str]) -> list[torch.Tensor]:
        """Allocates the named outputs. An output that the call does not return is left empty."""
        first = self.tensor(self.call.tensors[0])
        pending = self.call.pending
        made = {
            out.name: first.new_empty(
                shapes.for_torch(out.shape), dtype=torch_bridge.torch_dtype(out.dtype)
            )
            for out in pending
        }
        self.operands += tuple(made.values())
        self._whole += pending
        return [made[name] if name in made else first.new_empty(0) for name in names]

    def tensor(self, view: Tensor) -> torch.Tensor:
        source: torch.Tensor = self.operands[view.argument.operand]
        if view in self._whole:
            return source
        start = source.storage_offset() + view.offset // view.dtype.size
        tensor = source.as_strided(view.shape, view.strides, start)
        dtype = torch_bridge.torch_dtype(view.dtype)
        return tensor if tensor.dtype is dtype else tensor.view(dtype)

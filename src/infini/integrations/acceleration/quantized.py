"""A quantised weight that stands where a model's float weight stood.

The replaced layers read its packed form. To all other code it is a read-only tensor of the old
shape and dtype, which is dequantised for each use, so every path that falls back to torch is right.
"""

import contextlib
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.utils._pytree import tree_map_only

from infini import ops
from infini.formats.packed import PackedWeight
from infini.integrations.acceleration import devices, pickles
from infini.runtime import recording

_ATEN: Any = torch.ops.aten
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
Form = tuple[str, int, int, bool]


class _ReadOnly(Tensor):
    """A view of a quantised weight. It holds a copy of the values, so a write would be lost."""

    _PICKLED_AS = "read-only tensor"
    held: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, held: Tensor) -> Any:
        facts: dict[str, Any] = {"dtype": held.dtype, "device": held.device}
        self = Tensor._make_wrapper_subclass(cls, held.shape, held.stride(), **facts)
        self.held = held
        return self

    def __init__(self, *arguments: object) -> None:
        super().__init__()
        # The storage has a size and no memory, so code that skips dispatch would read address 0.
        torch._C._set_throw_on_mutable_data_ptr(self)

    def _arguments(self) -> tuple[Any, ...]:
        """Returns the arguments of `__new__` that follow `held`."""
        return ()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = {"_is_param": isinstance(self, torch.nn.Parameter)}
        return pickles.rebuild, (self._PICKLED_AS, self.held, *self._arguments()), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        copy = type(self)(self.held.clone(), *self._arguments())
        copy.__setstate__(self.__reduce_ex__(0)[2])
        return copy

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.held)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["held"], self._arguments()

    @classmethod
    def __tensor_unflatten__(cls, tensors: dict[str, Tensor], rest: Any, *geometry: object) -> Any:
        return cls(tensors["held"], *rest)

    data = property(Tensor.detach, lambda self, new: _refuse_change(self))

    def dequantize(self) -> Tensor:
        return self.held

    def share_memory_(self) -> Any:
        self.held.share_memory_()  # type: ignore[no-untyped-call]
        return self

    def is_shared(self) -> Any:
        return self.held.is_shared()  # type: ignore[no-untyped-call]

    def __dlpack__(self, **options: Any) -> Any:
        """Exports a copy of the values."""
        return self.dequantize().clone().__dlpack__(**options)

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        values = self.dequantize().numpy(force=force)
        values.flags.writeable = False
        return values

    def _shortcut(self, function: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        """Returns the result of a call on this tensor, if that needs no dequantised copy."""
        return None

    @classmethod
    # Dynamo would trace this method when a graph break leaves the call outside the graph.
    @_disable_dynamo
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords, (first, *rest) = keywords or {}, arguments or (None,)
        if not isinstance(first, _ReadOnly):
            return _on_values(function, arguments, keywords)
        # A view is an inference tensor only if its base is one.
        switches = function.is_view and first.is_inference() != torch.is_inference_mode_enabled()
        with torch.inference_mode(first.is_inference()) if switches else contextlib.nullcontext():
            if (result := first._shortcut(function, rest, keywords)) is not None:
                return result
            results = _on_values(function, arguments, keywords)
            return tree_map_only(Tensor, _ReadOnly, results) if function.is_view else results


def _on_values(function: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    for place, parameter in enumerate(function._schema.arguments):
        if parameter.is_write:
            value = arguments[place] if place < len(arguments) else keywords.get(parameter.name)
            tree_map_only(_ReadOnly, _refuse_change, value)
    given = tree_map_only(_ReadOnly, lambda each: each.dequantize(), (arguments, keywords))
    return function(*given[0], **given[1])


def _refuse_change(weight: Tensor) -> NoReturn:
    raise RuntimeError("a quantised weight cannot be changed; call infini.restore(model) first")


class QuantizedWeight(_ReadOnly):
    """`held` is the packed data. Pickles hold the arguments of `__new__`."""

    _PICKLED_AS = "quantized weight"
    form: Form
    """The packed weight's format, rows and columns, and whether this tensor is its transpose."""

    def __new__(cls, held: Tensor, form: Form, dtype: torch.dtype) -> Any:
        _, rows, columns, is_transposed = form
        shape = (columns, rows) if is_transposed else (rows, columns)
        strides = (1, columns) if is_transposed else (columns, 1)
        self = Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=held.device)
        self.held, self.form = held, form
        return self

    def _arguments(self) -> tuple[Any, ...]:
        return self.form, self.dtype

    def _move(self, floats: Tensor) -> None:
        """`Module.to` assigns to `data` what a device without our kernels has made of it."""
        if floats.device == self.device:
            _refuse_change(self)
        parameter = torch.nn.Parameter(floats, requires_grad=False)
        torch.utils.swap_tensors(self, parameter)  # type: ignore[no-untyped-call]

    data = property(Tensor.detach, _move)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{self.form[0]} weight, standing for {self.dtype} {list(self.shape)}>"

    def _look_up(self, ids: Tensor) -> Tensor:
        out = torch.empty((*ids.shape, self.form[2]), dtype=self.dtype, device=ids.device)
        with recording.paused():
            ops.quantized_embedding(ids, packed_form(self), out)
        return out

    def dequantize(self) -> Tensor:
        values = self._look_up(torch.arange(self.form[1], device=self.device))
        return values.t() if self.form[3] else values

    def _shortcut(self, function: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        format, rows, columns, is_transposed = self.form
        if function in (_ATEN.detach.default, _ATEN.alias.default):
            return QuantizedWeight(self.held, self.form, self.dtype)
        if function is _ATEN.t.default:  # Autograd then saves the packed form.
            form = format, rows, columns, not is_transposed
            return QuantizedWeight(self.held, form, self.dtype)
        if function is _ATEN._to_copy.default:
            dtype, device = (keywords.get(key) or getattr(self, key) for key in ("dtype", "device"))
            if dtype in _FLOATS and device != self.device and not devices.objection(device):
                held = self.held.to(device, non_blocking=keywords.get("non_blocking", False))
                return QuantizedWeight(held, self.form, dtype)
            if dtype in _FLOATS and device == self.device and dtype is not self.dtype:
                return QuantizedWeight(self.held, self.form, dtype)
        if function is _ATEN.embedding.default and not is_transposed:
            return self._look_up(arguments[0])
        return None


class QuantizedExperts(QuantizedWeight):
    """Stands for `[experts, rows, columns]`. Its `form` has the rows of all the experts."""

    _PICKLED_AS = "quantized experts"

    def __new__(cls, held: Tensor, form: Form, dtype: torch.dtype, experts: int) -> Any:
        shape = experts, form[1] // experts, form[2]
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=held.device)
        self.held, self.form = held, form
        return self

    def _arguments(self) -> tuple[Any, ...]:
        return self.form, self.dtype, len(self)

    def dequantize(self) -> Tensor:
        return super().dequantize().view(self.shape)

    def _shortcut(self, function: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        """Returns the result of a call that needs no full dequantised copy, or `None`. Experts stay
        packed only on the CPU, since only there does our kernel replace them."""
        experts, rows, _ = self.shape
        if function in (_ATEN.detach.default, _ATEN.alias.default):
            return QuantizedExperts(self.held, *self._arguments())
        if function is _ATEN._to_copy.default:
            dtype, device = (keywords.get(key) or getattr(self, key) for key in ("dtype", "device"))
            if dtype in _FLOATS and device == self.device and dtype is not self.dtype:
                return QuantizedExperts(self.held, self.form, dtype, experts)
        # transformers' `eager` code takes one expert at a time.
        if function is _ATEN.select.int and arguments[0] == 0 and 0 <= arguments[1] < experts:
            first = arguments[1] * rows
            return _ReadOnly(self._look_up(torch.arange(first, first + rows, device=self.device)))
        return None


pickles.BUILDERS.update(
    {kind._PICKLED_AS: kind for kind in (_ReadOnly, QuantizedWeight, QuantizedExperts)}
)


def packed_form(weight: QuantizedWeight) -> PackedWeight:
    """Returns the weight as operators take it. Dynamo would put a method's call in its graph."""
    format, rows, columns, _ = weight.form
    return PackedWeight(weight.held, None, format, rows, columns)

"""Computes gradients by differentiating an operator's PyTorch formula.

The forward pass runs the usual slot. The backward pass runs the formula anew, inside an operator of
its own, because a compiler cannot trace a formula that reads lengths from tensors.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map_only

from infini.backends import aten
from infini.backends.aten.formulas import formula_of
from infini.core.contract import Arguments, call_by_name
from infini.core.errors import InvalidArgument
from infini.dispatch.torch_bridge import in_plain_memory
from infini.integrations.dispatcher import views
from infini.integrations.dispatcher.binding import Binding
from infini.integrations.dispatcher.schemas import Overload

_KEYS = torch._C.DispatchKey
_AUTOGRAD_KEYS = (_KEYS.AutogradFunctionality, _KEYS.AutogradOther, _KEYS.ADInplaceOrView)


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    items = (item for value in values for item in (value if isinstance(value, list) else [value]))
    return [item for item in items if isinstance(item, Tensor)]


class _Saved:
    """A placeholder for a tensor that autograd has saved for the backward pass."""


def _with_tensors(named: Arguments, tensors: Iterable[Any]) -> Arguments:
    """Returns the arguments with their tensors replaced by `tensors`, in `tensors_in` order."""
    remaining = iter(tensors)
    return {
        name: tree_map_only((Tensor, _Saved), lambda _: next(remaining), value)
        for name, value in named.items()
    }


def _has_tangents(values: Iterable[Any]) -> bool:
    return forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(tensor).tangent is not None  # type: ignore[no-untyped-call]
        for tensor in tensors_in(values)
    )


def are_needed(values: Sequence[Any]) -> bool:
    if torch.is_grad_enabled() and torch._C._any_requires_grad(*values):
        return True
    return _has_tangents(values)


def need_formula(named: Arguments) -> bool:
    """Whether the forward pass also has to run the formula. That is so for forward-mode autograd
    and `torch.func`, and for dropout, where a second run would draw another mask."""
    is_transformed = torch._C._are_functorch_transforms_active() or _has_tangents(named.values())
    return is_transformed or bool(named.get("dropout_p"))


def run_formula(overload: Overload, named: Arguments) -> list[Tensor]:
    """Returns the overload's results, computed by its PyTorch formula so that autograd sees it."""
    written = overload.written
    dense = {
        name: value if name in written else tree_map_only(Tensor, _dense, value)
        for name, value in named.items()
    }
    binding = Binding(overload.contract, (), overload.folded(dense))
    outputs = binding.allocate(overload.returned)
    call = binding.call
    aten.load_formulas()
    while (formula := formula_of(call.contract)) is None:
        if call.contract.target is None:
            lacked = "`reference`" if call.contract.definition else "PyTorch slot"
            raise NotImplementedError(f"{call.name}: it has no {lacked}, and so no gradients")
        call = call.redirected()
    with torch._C._DisableAutocast():
        formula.runner(call)(binding)
    return outputs


def _dense(tensor: Tensor) -> Tensor:
    """Returns the tensor in contiguous memory. An adapter makes views with `as_strided`, whose
    gradient is right for contiguous tensors."""
    return in_plain_memory(tensor).contiguous()


def _compute(
    overload: Overload, named: Arguments, incoming: Sequence[Tensor], wanted: Sequence[bool]
) -> list[Tensor]:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Each argument gets its own alias, so a tensor that is passed twice gets two gradients.
        tensors = [tensor.view_as(tensor) for tensor in tensors_in(named.values())]
        named = _with_tensors(named, tensors)
        written = (name for name in overload.written if named[name] is not None)
        named.update({name: in_plain_memory(named[name].clone()) for name in written})
        outputs = run_formula(overload, named)
    inputs = list(itertools.compress(tensors, wanted))
    is_connected = [output.requires_grad for output in outputs]
    if not any(is_connected):
        return [torch.zeros_like(tensor) for tensor in inputs]
    found = torch.autograd.grad(
        list(itertools.compress(outputs, is_connected)),
        inputs,
        list(itertools.compress(incoming, is_connected)),
        create_graph=create_graph,
        materialize_grads=True,
    )
    return list(found)


def compute_in_kernel(
    overload: Overload, named: Arguments, incoming: Sequence[Tensor], wanted: Sequence[bool]
) -> list[Tensor]:
    """Computes the gradients from inside a dispatcher kernel. The dispatcher may have switched
    autograd off on its way there, so this switches it back on."""
    with contextlib.ExitStack() as stack, torch.no_grad():
        for key in _AUTOGRAD_KEYS:
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        pairs = zip(tensors_in(named.values()), wanted, strict=True)
        leaves = [tensor.detach().requires_grad_(is_wanted) for tensor, is_wanted in pairs]
        found = _compute(overload, _with_tensors(named, leaves), incoming, wanted)
        return [gradient.clone(memory_format=torch.contiguous_format) for gradient in found]


class _Operator(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Callable[[], Any], differentiate: Any, *tensors: Tensor) -> Any:
        ctx.differentiate = differentiate
        ctx.save_for_backward(*tensors)
        return run()

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> Any:
        wanted = list(ctx.needs_input_grad[2:])
        found = iter(ctx.differentiate(ctx.saved_tensors, list(incoming), wanted))
        return None, None, *[next(found) if is_wanted else None for is_wanted in wanted]


def record(run: Callable[[], Any], backward: Any, overload: Overload, named: Arguments) -> Any:
    """Calls `run` and returns its results, recorded as a node of the autograd graph."""
    if overload.written:  # Save copies, since the call may overwrite what the backward pass needs.
        outputs = {parameter.name for parameter in overload.parameters if parameter.type == "out"}
        named = {
            name: tree_map_only(Tensor, torch.empty_like if name in outputs else torch.clone, value)
            for name, value in _with_substitutes(overload, named).items()
        }
    # The template holds no tensors, so that autograd can free those in `save_for_backward`.
    template = _with_tensors(named, itertools.repeat(_Saved()))
    differentiate = functools.partial(_differentiate, backward, overload, template)
    return _Operator.apply(run, differentiate, *tensors_in(named.values()))  # type: ignore[no-untyped-call]


def _with_substitutes(overload: Overload, named: Arguments) -> Arguments:
    """The arguments that slots get if written tensors share memory. These give the same result on
    copies, which share none."""
    contract = overload.contract
    if contract.find_sharing is None:
        return named
    binding = Binding(contract, (), overload.folded(named))
    written = binding.call.written
    starts = views.first_at_each_start(list(map(binding.tensor, written)))
    for view, start in zip(written, starts, strict=True):
        view.argument.address = start  # A fake tensor has none, and only equality matters.
    try:
        sharing = call_by_name(contract.find_sharing, binding.call.arguments)
    except InvalidArgument as refusal:
        raise refusal.for_operator(contract.name) from None
    substitutes = sharing.arguments if sharing else {}
    return named | {name: binding.tensor(view) for name, view in substitutes.items()}


def _differentiate(
    backward: Any,
    overload: Overload,
    template: Arguments,
    tensors: Sequence[Tensor],
    incoming: list[Tensor],
    wanted: list[bool],
) -> Any:
    named = _with_tensors(template, tensors)
    if torch.is_grad_enabled():  # The backward pass is itself being differentiated.
        return _compute(overload, named, incoming, wanted)
    return backward(incoming, wanted, *named.values())

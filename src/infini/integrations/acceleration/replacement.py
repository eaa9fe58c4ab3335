"""What stands in for a module's `forward`, and when it has to step aside."""

import weakref
from typing import Any, ClassVar, TypeGuard

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as hooks
from torch.utils._device import DeviceContext

REFUSALS = (TypeError, ValueError, NotImplementedError)
"""An operator raises these before it writes anything, so the original path can still run."""


class Replacement:
    """Goes into one module's `__dict__` as `forward`. This base runs the original."""

    operators: ClassVar[tuple[str, ...]] = ()

    def __init__(self, module: nn.Module) -> None:
        # A cycle would keep the weights alive after `del model`.
        self._module = weakref.ref(module)

    def __reduce__(self) -> tuple[Any, ...]:
        """Binds the replacement in a copied or unpickled model to that model's module."""
        return type(self), (self.module(),)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        module = self.module()
        return type(module).forward(module, *arguments, **keywords)

    @property
    def __wrapped__(self) -> Any:
        """For `inspect.signature`."""
        module = self.module()
        return type(module).forward.__get__(module)

    @property
    def __code__(self) -> Any:
        """For `torch.export`."""
        return self.__wrapped__.__code__

    def module(self) -> Any:
        module = self._module()
        if module is None:
            raise ReferenceError("an accelerated `forward` was called after its module was deleted")
        return module

    @classmethod
    def objection(cls, module: Any) -> str | None:
        """Why no call of this module could be served."""
        return None


class Unary(Replacement):
    """For a module that maps one tensor to another."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        module = self.module()
        result = None
        if len(arguments) == 1 and not keywords and is_plain(x := arguments[0]):
            if is_unobserved():
                result = self.serve(module, x)
            elif _is_compiled_for_this_process():
                result = self.serve_compiled(module, x)
        return type(module).forward(module, *arguments, **keywords) if result is None else result

    def serve_compiled(self, module: Any, x: Tensor) -> Tensor | None:
        """By default the original, which the compiler can fuse with its neighbours."""
        return None

    def serve(self, module: Any, x: Tensor) -> Tensor | None:
        """`None` asks for the original."""
        if torch.is_autocast_enabled("cpu") or needs_gradients(module, x):
            return None
        return self.compute(module, x)

    def compute(self, module: Any, x: Tensor) -> Tensor | None:
        """`serve`, where neither gradients nor autocast are in play."""
        raise NotImplementedError


def is_unobserved() -> bool:
    """Whether nothing records or transforms torch's operators, which ours would go around."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._get_tracing_state()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or (torch._C._len_torch_function_stack() and _has_function_mode())
    )


def _is_compiled_for_this_process() -> bool:
    """An exported program has to run where our operators are not installed."""
    return torch.compiler.is_dynamo_compiling() and not (
        torch.compiler.is_exporting()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._len_torch_function_stack()
    )


def _has_function_mode() -> bool:
    modes = torch.overrides._get_current_function_mode_stack()  # type: ignore[no-untyped-call]
    return any(type(mode) is not DeviceContext for mode in modes)


def is_plain(value: object) -> TypeGuard[Tensor]:
    return type(value) is Tensor and value.is_cpu


def needs_gradients(module: nn.Module, x: Tensor) -> bool:
    if not torch.is_grad_enabled():
        return False
    if x.requires_grad or any(parameter.requires_grad for parameter in module.parameters()):
        return True
    # A weight may also be a buffer, or an attribute that something else computed.
    others = (*module.buffers(), *vars(module).values())
    return any(isinstance(other, Tensor) and other.requires_grad for other in others)


def can_fuse() -> bool:
    """Whether a module may run its children with `apply`."""
    return not (
        torch.is_grad_enabled()
        or torch.is_autocast_enabled("cpu")
        or hooks._global_forward_hooks
        or hooks._global_forward_pre_hooks
    )


def unhooked(child: nn.Module) -> object:
    """The child's replacement, if calling the child would run nothing else."""
    state = child.__dict__
    return None if state["_forward_hooks"] or state["_forward_pre_hooks"] else state.get("forward")


def apply(child: nn.Module, x: Tensor) -> Tensor:
    """`child(x)`, less the cost of `Module.__call__` and of the checks that `can_fuse` made."""
    forward = unhooked(child)
    if isinstance(forward, Unary) and type(x) is Tensor:
        result = forward.compute(child, x)
        if result is not None:
            return result
    return child(x)  # type: ignore[no-any-return]

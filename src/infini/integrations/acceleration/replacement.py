"""What stands in for a module's `forward`, and when it has to step aside."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, TypeGuard

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as hooks
from torch.utils._device import DeviceContext

from infini.core.errors import Refusal
from infini.integrations.acceleration import devices

REFUSALS = (Refusal,)
"""An operator raises these before it writes anything, so the original path can still run."""


class Replacement:
    """Goes into one module's `__dict__` as `forward`. This base runs the original."""

    operators: ClassVar[tuple[str, ...]] = ()
    """Those that it may call on the CPU."""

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
            raise ReferenceError("an accelerated method was called after its module was deleted")
        return module

    @classmethod
    def objection(cls, module: Any) -> str | None:
        """Why no call of this module could be served."""
        return None

    @classmethod
    def on_accelerator(cls, module: Any) -> tuple[str, ...]:
        """The operators that it calls there: only those that save launches or bytes.

        What torch does in one kernel is left to torch, whose launch takes the host less time.
        """
        return ()

    @classmethod
    def absorbed(cls, module: Any) -> dict[str, tuple[str, ...]]:
        """The children whose work it does itself, by name, and the operators that do it."""
        return {}


class Whole(Replacement):
    """For a module that is served on the CPU alone, by a `run` with the parameters of `forward`."""

    run: Callable[..., Any]
    """Takes the module first. `None` asks for the original."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        module = self.module()
        if is_unobserved() and _binds(type(self).run, len(arguments) + 2, *keywords):
            result = self.run(module, *arguments, **keywords)
            if result is not None:
                return result
        return type(module).forward(module, *arguments, **keywords)


@functools.lru_cache(256)
def _binds(function: Callable[..., Any], count: int, *names: str) -> bool:
    """Whether the function takes `count` arguments by position and these by name."""
    try:
        inspect.signature(function).bind(*range(count), **dict.fromkeys(names))
    except TypeError:
        return False
    return True


class Unary(Replacement):
    """For a module that maps one tensor to another."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        module = self.module()
        result = None
        is_unary = len(arguments) == 1 and not keywords and type(x := arguments[0]) is Tensor
        if is_unary and ((is_cpu := x.is_cpu) or self.on_accelerator(module)):
            if is_unobserved():
                result = self.serve(module, x) if is_cpu or is_plain(x) else None
            elif _is_compiled_for_this_process():
                result = self.serve_compiled(module, x)
        return type(module).forward(module, *arguments, **keywords) if result is None else result

    def serve_compiled(self, module: Any, x: Tensor) -> Tensor | None:
        """By default the original, which the compiler can fuse with its neighbours."""
        return None

    def serve(self, module: Any, x: Tensor) -> Tensor | None:
        """`None` asks for the original."""
        if is_autocast(x) or needs_gradients(module, x):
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
        # In torch 2.10 and 2.11, Dynamo answers `is_exporting()` with true whenever it traces.
        torch.compiler._is_exporting_flag
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or (torch._C._len_torch_function_stack() and _has_function_mode())
    )


def _has_function_mode() -> bool:
    modes = torch.overrides._get_current_function_mode_stack()  # type: ignore[no-untyped-call]
    return any(type(mode) is not DeviceContext for mode in modes)


def is_plain(value: object) -> TypeGuard[Tensor]:
    """Whether it is an ordinary tensor, on a device that has our kernels."""
    return type(value) is Tensor and (value.is_cpu or not devices.objection(value.device))


def is_autocast(x: Tensor) -> bool:
    """For a plain tensor. torch raises for a device that has no autocast, such as `meta`."""
    # The first test takes a third of the time of the second.
    return torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(x.device.type)


def needs_gradients(module: nn.Module, x: Tensor) -> bool:
    if not torch.is_grad_enabled():
        return False
    if x.requires_grad or any(parameter.requires_grad for parameter in module.parameters()):
        return True
    # A weight may also be a buffer, or an attribute that something else computed.
    others = (*module.buffers(), *vars(module).values())
    return any(isinstance(other, Tensor) and other.requires_grad for other in others)


def is_inference(module: nn.Module, *inputs: object) -> bool:
    """Whether the inputs are ordinary CPU tensors, with no gradients or autocast in play."""
    return all(
        type(x) is Tensor
        and x.is_cpu
        and x.layout is torch.strided
        and not (is_autocast(x) or needs_gradients(module, x))
        for x in inputs
    )


def has_global_hooks() -> bool:
    return bool(hooks._global_forward_hooks or hooks._global_forward_pre_hooks)


def can_fuse(x: Tensor) -> bool:
    """Whether a module that is given `x` may run its children with `apply`."""
    return not (
        torch.is_grad_enabled()
        or (torch._C._is_any_autocast_enabled() and is_autocast(x))
        or hooks._global_forward_hooks
        or hooks._global_forward_pre_hooks
    )


def unhooked(child: nn.Module) -> object:
    """The child's replacement, if calling the child would run nothing else."""
    state = child.__dict__
    return None if state["_forward_hooks"] or state["_forward_pre_hooks"] else state.get("forward")


def apply(child: nn.Module, x: Tensor) -> Tensor:
    """`child(x)`, less the cost of `Module.__call__` and of the checks that `can_fuse` made."""
    state = child.__dict__  # This is `unhooked`, without the cost of a call.
    forward = (
        None if state["_forward_hooks"] or state["_forward_pre_hooks"] else state.get("forward")
    )
    if isinstance(forward, Unary) and type(x) is Tensor:
        if not (x.is_cpu or forward.on_accelerator(child)):
            return type(child).forward(child, x)  # type: ignore[no-any-return]
        result = forward.compute(child, x)
        if result is not None:
            return result
    return child(x)  # type: ignore[no-any-return]

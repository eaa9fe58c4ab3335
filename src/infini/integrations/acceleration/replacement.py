"""Base classes that replace a module's `forward`, and the checks for when the original must run."""

import copy
import functools
import inspect
import types
import weakref
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeGuard

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as hooks
from torch.utils._device import DeviceContext

from infini.core.errors import Refusal
from infini.integrations.acceleration import devices, originals, pickles

REFUSALS = (Refusal,)
"""An operator raises these before it writes anything, so the original code can still run."""

INSTALLED = "_infini_forward"
"""The attribute that finds a module's replacement again after other code has wrapped `forward`."""


class Replacement:
    """A callable that is stored as one module's `forward` attribute, where it hides the method of
    the module's class. Subclasses call our operators, and this base class runs the hidden method.

    Other code can inspect and wrap a replacement as if it were that bound method.
    """

    # These are slots because `functools.wraps` copies whatever is in `__dict__` to the wrapper.
    __slots__ = ("__dict__", "__weakref__", "_module", "kept", "original")

    operators: ClassVar[tuple[str, ...]] = ()
    """The names of the operators that the replacement may call on the CPU."""
    options: Mapping[str, object] = {}
    """The keywords of `accelerate` that ask for this replacement. A pickle keeps them."""
    kept: Any
    """What a subclass keeps between calls that no wrapper or copy may share."""

    def __init__(self, module: nn.Module) -> None:
        # A strong reference would make a cycle, which keeps the weights alive after `del model`.
        self._module = weakref.ref(module)
        self.original = originals.original_of(module)
        forward = type(module).forward
        for name in functools.WRAPPER_ASSIGNMENTS:
            if hasattr(forward, name):
                setattr(self, name, getattr(forward, name))

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle does not name this class. The version that loads it chooses the class anew."""
        module = self.module()
        if vars(module).get(INSTALLED) is not self:
            return pickles.rebuild, ("original forward", module)
        return pickles.rebuild, ("forward", module, dict(self.options))

    def __copy__(self) -> "Replacement":
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> "Replacement":
        module = copy.deepcopy(self.module(), memo)
        return memo.get(id(self)) or type(self)(module)

    def reduce_module(self, protocol: int) -> tuple[Any, ...]:
        """Serves as the module's `__reduce_ex__`, so that each copy gets its own replacement.
        A shallow copy would otherwise share this one, and so run the module that it copies."""
        module = self.module()
        cls: Any = type(module)
        make, arguments, state, *rest = cls.__reduce_ex__(module, protocol)
        if type(state) is dict:
            state = {name: value for name, value in state.items() if name != "__reduce_ex__"}
        return pickles.rebuild, ("module", make, arguments), state, *rest

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        module = self.module()
        return type(module).forward(module, *arguments, **keywords)

    @property
    def __self__(self) -> Any:
        return self.module()

    @property
    def __func__(self) -> Any:
        """A wrapper that binds this to the module again still runs the replacement."""
        forward = type(self.module()).forward

        @functools.wraps(forward)
        def function(module: Any, /, *arguments: Any, **keywords: Any) -> Any:
            if (replacement := vars(module).get(INSTALLED)) is None:
                return type(module).forward(module, *arguments, **keywords)
            return replacement(*arguments, **keywords)

        return function

    @property
    def __wrapped__(self) -> Any:
        """The hidden method, which `inspect.signature` and `inspect.getsource` look for here."""
        module = self.module()
        return type(module).forward.__get__(module)

    # A `__getattr__` for these would slow down every other attribute.
    __code__ = property(lambda self: self.__wrapped__.__code__)
    __defaults__ = property(lambda self: self.__wrapped__.__defaults__)
    __kwdefaults__ = property(lambda self: self.__wrapped__.__kwdefaults__)
    __globals__ = property(lambda self: self.__wrapped__.__globals__)

    def can_bypass(self, module: nn.Module) -> bool:
        """Whether the code whose work this replacement does is still unpatched."""
        return self.original.is_run_by(module)

    def release(self) -> None:
        """Drops any weights kept between calls, since they may have been replaced."""

    def module(self) -> Any:
        module = self._module()
        if module is None:
            raise ReferenceError("an accelerated method was called after its module was deleted")
        return module

    @classmethod
    def objection(cls, module: Any) -> str | None:
        """Returns why no call of this module could be served, or `None` if some could."""
        return None

    @classmethod
    def why_idle(cls, module: Any) -> str | None:
        """Returns why no call will be served until the module is changed, for the log."""
        return None

    @classmethod
    def on_accelerator(cls, module: Any) -> tuple[str, ...]:
        """Returns the operators that it calls on an accelerator, which save launches or bytes.

        What torch does in one kernel is left to torch, whose launch takes the host less time.
        """
        return ()

    @classmethod
    def absorbed(cls, module: Any) -> dict[str, tuple[str, ...]]:
        """Maps each child whose work the replacement does itself to the operators that do it."""
        return {}


def install(module: nn.Module, kind: type[Replacement]) -> None:
    """Gives the module a replacement of class `kind`.

    A module that already has a replacement keeps that object, since other code may have wrapped it.
    If `kind` is a subclass of the object's class, as for the placeholder of a loaded module, the
    object changes its class to `kind`.
    """
    state = vars(module)
    if (forward := state.get(INSTALLED)) is None:
        forward = state[devices.forward_attribute(module)] = state[INSTALLED] = kind(module)
    elif type(forward) in kind.__mro__[1:]:
        forward.__class__ = kind
        kind.__init__(forward, module)
    else:
        forward.release()
    state["__reduce_ex__"] = forward.reduce_module


def uninstall(module: nn.Module) -> None:
    state = vars(module)
    if (forward := state.pop(INSTALLED, None)) is None:
        return
    state.pop("__reduce_ex__", None)
    forward.__class__, forward.kept = Replacement, None  # Wrappers now reach the original code.
    if state.get("forward") is forward:
        del state["forward"]
    elif state.get(attribute := devices.forward_attribute(module)) is forward:
        state[attribute] = types.MethodType(type(module).forward, module)


class Whole(Replacement):
    """Replaces a module on the CPU alone, by a `run` that has the parameters of `forward`."""

    run: Callable[..., Any]
    """Takes the module first, and returns `None` to have the original code run instead."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        module = self.module()
        is_served = is_unobserved() and self.can_bypass(module)
        if is_served and _binds(type(self).run, len(arguments) + 2, *keywords):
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
    """Replaces a module that maps one tensor to another."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        module = self.module()
        result = None
        is_unary = len(arguments) == 1 and not keywords and type(x := arguments[0]) is Tensor
        is_unary = is_unary and self.original.is_run_by(module)
        if is_unary and ((is_cpu := x.is_cpu) or self.on_accelerator(module)):
            if is_unobserved():
                result = self.serve(module, x) if is_cpu or is_plain(x) else None
            elif _is_compiled_for_this_process():
                result = self.serve_compiled(module, x)
        return type(module).forward(module, *arguments, **keywords) if result is None else result

    def serve_compiled(self, module: Any, x: Tensor) -> Tensor | None:
        """Serves a call under `torch.compile`. By default it returns `None`, so that the compiler
        sees the original code and can fuse it with its neighbours."""
        return None

    def serve(self, module: Any, x: Tensor) -> Tensor | None:
        """Returns the module's output, or `None` to have the original code run instead."""
        if is_autocast(x) or needs_gradients(module, x):
            return None
        return self.compute(module, x)

    def compute(self, module: Any, x: Tensor) -> Tensor | None:
        """Does the work of `serve`, once the caller has ruled out gradients and autocast."""
        raise NotImplementedError


def is_unobserved() -> bool:
    """Whether no tracer, transform or mode is watching torch's operators. Our operators would
    bypass one."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._get_tracing_state()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or (torch._C._len_torch_function_stack() and _has_function_mode())
    )


def _is_compiled_for_this_process() -> bool:
    """Whether `torch.compile` is tracing. `torch.export` does not count, since an exported program
    has to run where our operators are not installed."""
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
    """Whether `value` is an ordinary tensor, on a device that has our kernels."""
    return type(value) is Tensor and (value.is_cpu or not devices.objection(value.device))


def is_autocast(x: Tensor) -> bool:
    """Whether autocast is on for the device of `x`. `x` has to pass `is_plain`, since torch raises
    for a device without autocast, such as `meta`."""
    # The first test takes a third of the time of the second.
    return torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(x.device.type)


def needs_gradients(module: nn.Module, x: Tensor) -> bool:
    if not torch.is_grad_enabled():
        return False
    if x.requires_grad or any(parameter.requires_grad for parameter in module.parameters()):
        return True
    # A weight may also be a buffer, or a plain attribute that other code computed.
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


def likely_dtype(module: nn.Module) -> torch.dtype:
    """Returns the dtype in which the module will most likely be called, which is its weights'."""
    floats = (each.dtype for each in module.parameters() if each.is_floating_point())
    return next(floats, torch.float32)


def stand_in(module: nn.Module, attributes: dict[str, Any]) -> Any:
    """Returns a twin of the module with other attributes, for one call of its class's `forward`."""
    twin = object.__new__(type(module))
    object.__setattr__(twin, "__dict__", module.__dict__ | attributes)
    return twin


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
    """Returns the child's own `forward` attribute, if calling the child would run nothing else.
    Returns `None` if the child has a hook, or a replacement that would step aside for a patch."""
    state = child.__dict__
    if state["_forward_hooks"] or state["_forward_pre_hooks"]:
        return None
    forward = state.get("forward")
    is_patched = isinstance(forward, Replacement) and not forward.original.is_all_of(child)
    return None if is_patched else forward


def apply(child: nn.Module, x: Tensor) -> Tensor:
    """Returns `child(x)`, without the cost of `Module.__call__` or of repeating `can_fuse`."""
    state = child.__dict__  # This is `unhooked`, without the cost of a call.
    forward = (
        None if state["_forward_hooks"] or state["_forward_pre_hooks"] else state.get("forward")
    )
    if isinstance(forward, Unary) and type(x) is Tensor and forward.original.is_all_of(child):
        if not (x.is_cpu or forward.on_accelerator(child)):
            return type(child).forward(child, x)  # type: ignore[no-any-return]
        result = forward.compute(child, x)
        if result is not None:
            return result
    return child(x)  # type: ignore[no-any-return]

"""Operators for neural-network inference. The operators themselves are in `infini.ops`."""

import sys as _sys
import typing as _typing

from infini.core import command as _command
from infini.core import errors as _errors

with _command.one_line_errors():
    _command.prepare_for_numpy()
    from infini.core.platforms import Platform
    from infini.formats.packed import PackedWeight
    from infini.runtime import _launcher
    from infini.runtime.forking import delays_fork as _delays_fork
    from infini.runtime.profiler import profile
    from infini.runtime.recording import record
    from infini.runtime.threads import get_num_threads, set_num_threads

if _typing.TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    import torch

    from infini import lang
    from infini.backends.linked.declaration import link
    from infini.backends.linked.library import Library
    from infini.checking import check
    from infini.custom import operator
    from infini.engine.llm import LLM
    from infini.quantization import dequantize, quantize
else:
    # This must be defined before `ops` is imported, because that import checks the selected slots,
    # which can load providers.
    @_delays_fork
    def __getattr__(name: str) -> object:
        if name in ("Library", "link"):
            from infini.backends.linked import declaration as home
        elif name in ("quantize", "dequantize"):
            from infini import quantization as home
        elif name == "operator":
            from infini import custom as home
        elif name == "check":
            from infini import checking as home
        elif name == "lang":
            import infini.lang as home

            return home
        elif name == "LLM":
            from infini.engine import llm as home
        # Pickles of accelerated models refer to this name, so it must never be removed.
        elif name == "_rebuild":
            from infini.integrations.acceleration.pickles import rebuild

            return rebuild
        else:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(home, name)

    def __dir__() -> list[str]:
        return [*__all__, *(name for name in globals() if name.startswith("__"))]


with _command.one_line_errors():  # The import checks INFINI_OPS_OPS and INFINI_OPS_PREFER.
    from infini import ops
    from infini.backends import REGISTRY as _REGISTRY
    from infini.dispatch import preference as _preference
    from infini.integrations import hooks as _hooks

__all__ = [
    "LLM",
    "Library",
    "PackedWeight",
    "Platform",
    "accelerate",
    "check",
    "dequantize",
    "get_num_threads",
    "lang",
    "link",
    "operator",
    "ops",
    "prefer",
    "profile",
    "quantize",
    "record",
    "register_device",
    "restore",
    "run_calls",
    "set_num_threads",
]

_hooks.install()

# Pickles refer to these functions as members of `infini`. Older pickles refer to two of them as
# members of `infini.core.threads`.
for _function in (get_num_threads, profile, record, set_num_threads):
    _function.__module__ = __name__
_sys.modules["infini.core.threads"] = _sys.modules[__name__]

_Model = _typing.TypeVar("_Model", bound="torch.nn.Module")


def run_calls(calls: list[tuple[_typing.Any, ...]]) -> None:
    """Does the same as `for function, *arguments in calls: function(*arguments)`, but faster.

    CPU operators that are given their outputs run with no Python between them, on one team of
    threads. If the same calls are repeated, `record` is faster still.
    """
    _launcher.run_calls(calls)


@_delays_fork
def prefer(*slots: int, operators: "Iterable[str | Callable[..., object]] | None" = None) -> None:
    """Sets the slots that are tried first, in this order, by calls that do not name a slot.

    The other slots follow, lowest first. A slot that is absent or declines the call is skipped.
    With `operators`, a list of names or functions, the order applies only to those operators, ahead
    of the general order; passing no slots removes their own order. `prefer()` removes every order,
    including that of `INFINI_OPS_PREFER`.

    The order applies to all threads, and to instances, recordings and compiled graphs made earlier.
    """
    _preference.prefer(slots, operators, _REGISTRY.known_names)


@_delays_fork
def accelerate(model: _Model, *, quantize: str | None = None, skip_padding: bool = False) -> _Model:
    """Makes the recognised layers of a torch model use our kernels. Returns the same model.

    The model may be on the CPU or on accelerators, and may be moved later. No weight is copied.
    A call that needs gradients, or that the kernels cannot express, runs the original code. The
    logger `infini` says, at level INFO, what was replaced and what was left.

    With `quantize`, one of "q8_0", "q4_0" and "q4_k", the weights of linear layers, experts and the
    token embedding are rounded as llama-quantize rounds them, and their floats are let go.

    With `skip_padding`, encoders such as BERT compute nothing for the tokens that their attention
    mask hides, and may give zeros as those tokens' hidden states.
    """
    try:
        from infini.integrations import acceleration
    except ImportError as error:
        raise _errors.missing_extra("accelerate", "torch", error) from error
    acceleration.accelerate(model, quantize, skip_padding)
    return model


@_delays_fork
def restore(model: _Model) -> _Model:
    """Undoes `accelerate`. Returns the same model.

    A quantised weight becomes a float one again, which keeps its rounded values.
    """
    try:
        from infini.integrations import acceleration
    except ImportError as error:
        raise _errors.missing_extra("restore", "torch", error) from error
    acceleration.restore(model)
    return model


@_delays_fork
def register_device() -> None:
    """Experimental: adds the torch device `"infini"`, which uses host memory and our CPU kernels.

    The device occupies PrivateUse1, torch's only slot for an added device, until the process ends.
    """
    try:
        from infini.integrations import device
    except ImportError as error:
        raise _errors.missing_extra("register_device", "torch", error) from error
    device.register()

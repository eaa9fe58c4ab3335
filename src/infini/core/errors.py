"""The exceptions with which checks reject a call and back ends decline one."""

import importlib.util
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

_EXTRAS = {
    "bench": ("matplotlib",),
    "models": ("huggingface_hub", "jinja2", "safetensors", "tokenizers"),
    "torch": ("torch",),
}


class Refusal(Exception):
    """An operator has rejected a call, before writing anything. Any other exception is a fault."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the error as its built-in type, so that it can be loaded without InfiniOps."""
        kind = next((kind for kind in _REFUSALS if isinstance(self, kind)), Exception)
        return kind, self.args, vars(self) or None


class RefusedValueError(Refusal, ValueError):
    pass


class RefusedTypeError(Refusal, TypeError):
    pass


class RefusedIndexError(Refusal, IndexError):
    pass


class RefusedNotImplementedError(Refusal, NotImplementedError):
    pass


_REFUSALS: dict[type[Exception], type[Exception]] = {
    ValueError: RefusedValueError,
    TypeError: RefusedTypeError,
    IndexError: RefusedIndexError,
    NotImplementedError: RefusedNotImplementedError,
}


class InvalidArgument(Exception):
    """A caller's mistake. The caller receives it as a `Refusal` that is also an instance of `kind`,
    with the operator's name in front of the message."""

    def __init__(self, kind: type[Exception], message: str) -> None:
        super().__init__(message)
        self.kind = kind

    def for_operator(self, name: str) -> Exception:
        return _REFUSALS.get(self.kind, self.kind)(f"{name}: {self}")


class Declined(Exception):
    """Raised when an implementation cannot serve a valid call. The message says why."""


class NeedsTorch(Declined):
    """Declines a call that only torch can compute correctly. The call then goes to a PyTorch slot,
    even if the caller named another slot."""


class CompileFailed(Declined):
    """Raised when a kernel that should serve the call does not compile. In normal use the next slot
    takes the call, but a conformance check counts this as a failure."""


class BrokenKernel(NotImplementedError):
    """Raised to the caller if no slot accepts the call and at least one raised `CompileFailed`."""


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def missing_extra(what: str, extra: str, error: ImportError) -> ImportError:
    return ImportError(
        f"{what} needs the package {error.name}: in a clone of InfiniOps, "
        f'run `pip install ".[{extra}]"`'
    )


def require_extra(what: str, extra: str) -> None:
    for package in _EXTRAS[extra]:
        if not is_installed(package):
            raise missing_extra(what, extra, ImportError(name=package))


def suggestion(name: str, known: Iterable[str]) -> str:
    """Returns a "did you mean" hint to append to a message about the unknown `name`, or ""."""
    matches = get_close_matches(name.lower(), list(known), n=1)
    return f"; did you mean {matches[0]!r}?" if matches else ""

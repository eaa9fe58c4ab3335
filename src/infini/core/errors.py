"""How checks and back ends say no."""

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
        """A pickle holds the built-in type, so that it loads where InfiniOps is not installed."""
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
    """A caller's mistake. It reaches the caller as the `Refusal` that is a `kind`, with the
    operator's name in front."""

    def __init__(self, kind: type[Exception], message: str) -> None:
        super().__init__(message)
        self.kind = kind

    def for_operator(self, name: str) -> Exception:
        return _REFUSALS.get(self.kind, self.kind)(f"{name}: {self}")


class Declined(Exception):
    """A valid call that one implementation cannot serve. The message says why."""


class NeedsTorch(Declined):
    """A call that only torch can get right. It goes to a PyTorch slot even if another was named."""


class CompileFailed(Declined):
    """A kernel that should serve the call does not compile. The next slot takes a program's call,
    but a check counts it as a failure."""


class BrokenKernel(NotImplementedError):
    """What a caller gets if no slot accepts the call, and one of them for a `CompileFailed`."""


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
    """Text to append to a message about the unknown `name`."""
    matches = get_close_matches(name.lower(), list(known), n=1)
    return f"; did you mean {matches[0]!r}?" if matches else ""

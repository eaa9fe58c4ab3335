"""The type stub of `infini.ops`."""

import itertools
import keyword
from collections.abc import Iterator

from infini.backends import REGISTRY
from infini.core.contract import Contract
from infini.core.signatures import REQUIRED, TENSOR_TYPES, Parameter, Signature

# Operators and their classes hide names such as `Any`, so the stub's own start with `_`.
_HEADER = """\
# Made from the contracts by `make generate`.
# mypy: disable-error-code="overload-overlap,overload-cannot-match"
# ruff: noqa: E501
# fmt: off
import collections.abc as _abc
import typing as _t

from infini.formats.packed import PackedWeight as _PackedWeight

class _Shaped(_t.Protocol):
    @property
    def shape(self) -> _t.Any: ...
    @property
    def dtype(self) -> _t.Any: ...

class _Exported(_t.Protocol):
    def __dlpack_device__(self) -> _t.Any: ...

_Tensor: _t.TypeAlias = _Shaped | _Exported

class _Prepared:
    def __init__(self, *arguments: object) -> None: ...
    def __call__(self, *arguments: object) -> None: ...
    @staticmethod
    def active_implementation_indices(device: str, /) -> list[int]: ...
    @staticmethod
    def clear_cache() -> None: ...
"""
_ANNOTATIONS = {
    **dict.fromkeys(TENSOR_TYPES, "_Tensor"),
    "~int": "int",
    "dtype": "object",
    "packed": "_PackedWeight",
    "dict": "dict[str, _t.Any]",
    "T": "_Tensor",
    "T?": "_Tensor | None",
}


def contracts() -> list[Contract]:
    return list(filter(None, map(REGISTRY.contract, sorted(REGISTRY.known_names()))))


def text() -> str:
    return "\n".join([_HEADER, *map(_operator, contracts())])


def _operator(contract: Contract) -> str:
    forms = list(dict.fromkeys(_forms(contract)))
    decorator = "@_t.overload\n" * (len(forms) > 1)
    summary = " ".join(contract.doc.partition("\n\n")[0].split())
    # An editor shows the first overload's docstring for those that have none.
    bodies = [f'\n    """{summary}"""' if summary else " ...", *[" ..."] * (len(forms) - 1)]
    lines = [
        f"{decorator}def {contract.name}{form}:{body}"
        for form, body in zip(forms, bodies, strict=True)
    ]
    return "\n".join([*lines, f"class {contract.class_name}(_Prepared): ...", ""])


def _forms(contract: Contract) -> Iterator[str]:
    keywords = ", ".join(_show(parameter, True) for parameter in contract.keyword_only)
    for signature in contract.signatures:
        yield from (f"({form}) -> None" for form in _python_forms(signature, keywords))
    for signature in contract.signatures if contract.returns_outputs else ():
        inputs = tuple(parameter for parameter in signature if parameter.type != "out")
        if inputs != signature:
            yield from (f"({form}) -> _t.Any" for form in _python_forms(inputs, keywords))


def _python_forms(signature: Signature, keywords: str) -> Iterator[str]:
    """Python has no default ahead of a required parameter, so each run of them adds a form."""
    required = [place for place, p in enumerate(signature) if p.default is REQUIRED]
    last = max(required, default=-1)
    yield ", ".join([*(_show(p, n > last) for n, p in enumerate(signature)), "*", keywords])
    for before, named in itertools.pairwise([-1, *required]):
        if named == before + 1:
            continue
        parts = [_show(parameter, n > before) for n, parameter in enumerate(signature)]
        yield ", ".join([*parts[:named], "*", *parts[named:], keywords])


def _show(parameter: Parameter, with_default: bool) -> str:
    annotation = _annotation(parameter.type) + " | None" * parameter.is_optional
    has_default = with_default and parameter.default is not REQUIRED
    if keyword.iskeyword(parameter.name):  # No stub can say that it is passed as `**{"from": 0}`.
        return f"{parameter.name}_: {annotation}, /"
    return f"{parameter.name}: {annotation}" + f" = {parameter.default!r}" * has_default


def _annotation(kind: str) -> str:
    if " | " in kind:
        return " | ".join(map(_annotation, kind.split(" | ")))
    if kind.startswith("["):
        return f"_abc.Sequence[{_annotation(kind[1:-1])}]"
    return _ANNOTATIONS.get(kind, kind)

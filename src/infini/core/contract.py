"""Contracts. A contract is the single declaration of an operator's signatures, checks and docs."""

from __future__ import annotations

import functools
import inspect
import re
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from infini.core import dtypes, signatures
from infini.core.dtypes import DType
from infini.core.signatures import KEYWORD_ONLY, Match, Signature
from infini.core.tensor import Number, Tensor

Arguments = dict[str, Any]
CONTRACTS: dict[str, Contract] = {}


class Contents(Protocol):
    """Gives the values that a planned `Tensor` or `Number` has in a running call."""

    def array(self, tensor: Tensor) -> NDArray[Any]: ...
    def number(self, number: Number) -> float: ...


class Rule(Protocol):
    """A condition on the values in tensors. On CPU it is checked before anything is written."""

    def verify(self, contents: Contents) -> None:
        """Raises an `InvalidArgument` if the rule is broken."""


class Tolerance(NamedTuple):
    """The error allowed in each dtype, as `(rtol, atol)` or as one number for both."""

    float32: float | tuple[float, float] = 0.0
    float16: float | tuple[float, float] = 0.0
    bfloat16: float | tuple[float, float] = 0.0
    float64: float | tuple[float, float] = 1e-12

    def of(self, dtype: DType) -> tuple[float, float]:
        bounds = getattr(self, dtype.name, 0.0)
        return bounds if isinstance(bounds, tuple) else (bounds, bounds)


EXACT = Tolerance(float64=0.0)


class Sharing(NamedTuple):
    """Two written tensors of a call that overlap as its operator allows."""

    tensors: tuple[Tensor, Tensor]
    arguments: Arguments
    """The arguments that replace the caller's, so that both writes store the same values."""


@dataclass(frozen=True, eq=False)
class Definition:
    """The function, reference and signature of an operator made with `infini.operator`."""

    function: Callable[..., Any]
    reference: Callable[..., Any] | None
    signature: Signature


@dataclass(eq=False, repr=False)
class Contract:
    name: str
    signatures: Sequence[Signature]
    check: Callable[..., Iterable[Rule] | None]
    """Rejects bad arguments, sets each output's shape, and returns the rules on tensor values. Like
    all of a contract's functions, it receives the arguments that its parameters name."""
    doc: str = ""
    tolerance: Tolerance = EXACT
    implied: Mapping[str, object] = field(default_factory=dict)
    """The value that a parameter takes in an overload that lacks it. The default is `None`."""
    computed: Mapping[str, Callable[..., float]] = field(default_factory=dict)
    """For a number left as `None`, the function that computes it from earlier arguments."""
    fallback: Signature | None = None
    """The member of `signatures` that is tried last, so it never takes another overload's calls."""
    keyword_only: Signature = KEYWORD_ONLY
    tested_dtypes: Sequence[DType] = dtypes.FLOATS
    on_host: Sequence[str] = ()
    """The names of the tensors that may be on the CPU whatever the call's device is."""
    returns_outputs: bool = True
    has_strict_instances: bool = False
    """Whether an instance of the operator's class rejects arguments whose metadata, such as shapes
    and strides, differs from what the instance was built with."""
    replacement: str = ""
    """The operator that replaces this one, if it is deprecated."""
    target: Contract | None = None
    adapt: Callable[..., Arguments] | None = None
    """Converts this operator's arguments to the equivalent arguments of `target`."""
    torch_formula: Callable[..., Any] | None = None
    round_inputs: Callable[..., Arguments] | None = None
    deprecated_signatures: Sequence[Signature] = ()
    """The members of `signatures` that C++ marks as deprecated. Python gives no warning."""
    check_for_providers: Callable[[Any], None] | None = None
    """Runs before a linked slot plans a `Call`, and makes the checks that `check` leaves to the
    PyTorch slot (8). It may also decline a call that no provider expects."""
    find_sharing: Callable[..., Sharing | None] | None = None
    """Finds two written tensors of a checked call that overlap in an allowed way, by comparing
    addresses. The call's other written tensors must still not overlap."""
    adapter_must_name: Callable[..., Sequence[str]] | None = None
    """Returns the parameters that a linked provider's adapter must name to serve a kind of call
    that earlier releases refused. An adapter written for those releases is then skipped."""
    definition: Definition | None = None
    """Set only for a user's operator, which is not in `CONTRACTS` and whose `name` starts with its
    module's name."""
    own_key: str = ""

    @property
    def key(self) -> str:
        """The operator's unique name, under which it is registered with torch."""
        return self.own_key or self.name

    @functools.cached_property
    def matching_order(self) -> list[Signature]:
        ordered = signatures.in_matching_order(self.signatures)
        return sorted(ordered, key=lambda signature: signature == self.fallback)

    @functools.cached_property
    def parameter_names(self) -> list[str]:
        return list(dict.fromkeys(p.name for signature in self.signatures for p in signature))

    @property
    def class_name(self) -> str:
        return class_name(self.name)

    @property
    def is_deprecated(self) -> bool:
        return bool(self.replacement) or set(self.signatures) <= set(self.deprecated_signatures)

    def match(self, values: Sequence[object], keywords: Sequence[str]) -> Match:
        """Returns the matching overload. The last `len(keywords)` values are keyword arguments."""
        return signatures.match(
            self.matching_order, values, keywords, self.returns_outputs, self.keyword_only
        )

    def allows_on_host(self, tensor: Tensor) -> bool:
        return tensor.name.partition("[")[0] in self.on_host

    def adapts_to(self, target: Contract) -> Callable[[Callable[..., Arguments]], None]:
        """Returns a decorator for the function that converts the arguments to those of `target`.

        The operator then runs as `target`, so it needs no kernel of its own.
        """

        def declare(adapt: Callable[..., Arguments]) -> None:
            self.target, self.adapt = target, adapt

        return declare

    def formula(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Declares a short PyTorch formula, as `backends/aten/formulas.py` describes them.

        The formula's first argument is the module `torch`, because a contract may not import it.
        """
        self.torch_formula = function
        return function

    def rounds(self, function: Callable[..., Arguments]) -> Callable[..., Arguments]:
        """Declares how slot 0 on CPU rounds its inputs, so that the tests' reference can too.

        The function takes the arrays that it names, and returns the arguments that change. All
        slots run the operator's test cases, so those must use values that the rounding leaves
        unchanged.
        """
        self.round_inputs = function
        return function


def class_name(operator: str) -> str:
    return "".join(piece[:1].upper() + piece[1:] for piece in operator.split("_"))


def scoped_class_name(operator: str) -> list[str]:
    """Returns the namespaces of the operator's C++ class, and then its name in them."""
    *scopes, name = re.split(r"(?<=^internal)_|(?<=linalg)_|(?<=^special)_|(?<=fft)_", operator)
    return [*scopes, class_name(name)]


def contract(
    *overloads: str, deprecated: str = "", fallback: str = "", **fields: Any
) -> Callable[[Callable[..., Iterable[Rule] | None]], Contract]:
    """Returns a decorator that declares an operator with these overloads.

    The decorated function supplies the operator's name, its documentation and its checks.
    """

    def declare(check: Callable[..., Iterable[Rule] | None]) -> Contract:
        parsed = [signatures.parse(text) for text in overloads]
        if deprecated:
            fields["deprecated_signatures"] = [signatures.parse(deprecated)]
            parsed += fields["deprecated_signatures"]
        if fallback:
            fields["fallback"] = signatures.parse(fallback)
            parsed.append(fields["fallback"])
        doc = "\n".join(line.removeprefix("    ") for line in (check.__doc__ or "").splitlines())
        CONTRACTS[check.__name__] = Contract(check.__name__, parsed, check, doc.strip(), **fields)
        return CONTRACTS[check.__name__]

    return declare


def alias(name: str, operator: Contract, *overloads: str, **fields: Any) -> Contract:
    """Declares a deprecated name for `operator`, with the same parameter names."""
    names = operator.parameter_names
    CONTRACTS[name] = Contract(
        name,
        [signatures.parse(text) for text in overloads] or operator.signatures,
        operator.check,
        **{
            "doc": f"The same as `{operator.name}`.",
            "tolerance": operator.tolerance,
            "computed": operator.computed,
            "fallback": operator.fallback,
            "tested_dtypes": operator.tested_dtypes,
            "replacement": operator.replacement or operator.name,
            **fields,
            "implied": {**dict.fromkeys(names), **operator.implied, **fields.get("implied", {})},
        },
    )
    CONTRACTS[name].adapts_to(operator)(lambda **arguments: arguments)
    return CONTRACTS[name]


def named_parameters(function: Callable[..., object], skip: int = 0) -> tuple[str, ...] | None:
    """Returns the names of `function`'s parameters, or `None` if it takes `**keywords`."""
    code, first = function.__code__, skip + (type(function) is types.MethodType)
    takes_all = code.co_flags & inspect.CO_VARKEYWORDS
    return None if takes_all else code.co_varnames[first : code.co_argcount]


def call_by_name(function: Callable[..., Any], arguments: Arguments, *leading: object) -> Any:
    """Calls `function` with `leading`, and then with the arguments that it names."""
    names = named_parameters(function, len(leading))
    if names is None:
        return function(*leading, **arguments)
    return function(*leading, *[arguments[name] for name in names])

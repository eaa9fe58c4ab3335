"""A contract: the one declaration from which everything about an operator is made."""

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
    """The values behind a running call's descriptions."""

    def array(self, tensor: Tensor) -> NDArray[Any]: ...
    def number(self, number: Number) -> float: ...


class Rule(Protocol):
    """A rule about values that live in tensors. On CPU it is checked before anything is written."""

    def verify(self, contents: Contents) -> None:
        """Raises an `InvalidArgument` if the rule is broken."""


class Tolerance(NamedTuple):
    """Per dtype, `(rtol, atol)`, or one number for both."""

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
    """What slots get in place of the caller's arguments, so that both writes store the same."""


@dataclass(frozen=True, eq=False)
class Definition:
    """What a user has given `infini.operator`."""

    function: Callable[..., Any]
    reference: Callable[..., Any] | None
    signature: Signature


@dataclass(eq=False, repr=False)
class Contract:
    name: str
    signatures: Sequence[Signature]
    check: Callable[..., Iterable[Rule] | None]
    """Refuses bad arguments, gives each output its shape, and returns the rules on contents.
    Like every function of an operator, it is passed the arguments that it names."""
    doc: str = ""
    tolerance: Tolerance = EXACT
    implied: Mapping[str, object] = field(default_factory=dict)
    """What a shorter overload means by a parameter that it lacks, where that is not `None`."""
    computed: Mapping[str, Callable[..., float]] = field(default_factory=dict)
    """What `None` means for a number, as a function of the earlier arguments that it names."""
    fallback: Signature | None = None
    """The one of `signatures` that is tried last, so that it takes no call from the others."""
    keyword_only: Signature = KEYWORD_ONLY
    tested_dtypes: Sequence[DType] = dtypes.FLOATS
    on_host: Sequence[str] = ()
    """Tensors that may be on the CPU whatever the call's device."""
    returns_outputs: bool = True
    has_strict_instances: bool = False
    """Whether an instance of the class refuses other metadata than it was built with."""
    replacement: str = ""
    """The operator that replaces this one, if it is deprecated."""
    target: Contract | None = None
    adapt: Callable[..., Arguments] | None = None
    """Gives the arguments with which `target` does the same as this operator."""
    torch_formula: Callable[..., Any] | None = None
    round_inputs: Callable[..., Arguments] | None = None
    deprecated_signatures: Sequence[Signature] = ()
    """Those of `signatures` that C++ marks as deprecated. Python gives no warning."""
    check_for_providers: Callable[[Any], None] | None = None
    """Makes the checks that `check` leaves to slot 8, before a linked slot plans the `Call`. It
    may decline a call that no provider expects."""
    find_sharing: Callable[..., Sharing | None] | None = None
    """Looks at the addresses of a checked call. Its other written tensors must still lie apart."""
    adapter_must_name: Callable[..., Sequence[str]] | None = None
    """For a kind of call that an earlier release refused, gives the parameters without which a
    linked provider cannot serve it. One that was written for that release is then passed over."""
    definition: Definition | None = None
    """Of a user's operator, which is in no table of ours. Its `name` has its module in front."""
    own_key: str = ""

    @property
    def key(self) -> str:
        """A name that no other operator has. torch knows the operator by it."""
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
        """The overload that fits. The last `len(keywords)` values are passed by name."""
        return signatures.match(
            self.matching_order, values, keywords, self.returns_outputs, self.keyword_only
        )

    def allows_on_host(self, tensor: Tensor) -> bool:
        return tensor.name.partition("[")[0] in self.on_host

    def adapts_to(self, target: Contract) -> Callable[[Callable[..., Arguments]], None]:
        """Declares the operator to be `target` with rearranged arguments, so it needs no kernel."""

        def declare(adapt: Callable[..., Arguments]) -> None:
            self.target, self.adapt = target, adapt

        return declare

    def formula(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Declares a short PyTorch formula, as `backends/aten/formulas.py` describes them.

        Its first argument is the module `torch`, which a contract may not import.
        """
        self.torch_formula = function
        return function

    def rounds(self, function: Callable[..., Arguments]) -> Callable[..., Arguments]:
        """Declares how slot 0 on CPU rounds its inputs, for the tests' reference.

        The function takes the arrays that it names, and returns the arguments that change. The
        operator's cases have to be ones that it leaves as they are, since all slots run them.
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
    """Declares an operator. The function gives its name, its documentation and its checks."""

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
    """The names of `function`'s parameters, or `None` if it takes all with `**`."""
    code, first = function.__code__, skip + (type(function) is types.MethodType)
    takes_all = code.co_flags & inspect.CO_VARKEYWORDS
    return None if takes_all else code.co_varnames[first : code.co_argcount]


def call_by_name(function: Callable[..., Any], arguments: Arguments, *leading: object) -> Any:
    """Calls `function` with `leading`, and then with the arguments that it names."""
    names = named_parameters(function, len(leading))
    if names is None:
        return function(*leading, **arguments)
    return function(*leading, *[arguments[name] for name in names])

"""Derives an operator's torch overloads and their schemas from its contract.

A torch schema fixes what is returned and what is written, whereas our signatures leave both to the
call. So each signature has one overload for each way to call it.
"""

from collections.abc import Iterator, Sequence
from enum import Enum
from keyword import iskeyword
from typing import NamedTuple

from infini.core import signatures
from infini.core.contract import Arguments, Contract
from infini.core.signatures import Parameter, Signature

_TYPES = {
    **dict.fromkeys(signatures.TENSOR_TYPES, "Tensor"),
    "int": "SymInt",
    "~int": "SymInt",
    "float": "Scalar",  # Unlike torch's `float`, `Scalar` keeps every digit of an int.
    "bool": "bool",
    "str": "str",
    "dtype": "ScalarType",
    "[int]": "int[]",
    "int | [int]": "int[]",  # `int[2]` would take an int, but saved programs hold this schema.
    "[[int]]": "int[][]",
    "[float]": "float[]",
    "[T]": "Tensor[]",
    "[T?]": "Tensor?[]",
}
_PACKED = signatures.parse("data, order?, format: str, rows: int, columns: int")
_KEYWORDS = "*, SymInt? stream=None, int? implementation_index=None"
_WITH_DEFAULTS = ("rotary_embedding", "scaled_dot_product_attention")
"""Saved programs rely on these operators' defaults. Other schemas have none but `None`, since torch
takes the first overload that fits: with defaults, a long one would read a short one's `out` as an
optional input. A contract's fallback keeps its defaults too, because torch tries it last."""


class Outputs(Enum):
    """Whether outputs are returned, passed in or both. The value is part of an overload's name."""

    RETURNED = ""
    GIVEN = "out"
    MIXED = "mixed"


class Overload(NamedTuple):
    contract: Contract
    signature: Signature
    outputs: Outputs
    is_read_only: bool
    """Whether this overload is for the calls that leave the `inout` tensors unchanged."""

    @property
    def name(self) -> str:
        number = list(self.contract.signatures).index(self.signature) + 1
        parts = (f"form{number}" * (number > 1), self.outputs.value, "readonly" * self.is_read_only)
        return "_".join(filter(None, parts))

    @property
    def full_name(self) -> str:
        return ".".join(filter(None, (self.contract.key, self.name)))

    @property
    def is_fallback(self) -> bool:
        return self.signature == self.contract.fallback

    @property
    def parameters(self) -> Signature:
        """The overload's parameters. torch has no type for a packed weight, so each field of one is
        a separate parameter."""
        flat = tuple(field for parameter in self.signature for field in _fields(parameter))
        if self.contract.name not in _WITH_DEFAULTS and not self.is_fallback:
            flat = tuple(parameter.spelled_out() for parameter in flat)
        if self.outputs is Outputs.GIVEN:
            return flat
        if self.outputs is Outputs.RETURNED:
            return tuple(p for p in flat if p.type != "out")
        return tuple(
            p._replace(is_optional=True, default=None) if p.type == "out" else p for p in flat
        )

    def flattened(self, arguments: Arguments) -> Arguments:
        """Returns the contract's arguments under the names of `parameters`."""
        flat = dict(arguments)
        for parameter in self.signature:
            if parameter.type == "packed":
                names = (field.name for field in _fields(parameter))
                flat.update(zip(names, flat.pop(parameter.name), strict=True))
        return flat

    def folded(self, flat: Arguments) -> Arguments:
        """Undoes `flattened`."""
        for parameter in self.signature:
            if parameter.type == "packed":
                flat = dict(flat)
                flat[parameter.name] = tuple([flat.pop(each.name) for each in _fields(parameter)])
        return flat

    @property
    def returned(self) -> list[str]:
        """The outputs that this overload returns. An output that a call passes in, or does not ask
        for, comes back as an empty tensor."""
        returns = self.outputs is not Outputs.GIVEN
        return [p.name for p in self.signature if p.type == "out" and returns]

    @property
    def written(self) -> list[str]:
        kinds = ("out",) if self.is_read_only else ("out", "inout")
        return [p.name for p in self.parameters if p.type in kinds]

    @property
    def unsigned(self) -> list[str]:
        """The names of the unsigned 64-bit parameters, which pass through torch as signed ints with
        the same bits."""
        names = () if self.contract.definition else ("seed", "offset")
        return [p.name for p in self.signature if p.type == "~int" and p.name in names]

    def schema(self) -> str:
        declared = self._declared(self.written)
        return f"{self.full_name}({declared}, {_KEYWORDS}) -> ({self._returns})"

    def backward_schema(self) -> str:
        """Returns the schema of the backward operator. `wanted` has a flag for each tensor among
        the parameters, and the operator returns the gradients of the flagged ones."""
        leading = "Tensor[] gradients, bool[] wanted"
        return f"{self.full_name}({leading}, {self._declared([])}) -> Tensor[]"

    def twin_schema(self) -> str:
        """Returns the schema of the twin operator, in which each written tensor is passed as a
        dtype and a `views.Geometry` within one of the `bases`."""
        leading = ["Tensor(a!)[] bases", *(f"ScalarType? dtype_of_{n}" for n in self.written)]
        declared = ", ".join([*leading, self._declared([], placed=self.written)])
        return f"{self.full_name}({declared}, {_KEYWORDS}) -> ({self._returns})"

    @property
    def _returns(self) -> str:
        return ", ".join("Tensor" for _ in self.returned)

    def _declared(self, written: list[str], placed: Sequence[str] = ()) -> str:
        """Returns the schema's parameter list. Only parameters after the last required one get
        defaults, as torch demands."""
        required = [i for i, p in enumerate(self.parameters) if p.default is signatures.REQUIRED]
        parts = []
        for index, (name, kind, is_optional, default) in enumerate(self.parameters):
            mark = f"(a{index}!)" if name in written else ""
            declared = "SymInt[]" if name in placed else _TYPES[kind]
            # A traced graph is Python source, where a keyword cannot be a name.
            if iskeyword(name):
                name += "_"
            elif kind == "inout" and self.is_read_only:
                # torch aborts at exit if two overloads differ only in their alias annotations.
                name = f"readonly_{name}"
            shown = list(default) if isinstance(default, tuple) else default
            suffix = f"={shown!r}" if index > max(required, default=-1) else ""
            parts.append(f"{declared}{mark}{'?' * is_optional} {name}{suffix}")
        return ", ".join(parts)


def _fields(parameter: Parameter) -> Signature:
    if parameter.type != "packed":
        return (parameter,)
    return tuple(field._replace(name=f"{parameter.name}_{field.name}") for field in _PACKED)


def overloads(contract: Contract) -> list[Overload]:
    """Returns the contract's overloads in the order in which torch should try them. Those with more
    tensors come earlier, because torch accepts a one-element tensor as a number."""

    def order(overload: Overload) -> tuple[bool, bool, bool, int]:
        tensors = sum(p.type in signatures.TENSOR_TYPES for p in overload.parameters)
        is_mixed = overload.outputs is Outputs.MIXED
        return overload.is_fallback, is_mixed, overload.is_read_only, -tensors

    return sorted((o for s in contract.signatures for o in _overloads_of(contract, s)), key=order)


def _overloads_of(contract: Contract, signature: Signature) -> Iterator[Overload]:
    kinds = [parameter.type for parameter in signature]
    count = kinds.count("out")
    ways = [Outputs.GIVEN] if count else []
    if contract.returns_outputs or not count:
        ways += [Outputs.RETURNED, Outputs.MIXED] if count > 1 else [Outputs.RETURNED]
    for outputs in ways:
        yield Overload(contract, signature, outputs, is_read_only=False)
        if count and "inout" in kinds:
            yield Overload(contract, signature, outputs, is_read_only=True)

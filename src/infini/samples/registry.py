"""The kinds of sample call, and the tables in which families register theirs by operator name."""

from collections.abc import Callable, Iterable
from typing import Any, Generic, NamedTuple, TypeVar

from infini.samples.generators import FuzzGenerator, InputGenerator

Maker = TypeVar("Maker")


class Case(NamedTuple):
    """One test call of an operator. Its arguments are given by name, with NumPy arrays for tensors.
    Outputs that a call can return may be left out."""

    label: str
    arguments: dict[str, Any]
    exact_dtypes: bool = False
    """Whether the reference runs in these same dtypes, because rounding is part of the result."""
    judge: Callable[[dict[str, Any]], None] | None = None
    """A check for operators with more than one right result. It takes the arguments after the call,
    and raises `AssertionError` if they are wrong."""
    unspecified: tuple[str, ...] = ()
    """Written tensors that may end up holding anything."""
    fixed_layouts: tuple[str, ...] = ()
    """Tensors that the operator takes only with the strides that they have here."""


class Workload(NamedTuple):
    label: str
    make_arguments: Callable[[], dict[str, Any]]
    flops: int = 0
    """The operations in a call, for workloads that arithmetic may limit."""
    moved_bytes: int | None = None
    """The bytes that a call moves. By default each tensor counts once, or twice if it is both read
    and written."""
    cold: tuple[str, ...] = ()
    """The tensors that are not in cache in real use. Timing cycles through copies of them."""
    views: Callable[[dict[str, Any]], dict[str, Any]] = lambda arguments: {}
    """Makes the tensors that are views of others, since copying them would end their sharing."""


def case(label: str, **arguments: Any) -> Case:
    return Case(label, arguments)


Cases = Callable[[InputGenerator], Iterable[Case]]
Workloads = Callable[[InputGenerator], Iterable[Workload]]
Variation = Callable[[FuzzGenerator], Case]


class Table(Generic[Maker]):
    """Calling a table with the names of operators gives a decorator that registers for them."""

    def __init__(self) -> None:
        self.by_operator: dict[str, Maker] = {}

    def __call__(self, *operators: str) -> Callable[[Maker], None]:
        return lambda maker: self.by_operator.update(dict.fromkeys(operators, maker))


cases_of: Table[Cases] = Table()
"""The calls that the tests and `infini check` make, for each tested dtype."""
workloads_of: Table[Workloads] = Table()
"""The calls that `infini bench` times."""
variation_of: Table[Variation] = Table()
"""How to make a random call, where sizes or contents depend on one another. Other operators need
none: the property tests give their cases new sizes."""


class Family(NamedTuple):
    """The sample calls of a family's operators that register no cases of their own."""

    cases: Cases
    workloads: Workloads


FAMILIES: dict[str, Family] = {}
"""By the name of the module in `contracts` that declares the operators."""

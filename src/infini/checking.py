"""`infini.check`: compares a user's operator with its reference, in float64."""

import dataclasses
import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from infini import backends, conformance
from infini.conformance import Arguments
from infini.core import dtypes, errors
from infini.core.contract import Contract, Definition, Tolerance
from infini.core.dtypes import DType
from infini.core.signatures import REQUIRED
from infini.dispatch import surface
from infini.dispatch.definitions import FullKernel
from infini.dispatch.planner import Planner
from infini.lang.kernels import Checks
from infini.runtime import _launcher, recording
from infini.samples.arguments import to_numpy
from infini.samples.generators import InputGenerator
from infini.samples.guarded import LAYOUTS
from infini.samples.registry import Case

_TOLERANCE = Tolerance(float32=1e-5, float16=1e-3, bfloat16=1e-2, float64=1e-10)
_FORMULA_SHAPES = ((1, 1), (3, 3), (5, 64), (2, 3, 211), (37, 4099))
"""The shapes on which formulas are tested. They cover rows shorter than a SIMD vector, rows of
whole vectors, rows with a tail, and enough work for several threads."""
_VECTORS = ("weight", "bias")
_SIZES = ((1,), (3, 5, 2, 7), (64, 16, 32), (37, 67, 131, 19))
"""Sets of sizes for testing a full kernel. The names in its `shapes` cycle through a set."""
_MOST_ELEMENTS = 1 << 22


@recording.paused()
def check(
    operator: Callable[..., object],
    examples: Iterable[Any] | None = None,
    *,
    device: Any = "cpu",
    tolerance: float | None = None,
) -> None:
    """Raises `AssertionError` unless an operator of `infini.operator` agrees with its `reference`.

    Each call runs in every float dtype and in three layouts, between guard bytes, with every index
    checked. The reference runs in float64. `examples` are tuples or dicts of arguments, and take
    the place of random ones. `tolerance` is a relative error for float32 and float64, and raises
    that of 16 bits if it is larger.
    """
    errors.require_extra("check", "torch")
    contract = _strict_contract(operator, tolerance)
    definition = contract.definition
    assert definition is not None
    given = None if examples is None else [_by_name(definition, each) for each in examples]
    if given == []:
        raise ValueError("check: `examples` needs at least one call, got none")
    function = _launcher.Operator(Planner(backends.EVERYTHING, contract))
    for dtype in dtypes.FLOATS[::-1]:
        draw = InputGenerator(dtype, contract.name)
        for case, expected in _cases(contract, given or list(_random(definition, draw)), draw):
            for layout in LAYOUTS:
                laid_out = case._replace(label=f"{case.label}, {layout}")
                actual = conformance.run_guarded(
                    contract, laid_out, 0, str(device), layout, function
                )
                _compare(contract, laid_out, dtype, actual, expected)


def _compare(
    contract: Contract, case: Case, dtype: DType, actual: Arguments, expected: Arguments
) -> None:
    """Asserts that the outputs match. Inputs are skipped, as a full kernel cannot write to them."""
    for out in conformance.bound(contract, case.arguments).written:
        found, exact, rtol, atol = actual[out.name], expected[out.name], 0.0, 0.0
        if out.dtype.is_float:
            rtol = max(contract.tolerance.of(each)[0] for each in (dtype, out.dtype))
            atol = rtol * _scale_of(exact) + _smallest(out.dtype)
            with np.errstate(over="ignore"):  # The dtype may be too narrow for the result.
                rounded = exact.astype(found.dtype).astype(exact.dtype)
            exact = np.where(np.isinf(rounded) & np.isinf(found), rounded, exact)
        conformance.assert_close(f"{case.label}: `{out.name}`", found, exact, rtol, atol)


def _scale_of(result: Any) -> float:
    """Returns the magnitude by which `rtol` is multiplied to give the absolute tolerance.

    An element near 0 may be the difference of terms as large as a typical element. A result that is
    small throughout gets a small tolerance, but a single element may be small by chance.
    """
    sizes = abs(result[np.isfinite(result)])
    if sizes.size < 2:
        return 1
    return float(max(min(sizes.max(), 1), np.median(sizes)))


def _smallest(dtype: DType) -> float:
    """Returns the least absolute tolerance. A result below it underflows in float16, and may have
    been flushed to 0 in the other dtypes."""
    return {dtypes.float16: 2.0**-24, dtypes.float64: 2.0**-1021}.get(dtype, 2.0**-125)


def _strict_contract(operator: object, tolerance: float | None) -> Contract:
    contract = surface.contract_of(operator)
    if contract is None or (definition := contract.definition) is None:
        raise TypeError(
            f"check: `operator` needs to be from `infini.operator`, got {operator!r:.80}"
        )
    if definition.reference is None:
        raise ValueError(f"check: `operator` needs a `reference`, and {contract.name} has none")
    bounds = _TOLERANCE
    if tolerance is not None:
        if not (isinstance(tolerance, numbers.Real) and 0 <= tolerance < math.inf):
            raise ValueError(f"check: `tolerance` needs to be 0 or more, got {tolerance!r:.80}")
        halves = (max(_TOLERANCE.of(dtype)[0], tolerance) for dtype in dtypes.HALVES)
        bounds = Tolerance(tolerance, *halves, tolerance)
    if isinstance(definition, FullKernel):
        definition = dataclasses.replace(definition, checks=Checks.ALL)
    return dataclasses.replace(contract, definition=definition, tolerance=bounds)


def _by_name(definition: Definition, example: object) -> Arguments:
    names = [parameter.name for parameter in definition.signature]
    if isinstance(example, tuple | list) and len(example) <= len(names):
        example = dict(zip(names, example, strict=False))
    if not isinstance(example, Mapping):
        rule = f"a dict, or a tuple of at most {len(names)} arguments"
        raise TypeError(f"check: each of `examples` needs to be {rule}, got {example!r:.80}")
    return {
        name: to_numpy(x.detach()) if hasattr(x, "detach") else x for name, x in example.items()
    }


def _random(definition: Definition, draw: InputGenerator) -> Iterator[Arguments]:
    """Yields random arguments for each set of shapes: with the defaults, then with all changed.

    For one set of shapes, each default is also changed alone. The numbers all differ and none is
    neutral, so a kernel that swaps two or ignores one fails.
    """
    inputs = [parameter for parameter in definition.signature if parameter.type != "out"]
    for turn, shapes in enumerate(_shapes(definition)):
        usual: Arguments = {}
        changes: Arguments = {}
        for place, (name, kind, _, default) in enumerate(inputs):
            fraction = 0.75 - place / 64
            if kind == "tensor":
                (usual if default is REQUIRED else changes)[name] = draw.normal(*shapes[name])
            elif kind == "bool":
                usual[name], changes[name] = default is True, default is not True
            elif kind == "float" and default is REQUIRED:
                usual[name] = fraction
            elif kind == "float":
                changes[name] = (default or 1) * fraction
            elif default is REQUIRED:
                raise ValueError(f"check: `examples` are needed, since `{name}` has no default")
        yield usual
        if changes:
            yield usual | changes
        if turn == 1 and len(changes) > 1:
            yield from (usual | {name: value} for name, value in changes.items())


def _shapes(definition: Definition) -> Iterator[dict[str, tuple[int, ...]]]:
    names = [parameter.name for parameter in definition.signature if parameter.type == "tensor"]
    if not isinstance(definition, FullKernel):
        for shape in _FORMULA_SHAPES:  # torch's norms take a weight only as a vector.
            yield {name: shape[-1:] if name in _VECTORS else shape for name in names}
        return
    if definition.shapes is None:
        raise ValueError("check: `examples` are needed, with outputs, since there are no `shapes`")
    axes = [axis for shape in definition.shapes.values() for axis in shape if isinstance(axis, str)]
    for turn in _SIZES:
        sizes = dict(zip(dict.fromkeys(axes), itertools.cycle(turn)))
        shapes = {
            name: tuple(axis if isinstance(axis, int) else sizes[axis] for axis in shape)
            for name, shape in definition.shapes.items()
        }
        if turn == _SIZES[0] or max(map(math.prod, shapes.values())) <= _MOST_ELEMENTS:
            yield shapes


def _cases(
    contract: Contract, calls: list[Arguments], draw: InputGenerator
) -> Iterator[tuple[Case, Arguments]]:
    """Yields a case for each call, with the arguments as they are after the reference has run."""
    outputs = [p.name for p in contract.signatures[0] if p.type == "out"]
    for given in calls:
        arguments = conformance.map_tensors(lambda array: _as_dtype(array, draw), given)
        for name in arguments.keys() & outputs:
            arguments[name] = draw.output(
                *arguments[name].shape, dtype=dtypes.BY_NAME[arguments[name].dtype.name]
            )
        try:
            arguments = conformance.with_outputs(contract, arguments, draw)
        except errors.InvalidArgument as refusal:
            raise refusal.for_operator(contract.name) from None
        shown = ", ".join(f"{name}={getattr(x, 'shape', x)}" for name, x in given.items())
        case = Case(f"{contract.name}({shown}) in {draw.dtype}", arguments)
        try:
            expected = conformance.reference(contract, case)
        except Exception as error:
            message = (
                f"check: the reference failed on {case.label}; `examples` can give other calls"
            )
            raise ValueError(message) from error
        yield case, expected


def _as_dtype(array: Any, draw: InputGenerator) -> Any:
    """Converts a float array to the dtype under test, and a NumPy scalar to a Python number.

    Scalars get here because they have a `shape` too.
    """
    if not isinstance(array, np.ndarray):
        return array.item() if isinstance(array, np.generic) else array
    stored = dtypes.BY_NAME.get(array.dtype.name)
    return draw.array(array) if stored in dtypes.FLOATS else array

"""`infini.operator`: makes an operator of a function in `infini.lang`."""

import functools
import inspect
import itertools
import re
import types
import zlib
from collections.abc import Callable
from typing import Any, NoReturn, overload

from infini import backends
from infini.core import signatures
from infini.core.contract import Contract, Definition, named_parameters
from infini.core.signatures import REQUIRED, Parameter, Signature
from infini.dispatch import surface
from infini.dispatch.definitions import MOST_TASKS, Axes, FullKernel, UsersFormula
from infini.lang.kernels import Checks
from infini.runtime.forking import delays_fork

Function = Callable[..., Any]
_MOST_PARAMETERS = 32
_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_KINDS = {"float": "float", "int": "~int", "bool": "bool", "str": "str"}
_OPTIONAL = {"None", "Optional", "typing.Optional"}
_RESERVED = ("stream", "implementation_index", "config", "rules", "bases", "gradients", "wanted")
"""Names that a user's parameter cannot have. Every operator takes the first two, and our planners
and torch's schemas use the others."""
_keys: dict[str, "itertools.count[int]"] = {}


@overload
def operator(function: Function, /) -> Function: ...
@overload
def operator(
    *,
    reference: Function | None = None,
    tasks: Function | int | None = None,
    shapes: str | None = None,
    check_bounds: bool | None = None,
) -> Callable[[Function], Function]: ...
@delays_fork
def operator(
    function: Function | None = None,
    /,
    *,
    reference: Function | None = None,
    tasks: Function | int | None = None,
    shapes: str | None = None,
    check_bounds: bool | None = None,
) -> Function:
    """A decorator that makes an operator of a function in `infini.lang`.

    Without `tasks` the function is a formula, which returns its result for each element and may
    reduce along the last axis. The operator takes its parameters, and then an optional `out`.

    With `tasks` it is a full kernel, which takes the number of its task first, and writes to
    parameters named `out` or ending in `_out`. `tasks` gives their count, from the arguments and
    sizes that it names. `shapes`, such as "m k, n k -> m n", has each call checked and its outputs
    allocated. Indices are checked as the kernel runs: with `shapes` only those that depend on
    data, and with `check_bounds` all or none.

    `reference` computes the same in torch, from the same inputs. It serves `infini.check`,
    gradients, and the devices that the kernel does not run on.
    """
    if function is None:
        options: dict[str, Any] = {"tasks": tasks, "shapes": shapes, "check_bounds": check_bounds}
        return functools.partial(operator, reference=reference, **options)
    if not isinstance(function, types.FunctionType):
        _refuse("the function", "to be written with `def` or `lambda`", function, TypeError)
    if not (reference is None or callable(reference)):
        _refuse("`reference`", "a function", reference, TypeError)
    signature = _signature(function, is_full=tasks is not None)
    definition: UsersFormula | FullKernel
    if tasks is not None:
        axes = None if shapes is None else _parse_shapes(shapes, signature)
        _check_tasks(tasks, signature, axes or {})
        checks = _bounds_checks(check_bounds, has_shapes=axes is not None)
        definition = FullKernel(function, reference, signature, tasks, axes, checks)
    elif shapes is None and check_bounds is None:
        definition = UsersFormula(function, reference, signature)
    else:
        _refuse("a kernel with `shapes` or `check_bounds`", "`tasks`", None)
    return _declare(definition, shapes)


def _refuse(what: str, rule: str, value: object, kind: type[Exception] = ValueError) -> NoReturn:
    raise kind(f"operator: {what} needs {rule}, got {value!r:.80}")


def _declare(definition: UsersFormula | FullKernel, shapes: str | None) -> Function:
    function = definition.function
    contract = Contract(
        f"{function.__module__}.{function.__name__}",
        [definition.signature],
        definition.check,
        inspect.getdoc(function) or "",
        definition=definition,
        own_key=_key(definition, shapes),
    )
    made = surface.make_function(backends.EVERYTHING, contract)
    names = {name: getattr(function, name) for name in ("__name__", "__qualname__", "__module__")}
    vars(made).update(names)
    if function.__name__ == "<lambda>":  # torch.fx would look for the source of a lambda.
        vars(made)["__name__"] = contract.key
    return made


def _key(definition: Definition, shapes: str | None) -> str:
    """Returns the unique name under which the operator is registered with torch.

    torch caches compiled graphs by an operator's name, so the name includes a hash of what decides
    the output shapes. It is the same in every process, except that a function that is declared
    again gets a numbered suffix.
    """
    function = definition.function
    traits = function.__module__, signatures.show(definition.signature), shapes
    digest = zlib.crc32(repr((*traits, function.__code__.co_names)).encode())
    key = f"custom_{re.sub('[^A-Za-z0-9]', '_', function.__name__)}_{digest:08x}"
    earlier = next(_keys.setdefault(key, itertools.count()))
    return f"{key}_{earlier}" if earlier else key


def _signature(function: Function, is_full: bool) -> Signature:
    given = list(inspect.signature(function, follow_wrapped=False).parameters.values())
    label = f"`{function.__name__}`"
    if len(given) > _MOST_PARAMETERS:
        _refuse(label, f"at most {_MOST_PARAMETERS} parameters", len(given))
    for each in given:
        if each.kind not in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD):
            _refuse(label, "parameters with no `*` among them", str(each))
        if each.name in _RESERVED or not re.fullmatch(_NAME, each.name):
            _refuse(label, f"ASCII names other than {', '.join(_RESERVED)}", each.name)
    parameters = tuple(_parameter(each, is_full) for each in given[is_full:])
    kinds = [parameter.type for parameter in parameters]
    if not is_full and (not parameters or "out" in [p.name for p in parameters]):
        rule = "inputs and no `out`, or else `tasks`"
        _refuse(f"the formula {label}", rule, [each.name for each in given])
    if is_full and "out" not in kinds:
        rule = "the task's number first, and a parameter named `out` or ending in `_out`"
        _refuse(f"the kernel {label}", rule, [each.name for each in given])
    return parameters if is_full else (*parameters, Parameter("out", "out"))


def _parameter(given: inspect.Parameter, is_full: bool) -> Parameter:
    """Converts a Python parameter. Its type comes from its annotation, or else from its default."""
    name, default = given.name, REQUIRED if given.default is given.empty else given.default
    if is_full and (name == "out" or name.endswith("_out")):
        return Parameter(name, "out")
    annotation = given.annotation
    text = annotation.__name__ if isinstance(annotation, type) else str(annotation)
    words = set(re.findall(r"[\w.]+", text))
    is_optional = default is None or bool(words & _OPTIONAL)
    words -= _OPTIONAL
    kind = _KINDS.get(words.pop()) if len(words) == 1 else None
    if default is REQUIRED or default is None:
        return Parameter(name, kind or "tensor", is_optional, default)
    # A formula computes only with floats, so a parameter with an int default accepts floats too.
    implied = (
        "float" if type(default) is int and not is_full else _KINDS.get(type(default).__name__)
    )
    if implied is None or {kind or implied, implied} - {kind or implied, "float", "~int"}:
        _refuse(
            f"the default of `{name}`", "to be a number, bool, str or None of its type", default
        )
    return Parameter(name, kind or implied, is_optional, default)


def _parse_shapes(text: object, signature: Signature) -> dict[str, Axes]:
    if not isinstance(text, str):
        _refuse("`shapes`", 'a str such as "m k, n k -> m n"', text, TypeError)
    sides, shapes = text.split("->"), {}
    names = [[p.name for p in signature if p.type == kind] for kind in ("tensor", "out")]
    rule = f'a shape for each tensor, as in "{", ".join(names[0])} -> {", ".join(names[1])}"'
    if len(sides) != 2:
        _refuse("`shapes`", rule, text)
    for side, tensors in zip(sides, names, strict=True):
        parts = side.split(",") if side.strip() or tensors else []
        if len(parts) != len(tensors):
            _refuse("`shapes`", rule, text)
        for tensor, part in zip(tensors, parts, strict=True):
            for word in part.split():
                if not re.fullmatch(f"{_NAME}|[0-9]{{1,15}}", word):
                    _refuse("`shapes`", "names and ints, with spaces between the axes", word)
                if word in [parameter.name for parameter in signature]:
                    _refuse("`shapes`", "other names than the parameters have", word)
            shapes[tensor] = tuple(int(word) if word.isdigit() else word for word in part.split())
    return shapes


def _check_tasks(tasks: object, signature: Signature, shapes: dict[str, Axes]) -> None:
    if type(tasks) is int and 0 <= tasks <= MOST_TASKS:
        return
    names = named_parameters(tasks) if isinstance(tasks, types.FunctionType) else None
    if names is None:
        _refuse("`tasks`", "an int from 0 to 2^48, or a function with named parameters", tasks)
    sizes = (axis for axes in shapes.values() for axis in axes if isinstance(axis, str))
    known = [*[parameter.name for parameter in signature], *dict.fromkeys(sizes)]
    for name in names:
        if name not in known:
            _refuse("a parameter of `tasks`", f"to be one of {', '.join(known)}", name)


def _bounds_checks(check_bounds: object, has_shapes: bool) -> Checks:
    if check_bounds is None:
        return Checks.DATA if has_shapes else Checks.ALL
    if type(check_bounds) is not bool:
        _refuse("`check_bounds`", "True, False or None", check_bounds, TypeError)
    return Checks.ALL if check_bounds else Checks.NONE

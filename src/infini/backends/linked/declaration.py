"""`infini.link`: checks a declaration, and makes a provider of it."""

import contextlib
import inspect
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, TypeVar

from infini.backends import REGISTRY
from infini.backends.linked import c_prototypes, checks, prototypes, providers
from infini.backends.linked.library import Library
from infini.backends.linked.providers import Form, Provider
from infini.core import platforms
from infini.core.contract import Contract
from infini.core.errors import is_installed, suggestion
from infini.core.signatures import TENSOR_TYPES, python_name
from infini.dispatch.selection import LINKED_SLOTS
from infini.runtime.forking import delays_fork

Adapter = TypeVar("Adapter", bound=Callable[..., None])
_DEFERRED = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


@delays_fork
def link(
    operator: str,
    *,
    platform: str,
    slot: int,
    library: Library | None = None,
    symbol: str | Sequence[str] | None = None,
    returns: str | None = None,
    error_text: str | None = None,
    headers: Sequence[str] = (),
    schema: str | None = None,
    dispatch_key: str | None = None,
    tensors: Literal["torch", "numpy"] | None = None,
    strided: Sequence[str] = (),
    any_strides: Sequence[str] = (),
    declines: Callable[..., str | None] | None = None,
    handle: Callable[..., Any] | None = None,
) -> Callable[[Adapter], Adapter]:
    """Makes the decorated adapter the operator's implementation in `slot`, from 16 to 31.

    With a `library`, the adapter is first passed one of its functions. Name that either by its
    `symbol`, in C or as demangled C++, with the type that it `returns` and any C++ `headers`, or by
    its torch dispatcher `schema`, with the `dispatch_key` that must have a kernel. For a list of C
    symbols it is passed a namespace of them. If they return a "status", any but 0 raises, in the
    words of the function `error_text`.

    The adapter is then passed what it names of the operator's arguments, `stream` and `handle`, and
    writes the outputs. Tensors are contiguous, except that those in `strided` need only a last
    stride of 1, and those in `any_strides` come as they lie. On the CPU, a C or Python provider
    gets NumPy arrays unless the caller passes torch tensors; `tensors` asks for one kind always.

    `declines` also names arguments, or `device`, and is passed tensors without data. It returns
    the reason why the provider cannot serve such a call, or `None`.

    `handle` is called once for each device, and its result is the adapter's `handle`.
    """
    contract = _contract(operator)
    _check_place(platform, slot)
    if contract is None:  # It cannot be called here, and the package's other providers can.
        return lambda adapter: adapter
    headers = checks.texts("link", "headers", headers)
    for_symbol = {"returns": returns, "error_text": error_text, "headers": headers}
    fields: dict[str, Any] = {}
    if library is None:
        unused = {"symbol": symbol, "schema": schema, "dispatch_key": dispatch_key, **for_symbol}
        if name := next(filter(unused.__getitem__, unused), None):
            raise TypeError(f"link: `{name}` needs a `library`, an infini.Library, got None")
    elif not isinstance(library, Library):
        raise TypeError(f"link: `library` needs an infini.Library, got {library!r}")
    elif (symbol is None) == (schema is None):
        raise TypeError("link: with a `library`, it needs exactly one of `symbol` and `schema`")
    elif symbol is not None:
        checks.absent("link", "`symbol`", dispatch_key=dispatch_key)
        fields = _read_symbol(library, symbol, returns, error_text, headers)
    else:
        checks.absent("link", "`schema`", **for_symbol)
        fields["schema"] = checks.text("link", "schema", schema)
        fields["dispatch_key"] = checks.text("link", "dispatch_key", dispatch_key)

    _check_tensors(tensors, platform, schema)
    fields["strided"] = _tensor_names("strided", strided, contract)
    fields["any_strides"] = _tensor_names("any_strides", any_strides, contract)
    if declines is not None:
        _parameters("`declines`", declines, None, contract, "device")
    if handle is not None:
        _parameters("`handle`", handle, library, None, "device")
    fields |= {"tensors": tensors, "declines": declines, "handle": handle}

    @delays_fork
    def declare(adapter: Adapter) -> Adapter:
        provider = Provider(operator, platform, slot, library, adapter, **fields)
        _check_adapter(provider, contract)
        providers.add(provider)
        return adapter

    return declare


def link_forms(
    operator: str,
    platform: str,
    forms: Sequence[Form],
    declines: Callable[..., str | None] | None = None,
    strided: Sequence[str] = (),
) -> Callable[[Adapter], Adapter]:
    """`link` for a shipped provider whose function differs between its library's versions.

    The first of the `forms` that is installed counts. Those of one library have to be adjacent.
    """
    contract = _contract(operator)
    assert contract is not None
    for check in filter(None, (declines, *(limit for form in forms for limit in form.limits))):
        _parameters("`declines`", check, None, contract, "device")
    fields: dict[str, Any] = forms[0]._asdict() | {"forms": tuple(forms), "declines": declines}
    fields["strided"] = _tensor_names("strided", strided, contract)

    @delays_fork
    def declare(adapter: Adapter) -> Adapter:
        provider = Provider(operator, platform, LINKED_SLOTS.start, adapter=adapter, **fields)
        _check_adapter(provider, contract)
        providers.add(provider)
        return adapter

    return declare


def _read_symbol(
    library: Library,
    symbol: str | Sequence[str],
    returns: str | None,
    error_text: str | None,
    headers: tuple[str, ...],
) -> dict[str, Any]:
    """Parses the symbol as C or as C++, or as both if only the library's file can tell which."""
    for name, text in (("returns", returns), ("error_text", error_text)):
        if text is not None:
            checks.text("link", name, text)
    if isinstance(symbol, list | tuple) and symbol:
        symbol = checks.texts("link", "symbol", symbol)
    else:
        symbol = checks.text("link", "symbol", symbol)

    fields: dict[str, Any] = {"symbol": symbol}
    has_status = returns == c_prototypes.STATUS.base and not headers
    if not isinstance(symbol, str) or error_text or has_status:
        checks.absent("link", "C functions", headers=headers)
        return fields | {"interface": c_prototypes.parse_all(symbol, returns, error_text)}
    is_cpp = bool(headers or re.search(r"::|[<&]|\[abi:", f"{symbol} {returns}"))
    if not is_cpp and (library.path or returns is None):
        fields["interface"] = c_prototypes.parse_all(symbol, returns)
        with contextlib.suppress(ValueError):
            fields["prototype"] = returns and prototypes.parse(symbol, returns, headers)
        return fields
    fields["prototype"] = prototypes.parse(symbol, checks.text("link", "returns", returns), headers)
    with contextlib.suppress(ValueError):
        fields["interface"] = c_prototypes.parse_all(symbol, returns)
    return fields


def _contract(operator: str) -> Contract | None:
    """Returns the operator's contract, or `None` for an ATen operator if torch is absent."""
    contract = REGISTRY.contract(checks.text("link", "operator", operator))
    if contract is None and operator in REGISTRY.known_names():
        if not is_installed("torch"):
            return None
        raise ValueError(
            f"link: the operator {operator!r} is ATen's, and needs a torch that has it"
        )
    if contract is None:
        hint = suggestion(operator, REGISTRY.known_names())
        raise ValueError(f"link: there is no operator {operator!r}{hint}")
    return contract


def _check_place(platform: str, slot: int) -> None:
    checks.text("link", "platform", platform)
    if platform not in platforms.PLATFORMS and platform not in platforms.known():
        rule = f"one of {', '.join(platforms.known())}"
        hint = "an `infini.platforms` entry point adds another"
        raise ValueError(f"link: `platform` needs {rule}, got {platform!r}; {hint}")
    if type(slot) is not int or slot not in LINKED_SLOTS:
        kind = ValueError if type(slot) is int else TypeError
        raise kind(
            f"link: `slot` needs an int from {LINKED_SLOTS[0]} to {LINKED_SLOTS[-1]}, got {slot!r}"
        )


def _check_tensors(tensors: object, platform: str, schema: str | None) -> None:
    if tensors is not None and checks.text("link", "tensors", tensors) not in ("torch", "numpy"):
        raise ValueError(f"link: `tensors` needs 'torch', 'numpy' or None, got {tensors!r}")
    if tensors == "numpy" and (schema or platform != platforms.CPU.name):
        where = "with a `schema`" if schema else f"on {platform}"
        raise ValueError(f"link: `tensors` needs 'torch' or None {where}, got 'numpy'")


def _tensor_names(keyword: str, given: Sequence[str], contract: Contract) -> tuple[str, ...]:
    names = checks.texts("link", keyword, given)
    known = [p.name for form in contract.signatures for p in form if p.type in TENSOR_TYPES]
    _check_names(f"`{keyword}`", names, known, f"a tensor of {contract.name}")
    return names


def _check_adapter(provider: Provider, contract: Contract) -> None:
    names = _parameters(
        "the adapter", provider.adapter, provider.library, contract, "stream", "handle"
    )
    first = provider.adapter.__code__.co_varnames[0] if provider.library else None
    # Released programs, which all use `distribution`, may have given it any name.
    has_path = provider.library is not None and provider.library.path is not None
    if has_path and first in (*contract.parameter_names, "stream", "handle"):
        rule = "a first parameter for the library's function, before the operator's"
        raise TypeError(f"link: the adapter needs {rule}, got `{first}` first")
    if "handle" in names and not provider.handle:
        raise TypeError("link: the adapter names `handle`, so `handle` needs a function, got None")
    if provider.handle and "handle" not in names:
        raise TypeError("link: with `handle`, the adapter needs a parameter of that name")
    written = {p.name for form in contract.signatures for p in form if p.type in ("out", "inout")}
    if provider.library is None and written and not written.intersection(names):
        rule = f"to name what it writes, such as `{min(written)}`, since its result is ignored"
        raise TypeError(f"link: the adapter needs {rule}, got ({', '.join(names)})")


def _parameters(
    what: str, function: Any, library: Library | None, contract: Contract | None, *more: str
) -> list[str]:
    """Checks the function's parameters and returns their names, without the first one if that takes
    the library's function."""
    if not inspect.isfunction(function):
        raise TypeError(f"link: {what} needs to be a Python function, got {function!r}")
    if function.__code__.co_flags & _DEFERRED:
        raise TypeError(f"link: {what} needs to run when it is called, so no `async` or `yield`")
    parameters = inspect.signature(function, follow_wrapped=False).parameters
    if any(p.kind > p.POSITIONAL_OR_KEYWORD for p in parameters.values()):
        raise TypeError(f"link: {what} needs named positional parameters only")
    if library and not parameters:
        raise TypeError(f"link: {what} needs a first parameter, for the library's function")
    known = [*map(python_name, contract.parameter_names if contract else ()), *more]
    names = list(parameters)[bool(library) :]
    _check_names(what, names, known, f"a parameter of {contract.name}" if contract else "`device`")
    return names


def _check_names(what: str, names: Sequence[str], known: Collection[str], role: str) -> None:
    for name in names:
        if name not in known:
            hint = suggestion(name, known) or f"; it may name {', '.join(dict.fromkeys(known))}"
            raise ValueError(f"link: {what} names `{name}`, which is not {role}{hint}")

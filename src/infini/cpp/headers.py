"""Makes the C++ header of each operator from its contract."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence

from infini.core.contract import Contract, scoped_class_name
from infini.core.signatures import TENSOR_TYPES, Parameter, Signature, show

NUMBER_TYPES = {
    "add_rms_norm": {"eps": "float"},
    "fused_add_rms_norm": {"epsilon": "float"},
    "gemm": {"alpha": "float", "beta": "float", "trans_a": "int", "trans_b": "int"},
    "paged_attention_infinilm": {"scale": "float"},
    "paged_attention_prefill_infinilm": {"scale": "float"},
    "random_sample_infinilm": dict.fromkeys(("random_val", "topp", "temperature"), "float"),
    "rms_norm": {"eps": "float"},
    "top_k_top_p_sample_infinilm": dict.fromkeys(("seed", "offset"), "std::uint64_t"),
}
"""The parameters that the C++ InfiniOps declares as neither `double` nor `std::int64_t`."""

RETURNS_VALUE = ("add", "embedding", "gemm", "scaled_dot_product_attention", "silu_and_mul")
"""The operators that have a `MakeReturnValue` in `infini/ops/return_values.h`."""

_BY_VALUE = {
    "int": "std::int64_t",
    "~int": "std::int64_t",
    "float": "double",
    "bool": "bool",
    "dtype": "DataType",
}
_BY_REFERENCE = {
    **dict.fromkeys(TENSOR_TYPES, "Tensor"),
    "str": "std::string",
    "packed": "PackedWeight",
    "[int]": "std::vector<std::int64_t>",
    "int | [int]": "std::vector<std::int64_t>",
    "[[int]]": "std::vector<std::vector<std::int64_t>>",
    "[float]": "std::vector<double>",
    "[T]": "std::vector<Tensor>",
    "[T?]": "std::vector<std::optional<Tensor>>",
}
_WIDTH = 100


def text(contracts: Sequence[Contract]) -> str:
    """Returns all the headers, each after a line that names it, for `setup.py` to split."""
    files = {f"base/{contract.name}.h": _header(contract) for contract in contracts}
    # These paths are relative, since a program may have a folder `base` of its own.
    includes = [f'#include "../../{path}"' for path in files]
    files["infini/ops/operators.h"] = ["#pragma once", *includes]
    lines = ["// Made from the contracts by `make generate`."]
    for path, contents in files.items():
        lines += [f"// File: {path}", *contents]
    return "\n".join([*lines, ""])


def cpp_type(contract: Contract, parameter: Parameter) -> str:
    usual = _BY_VALUE.get(parameter.type) or _BY_REFERENCE[parameter.type]
    name = NUMBER_TYPES.get(contract.name, {}).get(parameter.name, usual)
    return f"std::optional<{name}>" if parameter.is_optional else name


def _header(contract: Contract) -> list[str]:
    *scopes, name = scoped_class_name(contract.name)
    includes, bases = ["operator.h"], [f"Operator<{name}>", "detail::Builtin"]
    if contract.name in RETURNS_VALUE:
        includes.append("return_values.h")
        bases.append(f"detail::{name}ReturnValue")
    head = f"class {_deprecation(contract)}{name} : "
    lines = [
        "#pragma once",
        *(f'#include "infini/ops/{include}"' for include in includes),
        f"namespace {'::'.join(['infini', 'ops', *scopes])} {{",
        *_comment(contract.doc),
        *_wrapped(head, [f"public {base}" for base in bases], " {", "    "),
        " public:",
        f'  static constexpr char kName[] = "{contract.name}";',
    ]
    for signature in contract.signatures:
        lines += _overloads(contract, signature)
    if "eps" in contract.implied:
        lines += [
            " private:",
            "  // The form without `eps` uses the one that `Make` was given.",
            f"  mutable std::optional<double> eps_ = {contract.implied['eps']};",
        ]
    return [*lines, "};", "}"]


def _deprecation(contract: Contract) -> str:
    if contract.replacement:
        return f'[[deprecated("use `{"::".join(scoped_class_name(contract.replacement))}`")]] '
    return "[[deprecated]] " if contract.is_deprecated else ""


def _comment(doc: str) -> Iterator[str]:
    for line in doc.splitlines():
        for part in textwrap.wrap(line, _WIDTH - 4, break_on_hyphens=False) or [""]:
            # A final backslash would make the next line a part of the comment.
            yield f"/// {part}".rstrip() + " //" * part.endswith("\\")


def _overloads(contract: Contract, signature: Signature) -> Iterator[str]:
    declarations = [_declaration(contract, parameter) for parameter in signature]
    arguments = [_name(parameter) for parameter in signature]
    statements = []
    if "eps" in contract.implied:
        if "eps" in arguments:
            statements.append("    if (is_preparing_) eps_ = eps;")
        else:
            arguments.insert(arguments.index("out"), "eps_")
    if signature in contract.deprecated_signatures and not contract.is_deprecated:
        yield "  [[deprecated]]"
    yield from _function(declarations, statements, arguments)

    for place in _numbers_taken_for_bool(contract, signature):
        yield f"  // A plain number is `{show(signature[place : place + 1])}`, and not a `bool`."
        yield "  template <typename T, std::enable_if_t<std::is_arithmetic_v<T>, int> = 0>"
        generic = [*declarations[:place], f"T {arguments[place]}", *declarations[place + 1 :]]
        yield from _function(generic, statements, arguments)


def _numbers_taken_for_bool(contract: Contract, signature: Signature) -> Iterator[int]:
    """Yields the places of the optional numbers for which an otherwise equal overload has a `bool`.

    C++ would rather convert 2.0 to `true` than to a `std::optional<double>`.
    """
    overloads = [[cpp_type(contract, p) for p in other] for other in contract.signatures]
    own = [cpp_type(contract, parameter) for parameter in signature]
    for place, parameter in enumerate(signature):
        is_optional_number = parameter.is_optional and parameter.type in ("int", "~int", "float")
        if is_optional_number and [*own[:place], "bool", *own[place + 1 :]] in overloads:
            yield place


def _function(declarations: list[str], statements: list[str], arguments: list[str]) -> list[str]:
    return [
        *_wrapped("  void operator()(", declarations, ") const {", "      "),
        *statements,
        *_wrapped("    Run({", (f"Pass({name})" for name in arguments), "});", "         "),
        "  }",
    ]


def _declaration(contract: Contract, parameter: Parameter) -> str:
    name = cpp_type(contract, parameter)
    return f"{name if parameter.type in _BY_VALUE else f'const {name}&'} {_name(parameter)}"


def _name(parameter: Parameter) -> str:
    """Returns the name in lower case, since programs have macros such as `M`."""
    return parameter.name.lower()


def _wrapped(head: str, items: Iterable[str], tail: str, indent: str) -> list[str]:
    """Returns `head`, the items with commas between them, and `tail`, in lines that fit."""
    *leading, last = items
    lines = [head]
    for item in (*(f"{item}, " for item in leading), last + tail):
        if len(lines[-1] + item.rstrip()) > _WIDTH:
            lines.append(indent)
        lines[-1] += item
    return [line.rstrip() for line in lines]

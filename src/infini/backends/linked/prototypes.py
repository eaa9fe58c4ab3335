"""A C++ function's signature, read from its demangled symbol, and the glue source that calls it."""

import itertools
import re
from typing import NamedTuple

MAX_LENGTH = 16384
MAX_DEPTH = 32

_INTEGER = r"(?:(?:un)?signed )?(?:char|short|int|long|long long)"
_STRING = r"std::string|std::(?:__cxx11::)?basic_string(?:_view)?<char,.*>"
_SCHEMA_TYPES = {
    "at::Tensor": "Tensor",
    "at::Generator": "Generator",
    "c10::ScalarType": "ScalarType",
    "c10::Device": "Device",
    "bool": "bool",
    "float|double": "float",
    rf"{_INTEGER}|c10::SymInt|.*\*": "int",
}


class Prototype(NamedTuple):
    symbol: str
    name: str
    parameters: tuple[str, ...]
    returns: str
    headers: tuple[str, ...]

    def source(self) -> str:
        """Returns the glue's C++ source. The glue takes the address to call as an argument, so
        functions with the same signature share one source."""
        passed = [_passed_as(parameter) for parameter in self.parameters]
        arguments = "".join(f", {schema} a{index}" for index, (schema, _) in enumerate(passed))
        types = [f"{self.returns}({', '.join(self.parameters)})", *(held for _, held in passed)]
        return "\n".join(
            [
                '#include "glue.h"',
                *(f'#include "{header}"' for header in self.headers),
                f"static infini::Glue<{', '.join(types)}> glue(",
                f'    INFINI_NAMESPACE, INFINI_NAME "(int address, int calls{arguments}) -> Any");',
                "",
            ]
        )


def parse(symbol: str, returns: str, headers: tuple[str, ...]) -> Prototype:
    if len(symbol) > MAX_LENGTH or max(_depths(symbol), default=0) > MAX_DEPTH:
        rule = f"at most {MAX_LENGTH} characters, and templates at most {MAX_DEPTH} deep"
        raise ValueError(f"link: `symbol` needs {rule}, got {symbol!r:.200}")
    parts = re.fullmatch(r"(?=[^()]*\w)([^()]*)\(([^()]*)\)", symbol)
    if not parts or not _is_type_list(parts[2]) or "&&" in symbol or "..." in symbol:
        rule = "a demangled function such as 'f(at::Tensor const&, long)'"
        limits = "without function pointers, rvalue references or `...`"
        raise ValueError(f"link: `symbol` needs {rule}, {limits}, got {symbol!r}")
    return Prototype(symbol, parts[1], tuple(_split(parts[2])), returns, headers)


def _depths(text: str) -> list[int]:
    """Returns the number of open angle brackets after each character."""
    return list(itertools.accumulate((letter == "<") - (letter == ">") for letter in text))


def _is_type_list(types: str) -> bool:
    depths = [0, *_depths(types)]
    is_plain = re.fullmatch(r"[\w:<>,&*\[\] -]*", types)
    return bool(is_plain) and min(depths) == depths[-1] == 0 and all(_split(types))


def _split(types: str) -> list[str]:
    """Splits the text at the commas that are outside angle brackets."""
    if not types.strip():
        return []
    commas = [at for at, depth in enumerate(_depths(types)) if types[at] == "," and not depth]
    pairs = itertools.pairwise([-1, *commas, len(types)])
    return [types[start + 1 : stop].strip() for start, stop in pairs]


def _passed_as(parameter: str) -> tuple[str, str]:
    """Returns the parameter's type in the glue's schema, and the C++ type that holds its value
    during the call."""
    value = parameter.removesuffix("&").strip().removesuffix(" const")
    if re.fullmatch(_STRING, value):
        return "str", "std::string"
    if wrapper := re.fullmatch(r"(std::optional|std::vector|c10::ArrayRef)<( *[^ ,].*)>", value):
        item = _split(wrapper[2])[0]
        schema, held = _passed_as(item)
        if wrapper[1] != "std::optional":
            return f"{schema}[]", f"std::vector<{held}>"
        # A reference to `optional<T const>` does not bind to an `optional<T>`.
        return f"{schema}?", f"std::optional<{held}{' const' * item.endswith(' const')}>"
    known = (schema for pattern, schema in _SCHEMA_TYPES.items() if re.fullmatch(pattern, value))
    return next(known, "Scalar"), value

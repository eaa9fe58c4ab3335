"""Reads the declarations of C functions, as `nm -C` would print them or as a header has them."""

import ctypes
import platform
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from infini.backends.linked.prototypes import MAX_LENGTH

MAX_PARAMETERS = 127
"""The number of parameters that the C standard guarantees."""
_MAX_STARS = 4

_INTEGERS = {
    "char": "byte",
    **dict.fromkeys(("short", "short int"), "short"),
    **dict.fromkeys(("int", ""), "int"),
    **dict.fromkeys(("long", "long int"), "long"),
    **dict.fromkeys(("long long", "long long int"), "longlong"),
}
_SPELLINGS = {
    **{f"{sign} {words}": kind for words, kind in _INTEGERS.items() for sign in ("", "signed")},
    **{f"unsigned {words}": f"u{kind}" for words, kind in _INTEGERS.items()},
    **{f"{u}int{bits}_t": f"{u}int{bits}" for bits in (8, 16, 32, 64) for u in ("", "u")},
    **dict.fromkeys(("size_t", "uintptr_t"), "size_t"),
    **dict.fromkeys(("ssize_t", "ptrdiff_t", "intptr_t"), "ssize_t"),
    " char": "ubyte" if platform.machine() == "aarch64" else "byte",
    "bool": "bool",
    "_Bool": "bool",
    "float": "float",
    "double": "double",
}
_NUMBERS = {
    tuple(sorted(words.split())): getattr(ctypes, f"c_{kind}")
    for words, kind in _SPELLINGS.items()
    if words.strip()
}
_TYPE_WORDS = {"void", "complex", "_Complex", *(w for key in _NUMBERS for w in key)}
_QUALIFIERS = {"const", "volatile", "restrict", "__restrict", "__restrict__"}
_NAME = "[A-Za-z_][A-Za-z0-9_]*"
_DECORATION = re.compile(r'/\*(?:[^*]|\*(?!/))*\*/|//.*|\bextern\b(?: "C")?')


class CType(NamedTuple):
    base: str
    number: Any
    """The ctypes type of `base`, or `None` if that is no number."""
    stars: int

    def __str__(self) -> str:
        return self.base + "*" * self.stars

    @property
    def pointee(self) -> "CType":
        return self._replace(stars=self.stars - 1)

    @property
    def ctypes_type(self) -> Any:
        """The matching ctypes type, or `None` for `void` and for a type known only by its name."""
        return ctypes.c_void_p if self.stars else self.number


STATUS = CType("status", ctypes.c_int, 0)
TEXT = CType("char", _NUMBERS["char",], 1)
VOID = CType("void", None, 0)


class Parameter(NamedTuple):
    type: CType
    is_out: bool


class Function(NamedTuple):
    name: str
    parameters: tuple[Parameter, ...]
    returns: CType


class Interface(NamedTuple):
    """The C functions of one provider."""

    functions: tuple[Function, ...]
    is_list: bool
    error_text: Function | None

    @property
    def names(self) -> list[str]:
        return [each.name for each in (*self.functions, self.error_text) if each]


def parse_all(
    symbol: str | Sequence[str], returns: str | None, error_text: str | None = None
) -> Interface:
    symbols = [symbol] if isinstance(symbol, str) else symbol
    result = None if returns is None else _result(returns, "returns", returns)
    functions = tuple(parse(each, result) for each in symbols)
    seen = set()
    for function in functions:
        if function.name in seen:
            raise ValueError(f"link: `symbol` needs each function once, got {function.name} twice")
        seen.add(function.name)
    explain = None if error_text is None else _parse_error_text(error_text, functions)
    return Interface(functions, not isinstance(symbol, str), explain)


def _parse_error_text(text: str, functions: Sequence[Function]) -> Function:
    if all(function.returns != STATUS for function in functions):
        raise TypeError('link: `error_text` needs a function with a status: say returns="status"')
    explain = parse(text, TEXT, "error_text")
    kinds = [parameter.type.ctypes_type for parameter in explain.parameters]
    if explain.returns != TEXT or kinds not in ([], [ctypes.c_int], [ctypes.c_uint]):
        raise _refusal("error_text", "a function that takes an int or nothing and gives text", text)
    return explain


def parse(text: str, returns: CType | None, keyword: str = "symbol") -> Function:
    """A return type in `text` overrides `returns`."""
    bare = _DECORATION.sub(" ", text) if len(text) <= MAX_LENGTH else ""
    parts = re.fullmatch(r"([^()]*)\(([^()]*)\)\s*(?:;\s*)?", bare)
    head = _tokens(parts[1]) if parts else None
    if not parts or not head or not re.fullmatch(_NAME, head[-1]):
        rule = "a C function such as 'f(float const*, long)', with `void*` for a function pointer"
        raise _refusal(keyword, rule, text)
    if len(head) > 1:
        returns = _result(" ".join(head[:-1]), keyword, text)
    if returns is None:
        raise TypeError(f"link: `returns` needs a str, the type that {head[-1]} returns, got None")
    items = [] if parts[2].strip() in ("", "void") else parts[2].split(",")
    if len(items) > MAX_PARAMETERS:
        raise _refusal(keyword, f"at most {MAX_PARAMETERS} parameters", text)
    return Function(head[-1], tuple(_parameter(item, keyword, text) for item in items), returns)


def _result(text: str, keyword: str, whole: str) -> CType:
    if text.strip() == STATUS.base:
        return STATUS
    kind = _type(_tokens(text))
    if kind is None or not (kind.ctypes_type or kind == VOID):
        rule = f"a C type in place of {text.strip()!r}, such as `status`, `void`, `int` or `void*`"
        raise _refusal(keyword, rule, whole)
    return kind


def _parameter(text: str, keyword: str, whole: str) -> Parameter:
    tokens = _tokens(text)
    is_out = tokens[:1] == ["out"]
    kind = _type(tokens[is_out:])
    if kind is None or not kind.ctypes_type:
        hint = "a number or a pointer, with `void*` for a handle and `int` for an enum"
        raise _refusal(keyword, f"a C type in place of {text.strip()!r}: {hint}", whole)
    if is_out and not (kind.stars and kind.pointee.ctypes_type):
        hint = "such as `out size_t*`, or `out void**` for a handle"
        raise _refusal(keyword, f"a pointer to a known type after `out`, {hint}", whole)
    if is_out and tokens[-1].startswith("["):
        rule = "one value after `out`; for an array, leave `out` off and pass a NumPy array"
        raise _refusal(keyword, rule, whole)
    return Parameter(kind, is_out)


def _tokens(text: str) -> list[str]:
    """Splits a type into tokens and drops its qualifiers. A character that cannot be part of a type
    becomes a token of its own."""
    return [t for t in re.findall(rf"{_NAME}|\[\w*\]|\S", text) if t not in _QUALIFIERS]


def _type(tokens: list[str]) -> CType | None:
    """The type of a parameter, which may have a name."""
    shape = "".join(
        "w" if re.fullmatch(_NAME, t) else t[-1] if t[0] in "*[" else "?" for t in tokens
    )
    parts = re.fullmatch(r"(w+)(?:(\*+)w?)?(\]?)", shape)
    if not parts:
        return None
    words, stars = tokens[: len(parts[1])], len(parts[2] or "") + len(parts[3])
    is_tagged = words[0] in ("enum", "struct", "union")
    is_name = words[-1] not in _TYPE_WORDS and not re.match("__int[0-9]", words[-1])
    if not parts[2] and len(words) > 1 + is_tagged and is_name:
        words.pop()
    number = ctypes.c_int if words[0] == "enum" else _NUMBERS.get(tuple(sorted(words)))
    is_one_name = len(words) == 1 + is_tagged
    if stars > _MAX_STARS or not (is_one_name or (number and not is_tagged)):
        return None
    return CType(" ".join(words), number, stars)


def _refusal(keyword: str, rule: str, text: str) -> ValueError:
    return ValueError(f"link: `{keyword}` needs {rule:.300}, got {text!r:.300}")

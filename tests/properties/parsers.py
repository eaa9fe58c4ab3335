"""Properties of the parsers that we wrote: C++ signatures, and `ops.json`.

Each reads back what was written from a known structure, and meets damaged text with a `ValueError`
that says where it came from, or with a result that is well formed.
"""

import json
import re
import tempfile
from pathlib import Path

from infini.backends.linked import prototypes
from infini.core.selection import Selection

_LEAVES = {
    "at::Tensor": "Tensor",
    "at::Generator": "Generator",
    "c10::ScalarType": "ScalarType",
    "c10::Device": "Device",
    "bool": "bool",
    "double": "float",
    "float": "float",
    "long": "int",
    "unsigned long long": "int",
    "signed char": "int",
    "c10::SymInt": "int",
    "void*": "int",
    "c10::Scalar": "Scalar",
    "std::basic_string_view<char, std::char_traits<char> >": "str",
    "std::__cxx11::basic_string<char, std::char_traits<char>, std::allocator<char> >": "str",
}
_SYMBOL_NOISE = [
    *'()<>,&*: "\\\n\0é',
    "&&",
    "...",
    " const",
    "std::optional<",
    "std::vector<",
    "<>",
]
_JSON_NOISE = [
    *(bytes([byte]) for byte in b'{}[]",:\\-.e 019\0\xff'),
    *(b"true", b"null", b"NaN", b"1e999", b'"all"', b"\\ud800", b"\xef\xbb\xbf", b"32"),
]


def _damaged(text, noise, chance):
    for _ in range(chance.randint(1, 3)):
        start = chance.randint(0, len(text))
        stop = start + chance.choice((0, 0, 1, 1, 5, len(text)))
        piece = chance.choice(
            (text[:0], chance.choice(noise), text[chance.randint(0, start) : stop][:1000])
        )
        text = text[:start] + piece * chance.choice((1,) * 30 + (2, 5000)) + text[stop:]
    return text


def _cpp_type(chance, depth=0):
    """As the demangler writes it, and as the glue's schema should."""
    if depth == 3 or chance.random() < 0.6:
        return chance.choice([*_LEAVES.items()])
    item, schema = _cpp_type(chance, depth + 1)
    return chance.choice(
        (
            (f"std::optional<{item} >", f"{schema}?"),
            (f"c10::ArrayRef<{item}>", f"{schema}[]"),
            (f"std::vector<{item}, std::allocator<{item} > >", f"{schema}[]"),
        )
    )


def check_signatures(chance):
    """Returns whether the damaged text was refused."""
    types = [_cpp_type(chance) for _ in range(chance.randint(0, 6))]
    parameters = tuple(name + chance.choice(("", "&", " const&")) for name, _ in types)
    name = chance.choice(("f", "at::cpu::silu", "void vllm::run<float, 4>"))
    symbol = f"{name}({', '.join(parameters)})"
    prototype = prototypes.parse(symbol, "void", ())
    assert (prototype.name, prototype.parameters) == (name, parameters), symbol
    assert _schemas(prototype) == [schema for _, schema in types], symbol

    symbol = _damaged(symbol, _SYMBOL_NOISE, chance)
    try:
        prototype = prototypes.parse(symbol, "void", ())
    except ValueError as error:
        assert str(error).startswith("link: `symbol` needs "), symbol  # noqa: PT017
        return True
    assert len(_schemas(prototype)) == len(prototype.parameters), symbol
    for parameter in prototype.parameters:
        assert parameter, symbol
        assert parameter.count("<") == parameter.count(">"), symbol
    return False


def _schemas(prototype):
    declared = re.search(r'"\(int address, int calls(.*)\) -> Any"', prototype.source())[1]
    return re.findall(r", (\S+) a\d+", declared)


def _entry(chance):
    """An operator's entry, and the slots that it keeps."""
    slots = chance.sample(range(32), chance.randint(1, 4))
    return chance.choice(
        (
            ({"implementations": slots}, set(slots)),
            ({"implementations": "all"}, set(range(32))),
            (["add.h", {"path": "add.cuh", "backend": "cuda"}], set(range(32))),
        )
    )


def _any_json(chance, depth=0):
    if depth == 3 or chance.random() < 0.5:
        return chance.choice((None, True, -1, 0, 8, 32, 1.0, 10**30, "", "all", "add.h"))
    keys = chance.sample(("implementations", "path", "backend", "add", ""), chance.randint(0, 2))
    members = {key: _any_json(chance, depth + 1) for key in keys}
    return chance.choice((members, [*members.values()]))


def check_selections(chance):
    """Returns whether the damaged file was refused."""
    names = ("add", "rms_norm", "linear", "é")
    entries = {name: _entry(chance) for name in chance.sample(names, chance.randint(0, 3))}
    document = {name: entry for name, (entry, _) in entries.items()}
    text = json.dumps(document, indent=chance.choice((None, 1)), ensure_ascii=False)
    data = text.encode(chance.choice(("utf-8", "utf-8", "utf-8-sig", "utf-16")))
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        Path(file.name).write_bytes(data)
        selection = Selection(file.name)
        for name in names:
            assert _slots(selection, name) == entries.get(name, (None, set()))[1], data

        wrong_value = json.dumps(document | {"add": _any_json(chance)}).encode()
        data = chance.choice((wrong_value, _damaged(data, _JSON_NOISE, chance)))
        Path(file.name).write_bytes(data)
        try:
            selection = Selection(file.name)
        except ValueError as error:
            assert str(error).startswith(f"INFINI_OPS_OPS: {file.name}: "), data  # noqa: PT017
            return True
    for name, entry in json.loads(data).items():
        is_listed = isinstance(entry, dict) and isinstance(entry.get("implementations"), list)
        slots = entry["implementations"] if is_listed else range(32)
        assert _slots(selection, name) == set(slots) != set(), data
    return False


def _slots(selection, name):
    return {slot for slot in range(32) if selection.has_slot(name, slot)}


PARSERS = {"signatures": check_signatures, "ops.json": check_selections}

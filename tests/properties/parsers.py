"""Properties of the parsers that we wrote: C and C++ signatures, `ops.json`, slot orders and GGUF.

Each reads back what was written from a known structure, and meets damaged text with an error
that says where it came from, or with a result that is well formed.
"""

import ctypes
import json
import math
import re
import struct
import tempfile
from pathlib import Path

import gguf
import numpy as np

from infini.backends.linked import c_prototypes, prototypes
from infini.dispatch import preference
from infini.dispatch.selection import Selection
from infini.formats.table import BY_GGUF_TYPE
from infini.loaders import gguf_bpe, gguf_tokenizer
from infini.loaders.files import ModelError
from infini.loaders.gguf import GgufFile
from tests.properties.model_files import check_hybrids
from tests.support.gguf_files import write_gguf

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
_GGUF_NOISE = [
    *(bytes([byte]) for byte in (*range(14), 32, 39, 128, 255)),
    *(struct.pack("<I", number) for number in (0, 2**16, 2**31, 2**32 - 1)),
    *(struct.pack("<Q", number) for number in (0, 1, 2**21, 2**32, 2**61, 2**63, 2**64 - 32)),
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


_C_TYPES = {
    "int": ctypes.c_int,
    "unsigned": ctypes.c_uint,
    "long unsigned int": ctypes.c_ulong,
    "long long": ctypes.c_longlong,
    "unsigned char": ctypes.c_ubyte,
    "int16_t": ctypes.c_int16,
    "size_t": ctypes.c_size_t,
    "enum Mode": ctypes.c_int,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
    "void": None,
    "struct Context": None,
    "aclTensor": None,
}


def _c_parameter(chance):
    """As a header or a person might write it, and its number, stars and `out`."""
    base, number = chance.choice([*_C_TYPES.items()])
    stars = chance.randint(not number, 2)
    is_out = chance.random() < 0.3 and stars > (not number)
    is_array = stars and not is_out and chance.random() < 0.2
    words = [*["out"] * is_out, *chance.choice((["const", base], [base, "const"], [base]))]
    words += [chance.choice(("*", "* const", "*__restrict__"))] * (stars - is_array)
    words += chance.choice(([], ["x"], ["out"], ["size_2"])) + ["[N]"] * is_array
    words += chance.choice(([], [], ["/* (a, b) */"], ["// c, d\n"]))
    return chance.choice((" ", "\n  ", "\t")).join(words), (number, stars, is_out)


def check_c_signatures(chance):
    """Returns whether the damaged text was refused."""
    parameters = [_c_parameter(chance) for _ in range(chance.randint(0, 6))]
    start, stars = chance.choice(
        (("", 0), ("const char *", 1), ("void**", 2), ('extern "C" size_t ', 0))
    )
    symbol = f"{start}acme_f2({', '.join(text for text, _ in parameters)}){chance.choice(' ;')}"
    function = c_prototypes.parse(symbol, c_prototypes.STATUS)
    assert (function.name, function.returns.stars) == ("acme_f2", stars), symbol
    read = [(kind.number, kind.stars, is_out) for kind, is_out in function.parameters]
    assert read == [meaning for _, meaning in parameters], symbol

    symbol = _damaged(symbol, [*_SYMBOL_NOISE, *"[];", "out ", "enum ", "long "], chance)
    try:
        function = c_prototypes.parse(symbol, c_prototypes.STATUS)
    except ValueError as error:
        assert str(error).startswith("link: `symbol` needs "), symbol  # noqa: PT017
        return True
    assert function.name.isidentifier(), symbol
    assert function.returns.ctypes_type or function.returns == c_prototypes.VOID, symbol
    for kind, is_out in function.parameters:
        assert (kind.pointee if is_out else kind).ctypes_type, symbol
    return False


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


def check_orders(chance):
    """Returns whether the damaged `INFINI_OPS_PREFER` was refused."""

    def slots(least):
        return tuple(chance.sample(range(32), chance.randint(least, 3)))

    def read(text):
        return preference.parse(text, lambda: names)

    names = ("add", "rms_norm", "gemm", "é")
    own = {name: slots(1) for name in chance.sample(names, chance.randint(0, 3))}
    order = preference.Order(slots(0), own)
    text = re.sub("[,;=]", lambda found: found[0].center(chance.randint(1, 3)), str(order))
    assert read(text) == order, text

    text = _damaged(text, [*",;= -+._019\n\t\0²٢é\udc80", "32", "add"], chance)
    try:
        order = read(text)
    except ValueError as error:
        assert re.fullmatch("INFINI_OPS_PREFER.{1,250}", str(error)), text  # noqa: PT017
        return True
    assert read(str(order)) == order, text
    for each in (order.general, *order.by_operator.values()):
        assert len(set(each) & set(range(32))) == len(each), text
    return False


def _gguf_keys(chance):
    keys = {
        "model": chance.choice(("gpt2", "llama")),
        "pre": chance.choice(("smollm", "qwen2", "tekken")),
        "tokens": ["<unk>", "<s>", "<|end|>", "  ", "a", "b", "ab", "abb", "\u2581", "<0x0A>"],
        "token_type": np.array([2, 3, 3, 4, 1, 1, 1, 1, 1, 6], np.int32),
        "scores": -np.arange(10, dtype=np.float32),
        "merges": ["a b", "ab b"],
        "bos_token_id": 1,
        "eos_token_id": 2,
        "add_eos_token": chance.random() < 0.5,
        "add_space_prefix": chance.random() < 0.5,
    }
    if chance.random() < 0.2:
        keys[chance.choice([*keys])] = chance.choice([*keys.values(), -2, 10, math.nan])
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def _gguf_tensor(chance):
    kind = gguf.GGMLQuantizationType(chance.choice([*BY_GGUF_TYPE]))
    shape = [chance.randint(1, 2) for _ in range(chance.randint(1, 4))]
    shape[-1] *= gguf.GGML_QUANT_SIZES[kind][1]
    data = np.frombuffer(chance.randbytes(math.prod(shape)), np.uint8)
    return kind.name.lower(), data.reshape(shape)


def _overwritten(data, header_size, chance):
    """Keeps the length, so that the damage is met by more than the first check."""
    data = bytearray(data)
    for _ in range(chance.randint(1, 2)):
        start, noise = chance.randrange(header_size), chance.choice(_GGUF_NOISE)
        data[start : start + len(noise)] = noise
    return data


def check_gguf(chance):
    """Returns whether the damaged file was refused."""
    keys = _gguf_keys(chance)
    tensors = {f"t{index}": _gguf_tensor(chance) for index in range(chance.randint(1, 4))}
    shard_tensors = chance.choice((0, 2)) if len(tensors) > 2 else 0
    if not shard_tensors:  # The writer would pad every shard, but say so only in the first.
        keys["general.alignment"] = chance.choice((1, 8, 32, 64))
    with tempfile.TemporaryDirectory() as folder:
        paths = write_gguf(Path(folder, "m.gguf"), keys, tensors, shard_tensors=shard_tensors)
        file = GgufFile(chance.choice(paths))
        np.testing.assert_equal({key: file.metadata[key] for key in keys}, keys)
        for name, (format, data) in tensors.items():
            assert (file.tensors[name].format, file.tensors[name].shape[:-1]) == (
                format,
                data.shape[:-1],
            )
            with file.mapped(name) as rows:
                assert rows.tobytes() == data.tobytes()

        data = (path := chance.choice(paths)).read_bytes()
        header_size = min(info.offset for info in file.tensors.values() if info.path == str(path))
        if chance.random() < 0.7:
            path.write_bytes(_overwritten(data, header_size, chance))
        else:
            path.write_bytes(_damaged(data, _GGUF_NOISE, chance))
        try:
            _use_gguf(GgufFile(chance.choice(paths)), sum(p.stat().st_size for p in paths))
        except ModelError as error:
            assert re.match(rf"{folder}/m\S*\.gguf: ", str(error)), error  # noqa: PT017
            return True
    return False


def _use_gguf(file, size):
    for name, info in file.tensors.items():
        block, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[info.format.upper()]]
        with file.mapped(name) as rows:
            assert rows.shape == (math.prod(info.shape[:-1]), info.shape[-1] / block * block_bytes)
            size -= len(rows.tobytes())
    assert size > 0
    tokenizer = gguf_bpe.read_tokenizer(file)
    ids = tokenizer.encode("<s>abb  a\n\xe9<|end|>").ids
    count = len(file.metadata["tokenizer.ggml.tokens"])
    assert all(0 <= id < count for id in (*ids, *gguf_tokenizer.end_tokens(file)))
    gguf_tokenizer.special_tokens(file)
    tokenizer.decode(list(range(count)))


PARSERS = {
    "signatures": check_signatures,
    "C signatures": check_c_signatures,
    "ops.json": check_selections,
    "orders": check_orders,
    "gguf": check_gguf,
    "hybrids": check_hybrids,
}

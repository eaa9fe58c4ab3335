"""The dynamic symbols of a shared object, read and demangled without loading it."""

import ctypes
import difflib
import functools
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from infini.backends.linked.prototypes import Prototype
from infini.backends.linked.providers import Inactive

# The layout of an ELF64 symbol table entry. NumPy reads the whole table at once, because pyelftools
# takes seconds to parse a table as large as torch's entry by entry.
_ENTRY = np.dtype("u4, u1, u1, u2, u8, u8")
_FUNCTION_TYPES = (2, 10)  # STT_FUNC and STT_GNU_IFUNC.
_TORCH_NAME = re.compile(rb"_ZNK?(?:2at|3c10|5torch)")


class Symbols:
    def __init__(self, path: Path) -> None:
        table, strings = _read_tables(path)
        offsets, info, _, section, _, _ = (table[field] for field in _ENTRY.names or ())
        is_export = (section != 0) & (info >> 4 != 0) & np.isin(info & 15, _FUNCTION_TYPES)
        self._functions, self._imports = (
            [strings[start : strings.find(0, start)] for start in offsets[chosen].tolist()]
            for chosen in (is_export, section == 0)
        )

    def mangled(self, prototype: Prototype) -> bytes | None:
        """Returns the function's mangled name, or `None` if the file does not export it."""
        return self._containing(_stem(prototype.name)).get(_normalised(prototype.symbol))

    def exports(self, name: str) -> bool:
        """Whether a C function has this name."""
        return name.encode() in self._functions

    def nearest_to_c(self, name: str) -> list[str]:
        """Suggests the C++ functions with this name, or else C functions with a similar one."""
        overloads = [each for each in self._containing(name) if each.startswith(f"{name}(")]
        plain = (each.decode(errors="replace") for each in self._functions if each[:2] != b"_Z")
        return overloads[:3] or difflib.get_close_matches(name, plain)

    def nearest(self, prototype: Prototype) -> list[str]:
        stem = _stem(prototype.name)
        similar = list(self._containing(stem))
        if not similar:
            stems = {symbol: _stem(symbol.partition("(")[0]) for symbol in self._containing("")}
            close = difflib.get_close_matches(stem, set(stems.values()))
            similar = [symbol for symbol in stems if stems[symbol] in close]
        return difflib.get_close_matches(prototype.symbol, similar, cutoff=0)

    def _containing(self, stem: str) -> dict[str, bytes]:
        encoded = stem.encode()
        return {_normalised(demangle(name)): name for name in self._functions if encoded in name}

    def cxx11_abi(self) -> bool | None:
        """Returns the `_GLIBCXX_USE_CXX11_ABI` that the file was built with, or `None` if its
        imports do not show that.

        One file can use both ABIs. Its imports from torch then decide.
        """
        for names in (filter(_TORCH_NAME.match, self._imports), self._imports):
            text = "\n".join(map(demangle, names))
            is_new, is_old = "cxx11" in text, bool(re.search(r"std::(basic_)?string\b", text))
            if is_new != is_old:
                return is_new
        return None


def _read_tables(path: Path) -> tuple[np.ndarray, bytes]:
    try:
        from elftools.common.exceptions import ELFError
        from elftools.elf.elffile import ELFFile
    except ImportError:  # As in a checkout that runs where nothing can be installed.
        raise Inactive("reading a library needs the package pyelftools") from None
    try:
        with path.open("rb") as file:
            elf = ELFFile(file)
            table = next(elf.iter_sections("SHT_DYNSYM"), None)
            if table is None or elf.elfclass != 64 or not elf.little_endian:
                raise ELFError("it has no table of 64-bit little-endian dynamic symbols")
            return np.frombuffer(table.data(), _ENTRY), elf.get_section(table["sh_link"]).data()
    except (ELFError, OSError, ValueError, OverflowError, MemoryError) as error:
        raise Inactive(f"{path} cannot be read as a shared object: {error}") from None


def _stem(name: str) -> str:
    """Returns the last identifier before any template arguments or ABI tag. This identifier appears
    unchanged in the mangled name."""
    return str(["", *re.findall(r"\w+", re.split(r"[<\[]", name)[0])][-1])


def _normalised(symbol: str) -> str:
    """Removes the space in `> >`, which only some demanglers write."""
    return symbol.replace(" >", ">")


def demangle(name: bytes) -> str:
    # Only C++ names are demangled, since the demangler would read a C function `f` as `float`.
    return (_demangler()(name) if name.startswith(b"_Z") else name).decode(errors="replace")


@functools.cache
def _demangler() -> Callable[[bytes], bytes]:
    runtime = ctypes.CDLL("libstdc++.so.6")  # NumPy needs it too.
    cxa_demangle, free = runtime["__cxa_demangle"], ctypes.CDLL(None).free
    cxa_demangle.restype = ctypes.c_void_p
    free.argtypes = [ctypes.c_void_p]

    def demangled(name: bytes) -> bytes:
        address = cxa_demangle(name, None, None, None)
        text = ctypes.string_at(address) if address else name
        free(address)
        return text

    return demangled

"""Links a kernel's object code into one block of bytes that runs at any page-aligned address.

LLVM's own linker serves only the process that it is in. A kernel calls nothing and has no variable,
so its only relocations lead from its code to its constants, and from a jump table back.
"""

import struct
from typing import NamedTuple

from infini.jit.trace import ENTRY_POINT

_ALLOCATED = 2
_SYMBOLS, _RELOCATIONS = 2, 4
_RELATIVE = (2, 261)
"""R_X86_64_PC32 and R_AARCH64_PREL32."""
_PAGE = 275
"""R_AARCH64_ADR_PREL_PG_HI21."""
_WITHIN_PAGE = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}
"""R_AARCH64_ADD_ABS_LO12_NC and the five LDST*_ABS_LO12_NC, with the shift of their offsets."""


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    item_size: int


def flatten(code: bytes) -> tuple[bytes, int]:
    """Returns the block, and the offset of the entry point in it."""
    table, count = struct.unpack_from("<40xQ12xH", code)
    headers = struct.iter_unpack("<IIQQQQIIQQ", code[table : table + 64 * count])
    sections = list(map(_Section._make, headers))
    contents = [code[section.offset : section.offset + section.size] for section in sections]

    image, starts = bytearray(), {}
    for number, section in enumerate(sections):
        if section.flags & _ALLOCATED:
            image += bytes(-len(image) % max(section.alignment, 1))
            starts[number] = len(image)
            image += contents[number]

    (number,) = (n for n, section in enumerate(sections) if section.kind == _SYMBOLS)
    names, symbols, entry = contents[sections[number].link], {}, 0
    for index, (name, home, value) in enumerate(struct.iter_unpack("<I2xHQ8x", contents[number])):
        if home in starts:
            symbols[index] = starts[home] + value
            if names.startswith(f"{ENTRY_POINT}\0".encode(), name):
                entry = symbols[index]

    for section, items in zip(sections, contents, strict=True):
        if section.kind == _RELOCATIONS and section.info in starts:
            for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", items):
                if symbol not in symbols:
                    raise NotImplementedError("a kernel refers to a symbol outside it")
                _relocate(image, starts[section.info] + offset, kind, symbols[symbol] + addend)
    return bytes(image), entry


def _relocate(image: bytearray, place: int, kind: int, target: int) -> None:
    (word,) = struct.unpack_from("<I", image, place)
    if kind in _RELATIVE:
        word = target - place
    elif kind == _PAGE:
        pages = (target >> 12) - (place >> 12)
        word |= (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5
    elif kind in _WITHIN_PAGE:
        word |= (target & 0xFFF) >> _WITHIN_PAGE[kind] << 10
    else:
        raise NotImplementedError(f"a kernel has a relocation of type {kind}")
    struct.pack_into("<I", image, place, word % 2**32)

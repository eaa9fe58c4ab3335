"""Dot-product instructions for narrow types, and helpers that prepare their operands."""

from collections.abc import Sequence

from infini.core.dtypes import DType, float32, int8, int16, int32, uint8
from infini.jit.lanes import concatenate, constants, iota, shuffle, split
from infini.jit.trace import current
from infini.jit.values import Value, constant, emit, ir_type, select, type_suffix

_TABLE_BYTES = 16
_X86_NAMES = {
    "pmaddubsw": ("ssse3.pmadd.ub.sw.128", "avx2.pmadd.ub.sw", "avx512.pmaddubs.w.512"),
    "pmaddwd": ("sse2.pmadd.wd", "avx2.pmadd.wd", "avx512.pmaddw.d.512"),
    "pshufb": ("ssse3.pshuf.b.128", "avx2.pshuf.b", "avx512.pshuf.b.512"),
}
"""The names of each instruction's LLVM intrinsics, for vectors of 16, 32 and 64 bytes."""


def dot_pairs(left: Value, right: Value, total: Value) -> Value:
    """Returns `total` plus two bfloat16 products in each float32 lane. The products are exact, and
    subnormals count as zero.

    The target needs `avx512bf16` or Arm's `bf16`, whose additions round to odd.
    """
    is_x86 = current().target.architecture == "x86_64"
    name = f"x86.avx512bf16.dpbf16ps.{32 * total.lanes}"
    name = name if is_x86 else "aarch64.neon.bfdot.v4f32.v8bf16"
    return _add_to(total, name, _as_bfloat16(left), _as_bfloat16(right))


def dot_bytes(unsigned: Value, signed: Value, total: Value) -> Value:
    """Returns `total` plus four products of bytes in each int32 lane. The sum wraps on overflow.

    The target needs AVX-512 VNNI or AVX-VNNI. The bytes are passed as int32 words, the only form
    that LLVM 20 accepts.
    """
    return _add_to(total, f"x86.avx512.vpdpbusd.{32 * total.lanes}", unsigned.typed, signed.typed)


def dot_signed_bytes(left: Value, right: Value, total: Value) -> Value:
    """Returns `total` plus four int8 products in each int32 lane. The sum wraps on overflow.

    The target must be Arm. Without `dotprod`, two adjacent products must not both be -128 * -128.
    """
    left, right = left.view(int8), right.view(int8)
    if current().target.has("dotprod"):
        return _add_to(total, "aarch64.neon.sdot.v4i32.v16i8", left.typed, right.typed)
    pairs = _add_neighbours(left.to(int16) * right.to(int16))
    return total + _call("aarch64.neon.saddlp.v4i32.v8i16", int32, pairs)


def dot_squares(left: Value, right: Value, total: Value) -> Value:
    """Returns `total` with the dot product of half `i` of `left` and half `j` of `right` added to
    lane `2 * i + j`.

    For int32 sums the operands are int8, and the target needs `i8mm`. For float32 sums they are
    bfloat16, the target needs `bf16`, and the result is that of two calls of `dot_pairs`.
    """
    if total.dtype is float32:
        return _add_to(total, "aarch64.neon.bfmmla", _as_bfloat16(left), _as_bfloat16(right))
    operands = left.view(int8).typed, right.view(int8).typed
    return _add_to(total, "aarch64.neon.smmla.v4i32.v16i8", *operands)


def multiply_byte_pairs(unsigned: Value, signed: Value) -> Value:
    """Multiplies bytes and adds adjacent products into saturating int16. The target needs SSSE3."""
    return _on_x86("pmaddubsw", int16, unsigned.view(uint8), signed.view(uint8))


def multiply_pairs(left: Value, right: Value) -> Value:
    """Multiplies int16 elements and adds adjacent products into int32 lanes."""
    left, right = left.view(int16), right.view(int16)
    if current().target.architecture == "x86_64":
        return _on_x86("pmaddwd", int32, left, right)
    return _add_neighbours(left.to(int32) * right.to(int32))


def _add_neighbours(terms: Value) -> Value:
    """Adds each pair of neighbouring lanes, on Arm. `terms` fills two registers or more."""
    pieces = split(terms, _register_bytes() // terms.dtype.size)
    name = f"aarch64.neon.addp.{type_suffix(terms.dtype, pieces[0].lanes)}"
    pairs = zip(pieces[::2], pieces[1::2], strict=True)
    return concatenate([_call(name, terms.dtype, *pair) for pair in pairs])


def look_up(table: Sequence[int], indices: Value) -> Value:
    """Returns `table[index]` for each byte. The table has 16 bytes, and indices must be below
    16."""
    target, lanes = current().target, max(indices.lanes, _TABLE_BYTES)
    if not (target.has("ssse3") or target.architecture == "aarch64"):
        found = constant(0, uint8, indices.lanes)
        for number, entry in enumerate(table):
            found = select(indices.equals(number), entry, found)
        return found
    row = constants(table, uint8)
    padded = concatenate([indices] * (lanes // indices.lanes))
    if target.architecture == "x86_64":
        found = _on_x86("pshufb", uint8, concatenate([row] * (lanes // _TABLE_BYTES)), padded)
    else:
        pieces = split(padded, _TABLE_BYTES)
        found = concatenate([_call("aarch64.neon.tbl1.v16i8", uint8, row, x) for x in pieces])
    return split(found, indices.lanes)[0]


def field_as_float(words: Value, bits: int, number: int) -> Value:
    """Returns field `number` of each uint32 as a float32. Fields are 4 or 8 `bits` wide, and field
    0 is the lowest."""
    # The permute instruction reads only the low four bits of each index, so no mask is needed.
    if bits == 4 and words.lanes == 16 and _register_bytes() == 64:
        table = iota(16).to(float32)
        return _call("x86.avx512.permvar.sf.512", float32, table, words >> 4 * number)
    if bits == 4:
        words = words >> number % 2 * 4 & 0x0F0F0F0F
    # One byte shuffle does what a shift and a mask would.
    source, byte = words.view(uint8), number * bits // 8
    places = [n + byte if n % 4 == 0 else source.lanes for n in range(source.lanes)]
    return shuffle(source, constant(0, uint8, source.lanes), places).view(int32).to(float32)


def pinned(vector: Value) -> Value:
    """Returns the same vector, but forces LLVM to compute it at this point of the kernel. LLVM
    would otherwise reorder a long integer sum so that all its terms are live at once, and spill
    them."""
    is_x86 = current().target.architecture == "x86_64"
    size, place = (_register_bytes(), "v") if is_x86 else (16, "w")
    assembly, effects = f'asm sideeffect "", "={place},0"', "memory(inaccessiblemem: readwrite)"
    return concatenate(
        [
            emit(x.dtype, x.lanes, f"call {x.type} {assembly}({x.type} {x.ref}) nounwind {effects}")
            for x in split(vector, size // vector.dtype.size)
        ]
    )


def as_factor(word: Value, lanes: int) -> Value:
    """Broadcasts a scalar that was just loaded, for use in a multiplication. Arm can multiply by
    one lane of a register at no cost, but LLVM would choose a broadcasting load, which takes an
    issue slot in a vector pipeline."""
    if current().target.architecture == "x86_64" or word.lanes > 1:
        return word.broadcast(lanes)
    count = _register_bytes() // word.dtype.size
    inserted = f"insertelement {ir_type(word.dtype, count)} poison, {word.type} {word.ref}, i64 0"
    register = pinned(emit(word.dtype, count, inserted))
    return shuffle(register, register, [0] * lanes)


def _register_bytes() -> int:
    target = current().target
    return 64 if target.has("avx512bw") else 32 if target.has("avx2") else 16


def _on_x86(instruction: str, dtype: DType, *operands: Value) -> Value:
    """Applies an x86 instruction to the operands, one register-sized piece at a time."""
    size = min(operands[0].lanes * operands[0].dtype.size, _register_bytes())
    name = _X86_NAMES[instruction][size // 32]
    pieces = zip(*(split(each, size // each.dtype.size) for each in operands), strict=True)
    return concatenate([_call(f"x86.{name}", dtype, *piece) for piece in pieces])


def _call(intrinsic: str, dtype: DType, *operands: Value) -> Value:
    trace, lanes = current(), operands[0].lanes * operands[0].dtype.size // dtype.size
    ref = trace.call(ir_type(dtype, lanes), intrinsic, *(each.typed for each in operands))
    return Value(dtype, lanes, ref, trace.scopes[-1])


def _as_bfloat16(words: Value) -> tuple[str, str]:
    kind = f"<{2 * words.lanes} x bfloat>"
    return kind, current().assign(f"bitcast {words.type} {words.ref} to {kind}")


def _add_to(total: Value, intrinsic: str, *operands: tuple[str, str]) -> Value:
    trace = current()
    ref = trace.call(total.type, intrinsic, total.typed, *operands)
    return Value(total.dtype, total.lanes, ref, trace.scopes[-1])

"""Instructions that add several narrow products in each lane, and those that feed them."""

from collections.abc import Sequence

from infini.core.dtypes import DType, float32, int16, int32, uint8
from infini.jit.lanes import concatenate, constants, iota, shuffle, split
from infini.jit.trace import current
from infini.jit.values import Value, constant, emit, ir_type, select

_TABLE_BYTES = 16
_X86_NAMES = {
    "pmaddubsw": ("ssse3.pmadd.ub.sw.128", "avx2.pmadd.ub.sw", "avx512.pmaddubs.w.512"),
    "pmaddwd": ("sse2.pmadd.wd", "avx2.pmadd.wd", "avx512.pmaddw.d.512"),
    "pshufb": ("ssse3.pshuf.b.128", "avx2.pshuf.b", "avx512.pshuf.b.512"),
}
"""LLVM's intrinsics for 16, 32 and 64 bytes."""


def dot_pairs(left: Value, right: Value, total: Value) -> Value:
    """Two bfloat16 products to a float32. They are exact, and subnormals count as zero.

    The target needs `avx512bf16`.
    """
    kind = f"<{2 * total.lanes} x bfloat>"
    pairs = [(kind, current().assign(f"bitcast {x.type} {x.ref} to {kind}")) for x in (left, right)]
    return _add_to(total, "avx512bf16.dpbf16ps", *pairs)


def dot_bytes(unsigned: Value, signed: Value, total: Value) -> Value:
    """Four products of bytes to an int32, which wraps. The target needs `avx512vnni`."""
    return _add_to(total, "avx512.vpdpbusd", unsigned.typed, signed.typed)


def multiply_byte_pairs(unsigned: Value, signed: Value) -> Value:
    """Sums of two products of bytes, as int16 that saturate. The target needs SSSE3."""
    return _on_x86("pmaddubsw", int16, unsigned.view(uint8), signed.view(uint8))


def multiply_pairs(left: Value, right: Value) -> Value:
    """Sums of two products of int16, as int32."""
    left, right = left.view(int16), right.view(int16)
    if current().target.architecture == "x86_64":
        return _on_x86("pmaddwd", int32, left, right)
    products = left.to(int32) * right.to(int32)
    even, odd = (shuffle(products, products, range(n, products.lanes, 2)) for n in (0, 1))
    return even + odd


def look_up(table: Sequence[int], indices: Value) -> Value:
    """Returns `table[index]` for each byte. The table has 16 bytes, and no index is beyond them."""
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
    """Returns that field of 4 or 8 bits of each uint32, counting from the lowest, as float32."""
    if bits == 4 and words.lanes == 16 and _register_bytes() == 64:  # It reads only four bits.
        table = iota(16).to(float32)
        return _call("x86.avx512.permvar.sf.512", float32, table, words >> 4 * number)
    if bits == 4:
        words = words >> number % 2 * 4 & 0x0F0F0F0F
    # One byte shuffle does what a shift and a mask would.
    source, byte = words.view(uint8), number * bits // 8
    places = [n + byte if n % 4 == 0 else source.lanes for n in range(source.lanes)]
    return shuffle(source, constant(0, uint8, source.lanes), places).view(int32).to(float32)


def pinned(vector: Value) -> Value:
    """The same vector, computed at this point of the kernel. LLVM would otherwise reorder a long
    sum of integers so that all its terms are live at once, and spill them."""
    is_x86 = current().target.architecture == "x86_64"
    size, place = (_register_bytes(), "v") if is_x86 else (16, "w")
    assembly, effects = f'asm sideeffect "", "={place},0"', "memory(inaccessiblemem: readwrite)"
    return concatenate(
        [
            emit(x.dtype, x.lanes, f"call {x.type} {assembly}({x.type} {x.ref}) nounwind {effects}")
            for x in split(vector, size // vector.dtype.size)
        ]
    )


def _register_bytes() -> int:
    target = current().target
    return 64 if target.has("avx512bw") else 32 if target.has("avx2") else 16


def _on_x86(instruction: str, dtype: DType, *operands: Value) -> Value:
    """Applies the instruction to each register's part of the operands."""
    size = min(operands[0].lanes * operands[0].dtype.size, _register_bytes())
    name = _X86_NAMES[instruction][size // 32]
    pieces = zip(*(split(each, size // each.dtype.size) for each in operands), strict=True)
    return concatenate([_call(f"x86.{name}", dtype, *piece) for piece in pieces])


def _call(intrinsic: str, dtype: DType, *operands: Value) -> Value:
    trace, lanes = current(), operands[0].lanes * operands[0].dtype.size // dtype.size
    ref = trace.call(ir_type(dtype, lanes), intrinsic, *(each.typed for each in operands))
    return Value(dtype, lanes, ref, trace.scopes[-1])


def _add_to(total: Value, instruction: str, *operands: tuple[str, str]) -> Value:
    trace = current()
    ref = trace.call(total.type, f"x86.{instruction}.{32 * total.lanes}", total.typed, *operands)
    return Value(total.dtype, total.lanes, ref, trace.scopes[-1])

"""Instructions that add several narrow products to each 32-bit lane."""

from infini.jit.trace import current
from infini.jit.values import Value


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


def _add_to(total: Value, instruction: str, *operands: tuple[str, str]) -> Value:
    trace = current()
    ref = trace.call(total.type, f"x86.{instruction}.{32 * total.lanes}", total.typed, *operands)
    return Value(total.dtype, total.lanes, ref, trace.scopes[-1])

"""The contract of PyTorch's `scaled_dot_product_attention`."""

from infini.contracts import checks
from infini.contracts.attention_problem import (
    MAX_HEAD_SIZE,
    MAX_LENGTH,
    Attention,
    scale_or_default,
)
from infini.core import dtypes
from infini.core.contract import Tolerance, contract
from infini.core.errors import Declined
from infini.core.tensor import Number, Shape, Tensor


@contract(
    "query, key, value, out",
    "query, key, value, attn_mask?, dropout_p: float = 0.0, is_causal: bool = False, "
    "scale: float?, enable_gqa: bool = False, out",
    implied={"dropout_p": 0.0, "is_causal": False, "enable_gqa": False},
    tolerance=Tolerance(1e-5, 1e-3, (1.5e-2, 1e-2)),
)
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: Number,
    enable_gqa: bool,
    out: Tensor,
) -> None:
    """`softmax(scale * query @ key.mT + attn_mask) @ value`, as torch's function of this name.

    `query` is `[..., L, D]`, `key` `[..., S, D]`, `value` `[..., S, Dv]` and `out` `[..., L, Dv]`,
    where the leading axes broadcast. With `enable_gqa`, the last of those holds heads, and query
    head `h` reads head `h // (H / Hkv)`. `scale` is `D ** -0.5` by default.

    `attn_mask` broadcasts to `[..., L, S]`. A float one is added, and a bool or uint8 one keeps
    its true entries. With `is_causal`, query `i` sees the keys up to `i`, and a mask applies as
    well. A query that sees no key gets zeros.

    Dropout draws on torch's global generator, so slot 0 hands such a call to a PyTorch slot, even
    if slot 0 was named. The result is torch's under the same seed.

    A fourth positional tensor with nothing after it is `out`, so pass a mask as `attn_mask=`.
    """
    checks.floats(query)
    checks.same_dtype(query, key, value)
    for tensor in (query, key, value):
        checks.rank(tensor, 3 if enable_gqa else 2, float("inf"))
    checks.shape(key, (*key.shape[:-1], query.shape[-1]), like=query)
    checks.shape(value, (*value.shape[:-2], key.shape[-2], value.shape[-1]), like=key)
    checks.within(dropout_p, 0, 1)
    batch = _broadcast_batch(query.shape[:-2], key, query, enable_gqa)
    if attn_mask is not None:
        checks.dtype_in(attn_mask, (*dtypes.FLOATS, dtypes.bool_, dtypes.uint8))
        checks.broadcasts_to(attn_mask, (*batch, query.shape[-2], key.shape[-2]))
    batch = _broadcast_batch(batch, value, query, enable_gqa)
    checks.output(out, (*batch, query.shape[-2], value.shape[-1]), query.dtype)


def _broadcast_batch(batch: Shape, tensor: Tensor, query: Tensor, is_grouped: bool) -> Shape:
    leading = tensor.shape[:-2]
    if is_grouped:
        heads, kv_heads = query.shape[-3], leading[-1]
        divides = kv_heads == heads or (kv_heads and heads % kv_heads == 0)
        rule = f"a number of heads that divides the {heads} of `query`"
        checks.require(divides, tensor.name, rule, kv_heads)
        leading = (*leading[:-1], heads)
    result = checks.broadcast(batch, leading)
    if result is None:
        checks.refuse(tensor.name, f"leading axes that broadcast with {batch}", tensor.shape)
    return result


def as_problem(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: Number | None,
    out: Tensor,
) -> Attention:
    """Converts a checked call with a non-empty output to an `Attention`, keeping its batch axes.

    Raises `Declined` for the few calls that `Attention` cannot express.
    """
    if not 1 <= query.shape[-1] <= MAX_HEAD_SIZE or value.shape[-1] > MAX_HEAD_SIZE:
        raise Declined(f"the head size is not from 1 to {MAX_HEAD_SIZE}")
    if max(query.shape[-2], key.shape[-2]) >= MAX_LENGTH:
        raise Declined(f"a sequence has {MAX_LENGTH} tokens or more")
    head_counts = {tensor.shape[-3] for tensor in (key, value) if tensor.rank > 2} - {1}
    if len(head_counts) > 1:
        raise Declined("`key` and `value` have different numbers of heads")
    *batch, heads, length, _ = (1, 1, *out.shape)[min(out.rank - 2, 2) :]
    kv_heads = max(head_counts, default=1)

    def arranged(tensor: Tensor, *last_axes: int) -> Tensor:
        return tensor.broadcast_to((*batch, *last_axes)).transpose(-3, -2)

    return Attention(
        arranged(query, heads, *query.shape[-2:]),
        arranged(key, kv_heads, *key.shape[-2:]),
        arranged(value, kv_heads, *value.shape[-2:]),
        arranged(out, heads, *out.shape[-2:]),
        scale_or_default(scale, query),
        window_right=0 if is_causal else MAX_LENGTH,
        top_left=True,
        mask=mask and arranged(mask, heads, length, key.shape[-2]),
    )

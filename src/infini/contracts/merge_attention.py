"""Merging the results of attention over two sets of keys."""

from infini.contracts import checks
from infini.core import dtypes
from infini.core.contract import Tolerance, contract
from infini.core.tensor import Number, Tensor


@contract(
    "prefix_output, prefix_lse, suffix_output, suffix_lse, prefill_tokens_with_context: ~int?, "
    "output: out, output_lse: out?",
    tolerance=Tolerance(2e-6, (1e-3, 1e-4), (8e-3, 1e-3)),
)
def merge_attn_states(
    prefix_output: Tensor,
    prefix_lse: Tensor,
    suffix_output: Tensor,
    suffix_lse: Tensor,
    prefill_tokens_with_context: Number | None,
    output: Tensor,
    output_lse: Tensor | None,
) -> None:
    """Gives the attention over two sets of keys from that over each, as vLLM's function does.

    The results are `[tokens, H, D]`. Their log-sum-exps are `[H, tokens]`, as `paged_attention` and
    `flash_attn_varlen_func` give them. `output` is the mean of the results, weighed by `exp(lse)`.
    `output_lse`, if it is passed, gets the log of the weights' sum.

    A part whose lse is `-inf` or `inf` has no keys, and its result is ignored even if it is NaN. So
    is the prefix of the tokens from `prefill_tokens_with_context` on. Two such parts give zeros,
    and an lse of `-inf`.
    """
    checks.floats(prefix_output)
    checks.rank(prefix_output, 3)
    checks.same_dtype(prefix_output, suffix_output)
    checks.shape(suffix_output, prefix_output.shape, like=prefix_output)
    wide = dtypes.working_float(prefix_output.dtype)
    checks.dtype_in(prefix_lse, list(dict.fromkeys((dtypes.float32, wide))))
    checks.same_dtype(prefix_lse, suffix_lse)
    for lse in (prefix_lse, suffix_lse):
        checks.shape(lse, prefix_output.shape[1::-1], like=prefix_output)
    if prefill_tokens_with_context is not None:
        checks.within(prefill_tokens_with_context, 0, 2**31 - 1)
    checks.output(output, prefix_output.shape, prefix_output.dtype)
    if output_lse is not None and checks.is_given(output_lse):
        checks.output(output_lse, prefix_lse.shape, prefix_lse.dtype)

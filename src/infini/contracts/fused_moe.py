"""The feed-forward layer of a mixture of experts."""

from typing import Any, NamedTuple, cast

from numpy.typing import NDArray

from infini.contracts import checks
from infini.contracts.packed import ACTIVATIONS, check_weight, with_rounded_input
from infini.core import dtypes
from infini.core.contract import Arguments, Rule, Tolerance, contract
from infini.core.tensor import Tensor
from infini.formats.packed import PackedWeight

NO_EXPERT = -1


class Sizes(NamedTuple):
    experts: int
    hidden: int
    intermediate: int


def sizes_of(w1: Any, w2: Any) -> Sizes:
    """Returns the layer's sizes, given tensors of any library or the fields of packed weights."""
    if hasattr(w2, "shape") and len(w2.shape) == 3:
        return Sizes(*w2.shape)
    (first_rows, hidden), (rows, intermediate) = w1[3:], w2[3:]
    experts = rows // hidden if hidden else first_rows // max(2 * intermediate, 1)
    return Sizes(experts, hidden, intermediate)


@contract(
    "hidden_states, w1, w2, topk_weights, topk_ids, activation: str = 'silu', out",
    "hidden_states, w1: packed, w2: packed, topk_weights, topk_ids, activation: str = 'silu', out",
    tolerance=Tolerance(1e-5, (6e-4, 2e-5), (4e-3, 1e-2), float64=1e-5),
)
def fused_moe(
    hidden_states: Tensor,
    w1: Tensor | tuple[Any, ...],
    w2: Tensor | tuple[Any, ...],
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: str,
    out: Tensor,
) -> list[Rule]:
    """Sends each token `x` of `hidden_states`, which is `[T, H]`, through its experts:
    `out = sum(weight * w2[id] @ (activation(gate[id] @ x) * (up[id] @ x)))`.

    `w1` is `[E, 2 * I, H]`, with each expert's gate rows and then its up rows, and `w2` is
    `[E, H, I]`. Or both are packed weights of the same rows, `[E * 2 * I, H]` and `[E * H, I]`, in
    any formats. `topk_weights` and `topk_ids` are `[T, k]`, and an id of -1 is no expert.
    `activation` is "silu", "gelu", "gelu_tanh" or "relu". Each tensor may have another float dtype
    than `hidden_states`, which may be `out` itself.

    Slot 0 sums in float32, and adds a token's experts in the order of `topk_ids`. Each product
    rounds its input as `quantized_linear` does. The input of `w2` is float32, or bfloat16 if both
    `hidden_states` and `w2` are. On CPU, a token's bits do not depend on the other tokens, or on
    the number of threads. The PyTorch slot rounds nothing between the products.
    """
    checks.floats(hidden_states, topk_weights)
    checks.rank(hidden_states, 2)
    (tokens, hidden), rules = hidden_states.shape, list[Rule]()
    if isinstance(w1, Tensor) and isinstance(w2, Tensor):
        checks.floats(w1, w2)
        checks.shape(w2, (None, hidden, None), hidden_states)
        experts, _, intermediate = w2.shape
        checks.shape(w1, (experts, 2 * intermediate, hidden), w2)
    else:
        first, second = (PackedWeight(*cast("tuple[Any, ...]", w)) for w in (w1, w2))
        rules += check_weight(first, "w1") + check_weight(second, "w2")
        rule = f"{hidden} columns to match `hidden_states`"
        checks.require(first.columns == hidden, "w1", rule, f"shape {first.shape}")
        experts, _, intermediate = sizes_of(w1, w2)
        rule = f"{hidden} rows for each expert to match `hidden_states`"
        checks.require(second.rows == experts * hidden, "w2", rule, f"shape {second.shape}")
        rows = experts * 2 * intermediate
        checks.require(
            first.rows == rows, "w1", f"{rows} rows to match `w2`", f"shape {first.shape}"
        )
    checks.shape(topk_ids, (tokens, None), hidden_states)
    checks.shape(topk_weights, topk_ids.shape, topk_ids)
    checks.one_of("activation", activation, ACTIVATIONS)
    checks.output(out, hidden_states.shape, hidden_states.dtype, also=dtypes.FLOATS)
    return [*rules, checks.indices(topk_ids, experts, NO_EXPERT)]


@fused_moe.rounds
def _with_rounded_tokens(hidden_states: NDArray[Any], w1: Any) -> Arguments:
    """Rounds the tokens as slot 0 does for a packed `w1`.

    Slot 0 also rounds the input of `w2`, which is not an argument and so cannot be rounded here.
    The samples are chosen so that this second rounding changes little.
    """
    if not isinstance(w1, PackedWeight):
        return {}
    changed = with_rounded_input(hidden_states, w1)
    return {"hidden_states": changed["input"], "w1": changed.get("weight", w1)}

"""Convolutions. They accumulate in float32, or in float64 if an operand is float64."""

from typing import Any

from infini.contracts import checks
from infini.core import dtypes
from infini.core.contract import Arguments, Contract, Tolerance, alias, contract
from infini.core.tensor import Shape, Tensor

_TOLERANCE = Tolerance(1e-5, 1e-3, (1e-2, 1e-3))
_LARGEST_STEP = 2**31 - 1


def _check_list(name: str, values: Shape, axes: int, low: int) -> None:
    checks.require(len(values) == axes, name, f"one entry per spatial axis, {axes}", list(values))
    rule = f"entries from {low} to {_LARGEST_STEP}"
    checks.require(all(low <= value <= _LARGEST_STEP for value in values), name, rule, list(values))


def _total_padding(padding: Shape | str, weight: Tensor, dilation: Shape) -> list[int]:
    if not isinstance(padding, str):
        return [2 * size for size in padding]
    reaches = [step * (taps - 1) for step, taps in zip(dilation, weight.shape[2:], strict=True)]
    return reaches if padding == "same" else [0] * len(reaches)


def _check(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Shape,
    padding: Shape | str,
    dilation: Shape,
    groups: int,
    out: Tensor,
) -> None:
    checks.floats(input, weight, bias)
    checks.rank(weight, input.rank)
    batch, channels, *sizes = input.shape
    filters, _, *taps = weight.shape
    rule = f"to be positive and to divide the {channels} input and {filters} output channels"
    checks.require(
        groups > 0 and not (channels % groups or filters % groups), "groups", rule, groups
    )
    checks.shape(weight, (None, channels // groups, *[None] * len(sizes)), like=input)
    checks.require(all(taps), "weight", "no empty spatial axis", f"shape {weight.shape}")
    checks.shape(bias, (filters,), like=weight)
    _check_list("stride", stride, len(sizes), 1)
    _check_list("dilation", dilation, len(sizes), 1)
    if isinstance(padding, str):
        checks.one_of("padding", padding, ("valid", "same"))
        rule = 'to be 1 for the padding "same"'
        checks.require(padding == "valid" or max(stride) == 1, "stride", rule, list(stride))
    else:
        _check_list("padding", padding, len(sizes), 0)

    totals = _total_padding(padding, weight, dilation)
    padded = [size + total for size, total in zip(sizes, totals, strict=True)]
    reaches = [step * (count - 1) + 1 for step, count in zip(dilation, taps, strict=True)]
    room = [size - reach for size, reach in zip(padded, reaches, strict=True)]
    rule = f"padded spatial sizes of at least {reaches} to hold the dilated `weight`"
    checks.require(min(room) >= 0, "input", rule, padded)
    counts = [spare // step + 1 for spare, step in zip(room, stride, strict=True)]
    checks.output(out, (batch, filters, *counts), input.dtype, also=dtypes.FLOATS)


@contract(
    "input, weight, bias?, stride: [int], padding: [int], dilation: [int], transposed: bool, "
    "output_padding: [int], groups: int, out",
    tolerance=_TOLERANCE,
)
def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    transposed: bool,
    output_padding: Shape,
    groups: int,
    out: Tensor,
) -> None:
    """Cross-correlates `input`, `[N, C, *S]`, with `weight`, `[O, C / groups, *F]`, over one to
    three spatial axes, and adds `bias`, `[O]`.

    Each list has one entry per spatial axis, and `padding` zeros go on both sides. `out` is
    `[N, O, *((S + 2 * padding - dilation * (F - 1) - 1) // stride + 1)]`. The tensors may differ in
    their float dtypes. `transposed` must be false, and `output_padding` all zeros.
    """
    checks.rank(input, 3, 5)
    checks.require(not transposed, "transposed", "to be false", transposed)
    checks.require(not any(output_padding), "output_padding", "all zeros", list(output_padding))
    _check(input, weight, bias, stride, padding, dilation, groups, out)


def _as_convolution(**arguments: Any) -> Arguments:
    """Returns the arguments for `convolution`, with `padding` as the number of leading zeros.

    Implementations add as many trailing zeros as `out` needs. The two counts differ only for
    "same".
    """
    totals = _total_padding(arguments["padding"], arguments["weight"], arguments["dilation"])
    return {**arguments, "padding": tuple(total // 2 for total in totals)}


def _declare(axes: int) -> Contract:
    def check(**arguments: Any) -> None:
        checks.rank(arguments["input"], axes + 2)
        _check(**arguments)

    check.__name__ = f"conv{axes}d"
    check.__doc__ = f"""`convolution` of an `input` of rank {axes + 2}.

    An int for `stride`, `padding` or `dilation` applies to every spatial axis.
    `padding` may also be "valid", for none, or "same", which needs a stride of 1 and keeps the
    spatial sizes. Where that takes an odd number of zeros, the odd one goes behind.
    """
    ones = f"int | [int] = {(1,) * axes}"
    forms = (
        f"input, weight, bias?, stride: {ones}, padding: {padding}, dilation: {ones}, "
        "groups: int = 1, out"
        for padding in (f"int | [int] = {(0,) * axes}", "str")
    )
    declared = contract(*forms, tolerance=_TOLERANCE)(check)
    declared.adapts_to(convolution)(_as_convolution)
    return declared


conv1d, conv2d, conv3d = map(_declare, (1, 2, 3))

alias(
    "conv_infinilm",
    convolution,
    "input, weight, bias?, padding: [int], stride: [int], dilation: [int], groups: int, out",
    doc="`convolution`, with `padding` before `stride`.",
    implied={"transposed": False, "output_padding": ()},
)

"""Convolutions. They accumulate in float32, or in float64 if an operand is."""

import functools
import math
from collections.abc import Iterator
from typing import Any

from infini.contracts import checks
from infini.core import dtypes
from infini.core.contract import Arguments, Contract, Tolerance, alias, contract
from infini.core.samples import Case, Draw, Vary, Workload, varies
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


# The sizes of `input` and `weight`, then the stride, padding and dilation.
_Sizes = tuple[Shape, Shape, int, int | str, int]
_CASES: dict[int, list[_Sizes]] = {
    1: [
        ((2, 5, 70), (20, 5, 3), 2, 1, 1),
        ((1, 6, 19), (6, 1, 4), 1, "same", 1),
        ((1, 3, 9), (13, 3, 2), 3, "valid", 4),
    ],
    2: [
        ((2, 60, 9, 11), (14, 60, 3, 3), 1, 1, 1),
        ((1, 4, 13, 10), (8, 2, 3, 2), 2, 2, 2),
        ((1, 4, 6, 7), (26, 2, 2, 3), 1, "same", 1),
        ((0, 2, 4, 4), (3, 2, 1, 1), 1, 0, 1),
    ],
    3: [
        ((1, 3, 4, 8, 6), (17, 3, 2, 4, 3), 2, 0, 1),
        ((2, 3, 4, 5, 6), (3, 1, 3, 2, 3), 1, "same", 1),
    ],
}
_WORKLOADS: dict[int, list[_Sizes]] = {
    1: [
        ((1, 128, 3000), (1280, 128, 3), 1, 1, 1),  # Whisper.
        ((1, 768, 3000), (768, 768, 3), 2, 1, 1),
        ((1, 4096, 512), (4096, 1, 4), 1, 3, 1),  # Mamba.
    ],
    2: [
        ((1, 3, 224, 224), (768, 3, 16, 16), 16, 0, 1),  # ViT.
        ((1, 3, 224, 224), (64, 3, 7, 7), 2, 3, 1),  # ResNet.
        ((1, 64, 56, 56), (64, 64, 3, 3), 1, 1, 1),
        ((8, 512, 7, 7), (512, 512, 3, 3), 1, 1, 1),
        ((1, 1024, 14, 14), (256, 1024, 1, 1), 1, 0, 1),
        ((1, 256, 28, 28), (256, 8, 3, 3), 1, 1, 1),  # ResNeXt.
        ((1, 96, 112, 112), (96, 1, 3, 3), 2, 1, 1),  # MobileNet.
        ((1, 192, 28, 28), (192, 1, 7, 7), 1, 3, 1),  # ConvNeXt.
        ((2, 320, 64, 64), (320, 320, 3, 3), 1, 1, 1),  # Stable Diffusion.
    ],
    3: [
        ((1024, 3, 2, 14, 14), (1280, 3, 2, 14, 14), 14, 0, 1),  # Qwen2-VL.
        ((1, 64, 8, 28, 28), (64, 64, 3, 3, 3), 1, 1, 1),
    ],
}


def _arguments(draw: Draw, sizes: _Sizes) -> dict[str, Any]:
    input, weight, stride, padding, dilation = sizes
    axes = len(input) - 2
    return {
        "input": draw.normal(*input),
        "weight": draw.normal(*weight, scale=math.prod(weight[1:]) ** -0.5),
        "bias": None if padding == "valid" else draw.normal(weight[0]),
        "stride": [stride] * axes,
        "padding": padding if isinstance(padding, str) else [padding] * axes,
        "dilation": [dilation] * axes,
        "groups": input[1] // weight[1],
    }


def _cases(draw: Draw, axes: int) -> Iterator[Case]:
    for sizes in _CASES[axes]:
        yield Case(str(sizes), _arguments(draw, sizes))


def _variation(draw: Vary, axes: int, paddings: tuple[str, ...] = ()) -> Case:
    batch, groups = draw.pick(0, *[1, 1, 2, 3] * 8), draw.pick(1, 1, 2, 3)
    channels, filters, *sizes = draw.sizes(2 + axes, least=1, room=2 / axes)
    if draw.option(False, False, True):  # Depthwise.
        groups, channels, filters = channels, 1, draw.pick(1, 1, 2)
    padding: Any = draw.pick(*paddings, *[[draw.pick(0, 0, 1, 2, 5) for _ in sizes]] * 4)
    dilation = [draw.pick(1, 1, 1, 2, 3) for _ in sizes]
    stride = [1 if padding == "same" else draw.pick(1, 1, 2, 3) for _ in sizes]
    zeros = [0] * axes if isinstance(padding, str) else padding
    taps = [
        draw.between(1, min((size + 2 * pad - 1) // step + 1, 9 // axes))
        for size, pad, step in zip(sizes, zeros, dilation, strict=True)
    ]
    shapes = (batch, groups * channels, *sizes), (groups * filters, channels, *taps)
    arguments = _arguments(draw, (*shapes, 1, 0, 1))
    arguments |= draw.option({}, {"bias": None})
    return Case("", {**arguments, "stride": stride, "padding": padding, "dilation": dilation})


def _workloads(draw: Draw, axes: int) -> Iterator[Workload]:
    for sizes in _WORKLOADS[axes]:
        input, weight, stride, padding, _ = sizes
        pairs = zip(input[2:], weight[2:], strict=True)
        places = math.prod((size + 2 * int(padding) - taps) // stride + 1 for size, taps in pairs)
        flops = 2 * input[0] * places * math.prod(weight)
        make = functools.partial(_arguments, draw, sizes)
        yield Workload(f"{input} by {weight}, stride {stride}", make, flops)


def _padded_cases(draw: Draw) -> Iterator[Case]:
    for axes in _CASES:
        yield from (c for c in _cases(draw, axes) if not isinstance(c.arguments["padding"], str))


@convolution.cases
def _convolution_cases(draw: Draw) -> Iterator[Case]:
    for case in _padded_cases(draw):
        zeros = [0] * len(case.arguments["stride"])
        yield Case(case.label, {**case.arguments, "transposed": False, "output_padding": zeros})


def _padded_variation(draw: Vary) -> Case:
    return _variation(draw, draw.option(*_CASES))


@varies(convolution)
def _convolution_variation(draw: Vary) -> Case:
    arguments = _padded_variation(draw).arguments
    zeros = [0] * len(arguments["stride"])
    return Case("", {**arguments, "transposed": False, "output_padding": zeros})


def _as_convolution(**arguments: Any) -> Arguments:
    """Implementations take `padding` as the zeros in front, and put as many behind as `out` needs.
    That differs only for "same"."""
    totals = _total_padding(arguments["padding"], arguments["weight"], arguments["dilation"])
    return {**arguments, "padding": tuple(total // 2 for total in totals)}


def _declare(axes: int) -> Contract:
    def check(**arguments: Any) -> None:
        checks.rank(arguments["input"], axes + 2)
        _check(**arguments)

    check.__name__ = f"conv{axes}d"
    check.__doc__ = f"""`convolution` of an `input` of rank {axes + 2}.

    `padding` may also be "valid", for none, or "same", which needs a stride of 1 and keeps the
    spatial sizes. Where that takes an odd number of zeros, the odd one goes behind.
    """
    text = "input, weight, bias?, stride: [int], padding: {}, dilation: [int], groups: int, out"
    declared = contract(text.format("[int]"), text.format("str"), tolerance=_TOLERANCE)(check)
    declared.adapts_to(convolution)(_as_convolution)
    declared.cases(functools.partial(_cases, axes=axes))
    declared.workloads(functools.partial(_workloads, axes=axes))
    varies(declared)(functools.partial(_variation, axes=axes, paddings=("same", "valid")))
    return declared


conv1d, conv2d, conv3d = map(_declare, (1, 2, 3))

conv_infinilm = alias(
    "conv_infinilm",
    convolution,
    "input, weight, bias?, padding: [int], stride: [int], dilation: [int], groups: int, out",
    doc="`convolution`, with `padding` before `stride`.",
    implied={"transposed": False, "output_padding": ()},
)
conv_infinilm.cases(_padded_cases)
varies(conv_infinilm)(_padded_variation)

"""Sample calls of the convolutions."""

import functools
import math
from collections.abc import Iterator
from typing import Any

from infini.core.tensor import Shape
from infini.samples.generators import FuzzGenerator, InputGenerator
from infini.samples.registry import Case, Workload, cases_of, variation_of, workloads_of

# The shapes of `input` and `weight`, then the stride, padding and dilation.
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
        ((2, 5, 14, 14), (30, 5, 3, 3), 1, 1, 1),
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


def _arguments(draw: InputGenerator, sizes: _Sizes) -> dict[str, Any]:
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


def _cases(draw: InputGenerator, axes: int) -> Iterator[Case]:
    for sizes in _CASES[axes]:
        yield Case(str(sizes), _arguments(draw, sizes))


def _variation(draw: FuzzGenerator, axes: int, paddings: tuple[str, ...] = ()) -> Case:
    batch, groups = draw.pick(0, *[1, 1, 2, 3] * 8), draw.pick(1, 1, 2, 3)
    channels, filters, *sizes = draw.sizes(2 + axes, least=1, room=2 / axes)
    if draw.option(False, False, True):  # Make the convolution depthwise.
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


def _workloads(draw: InputGenerator, axes: int) -> Iterator[Workload]:
    for sizes in _WORKLOADS[axes]:
        input, weight, stride, padding, _ = sizes
        pairs = zip(input[2:], weight[2:], strict=True)
        places = math.prod((size + 2 * int(padding) - taps) // stride + 1 for size, taps in pairs)
        flops = 2 * input[0] * places * math.prod(weight)
        make = functools.partial(_arguments, draw, sizes)
        yield Workload(f"{input} by {weight}, stride {stride}", make, flops)


for _axes in _CASES:
    _name = f"conv{_axes}d"
    cases_of(_name)(functools.partial(_cases, axes=_axes))
    workloads_of(_name)(functools.partial(_workloads, axes=_axes))
    variation_of(_name)(functools.partial(_variation, axes=_axes, paddings=("same", "valid")))


def _padded_cases(draw: InputGenerator) -> Iterator[Case]:
    for axes in _CASES:
        yield from (c for c in _cases(draw, axes) if not isinstance(c.arguments["padding"], str))


@cases_of("convolution")
def _convolution_cases(draw: InputGenerator) -> Iterator[Case]:
    for case in _padded_cases(draw):
        zeros = [0] * len(case.arguments["stride"])
        yield Case(case.label, {**case.arguments, "transposed": False, "output_padding": zeros})


def _padded_variation(draw: FuzzGenerator) -> Case:
    return _variation(draw, draw.option(*_CASES))


@variation_of("convolution")
def _convolution_variation(draw: FuzzGenerator) -> Case:
    arguments = _padded_variation(draw).arguments
    zeros = [0] * len(arguments["stride"])
    return Case("", {**arguments, "transposed": False, "output_padding": zeros})


cases_of("conv_infinilm")(_padded_cases)
variation_of("conv_infinilm")(_padded_variation)

"""What torch's functional operators make of a sample call. No slot has a part in it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from infini.backends.aten.derived.forms import aten_name
from infini.core.contract import Arguments
from infini.core.signatures import Signature


def copied(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: copied(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(copied, value))
    return value.clone() if isinstance(value, Tensor) else value


def functional(name: str, arguments: Arguments) -> list[Tensor]:
    """torch's own overload resolution picks the functional overload, by the keywords."""
    packet = getattr(torch.ops.aten, aten_name(name))
    renamed = {"self" if key == "input" else key: value for key, value in arguments.items()}
    try:
        results = packet(**renamed)
    except RuntimeError as error:
        if "Declaration: " not in str(error):
            raise
        results = packet(**arguments)  # Some schemas say `input`.
    return list(results) if isinstance(results, tuple) else [results]


def _batch_norm_elemt(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    invstd: Tensor,
    eps: float,
) -> Tensor:
    out = (input.movedim(1, -1) - mean) * invstd * (1 if weight is None else weight)
    return (out + (0 if bias is None else bias)).movedim(-1, 1)


def _convolution(input: Tensor, weight: Tensor, bias: Tensor | None = None, **rest: Any) -> Tensor:
    groups = input.shape[1] // weight.shape[1]
    return F.conv2d(input, weight, bias, rest["stride"], rest["padding"], rest["dilation"], groups)


_COUNTERPARTS: dict[str, Callable[..., Any]] = {
    "adaptive_avg_pool3d_backward": lambda grad_output, input: (
        torch.ops.aten._adaptive_avg_pool3d_backward(grad_output, input)
    ),
    "batch_norm_elemt": _batch_norm_elemt,
    "cudnn_convolution": _convolution,
    "internal_conv_depthwise2d": _convolution,
}


def _counterpart(name: str, arguments: Arguments) -> Callable[..., Any] | None:
    """For the overloads that have no functional one of the same name and parameters on CPU."""
    if isinstance(arguments.get("reduction"), str) or ("unpool" in name and len(arguments) == 6):
        function: Callable[..., Any] = getattr(F, name)
        return function
    if name in ("linspace", "logspace"):
        return functools.partial(getattr(torch, name), dtype=arguments["start"].dtype)
    if name == "set" and "size" in arguments:
        return lambda input, source, **view: source.as_strided(**view)
    return (
        torch.tensordot if name == "tensordot" and "dims" in arguments else _COUNTERPARTS.get(name)
    )


def expected(name: str, signature: Signature, arguments: Arguments) -> dict[str, Tensor]:
    """The values of every tensor that the call writes, by name. Random ones are from seed 1."""
    arguments = copied(arguments)
    outputs = [p.name for p in signature if p.type == "out"]
    updated = {p.name: arguments[p.name] for p in signature if p.type == "inout"}
    if name == "internal_compute_linear_combination":
        return {"out": arguments["out"] + arguments["coefficients"] @ arguments["input"]}
    if name == "internal_slow_conv2d_backward":
        arguments["output_mask"] = [True] * 3
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(1)
        function = _counterpart(name, arguments)
        results = [function(**arguments)] if function else functional(name, arguments)
    if not outputs:
        return {"input": results[0].to(arguments["input"].dtype)}
    written = {**updated, **dict(zip(outputs, results, strict=True))}
    return {key: value for key, value in written.items() if value is not None}

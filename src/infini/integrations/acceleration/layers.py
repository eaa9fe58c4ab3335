"""Replacements for modules that map to one operator. Each call reads the current weights."""

# mypy: disable-error-code="no-any-return"
import functools
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from infini import ops
from infini.integrations.acceleration.quantized import QuantizedWeight, packed_form
from infini.integrations.acceleration.replacement import (
    REFUSALS,
    Unary,
    is_autocast,
    needs_gradients,
)

PLAIN = (nn.Parameter, Tensor)
WEIGHTS = (*PLAIN, QuantizedWeight)
"""The types of a linear layer's weight."""
_GELU = torch._C._nn.gelu
_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}
_AUTOCAST = (torch.float32, torch.bfloat16, torch.float16)


def _weight(module: Any) -> Any:
    """Returns the module's weight. This avoids the slow `Module.__getattr__`, unless the weight is
    pruned or parametrised."""
    try:
        return module._parameters["weight"]
    except KeyError:
        return module.weight


def _bias(module: Any) -> Any:
    try:
        return module._parameters["bias"]
    except KeyError:
        return module.bias


def _matches(weight: Any, x: Tensor) -> bool:
    """Whether the weight is absent, or a plain tensor of the input's dtype. Our operators would
    also take mixed dtypes, for which torch promotes or raises."""
    return weight is None or (type(weight) in PLAIN and weight.dtype is x.dtype)


class Linear(Unary):
    operators = ("linear",)
    is_transposed: ClassVar = False

    @classmethod
    def on_accelerator(cls, module: Any) -> tuple[str, ...]:
        is_packed = type(module._parameters.get("weight")) is QuantizedWeight
        return ("quantized_linear",) if is_packed else ()

    def serve(self, module: Any, x: Tensor) -> Tensor | None:
        if needs_gradients(module, x):
            return None
        if not (is_autocast(x) and x.dtype in _AUTOCAST):
            return self.compute(module, x)
        # The kernel reads weights in their own dtype, so only the input is cast for autocast.
        weight, bias = _weight(module), _bias(module)
        for each in (weight,) if bias is None else (weight, bias):
            if type(each) not in WEIGHTS or each.dtype not in _AUTOCAST:
                return None
        x = x.to(torch.get_autocast_dtype(x.device.type))
        try:
            return self._multiply(x, weight, bias)
        except REFUSALS:
            return None

    def serve_compiled(self, module: Any, x: Tensor) -> Tensor | None:
        """Serves a call under `torch.compile`. An error from the operator would fail the
        compilation, so the operator's checks are repeated here first."""
        weight, bias = module.weight, module.bias
        if x.is_meta or torch.is_autocast_enabled(x.device.type) or not x.is_floating_point():
            return None
        for each in (x, weight) if bias is None else (x, weight, bias):
            if each.device != x.device or each.layout != torch.strided or each.is_nested:
                return None
            if type(each) not in WEIGHTS or each.dtype is not x.dtype:
                return None
            if each.requires_grad and torch.is_grad_enabled():
                return None
        shape = weight.shape[::-1] if self.is_transposed else weight.shape
        if weight.ndim != 2 or x.shape[-1:] != shape[1:]:
            return None
        return self._multiply(x, weight, bias) if bias is None or bias.shape == shape[:1] else None

    def _multiply(self, x: Tensor, weight: Any, bias: Tensor | None) -> Tensor | None:
        if type(weight) is not QuantizedWeight:
            return ops.linear(x, weight.t() if self.is_transposed else weight, bias)
        is_its_own = weight.form[3] == self.is_transposed
        return ops.quantized_linear(x, packed_form(weight), bias) if is_its_own else None

    def compute(self, module: Any, x: Tensor) -> Tensor | None:
        # This runs seven times per decoder layer, so the usual case calls no Python helper.
        try:
            weight, bias = module._parameters["weight"], module._parameters["bias"]
        except KeyError:
            weight, bias = module.weight, module.bias
        if type(weight) not in WEIGHTS or weight.dtype is not x.dtype:
            return None
        if bias is not None and not _matches(bias, x):
            return None
        try:
            if type(weight) is QuantizedWeight:
                return self._multiply(x, weight, bias)
            return ops.linear(x, weight.t() if self.is_transposed else weight, bias)
        except REFUSALS:
            return None


class TransposedLinear(Linear):
    """GPT-2's `Conv1D`, a linear layer whose weight is stored as `[inputs, outputs]`."""

    is_transposed = True


class _Fusing(Unary):
    """A replacement for a `forward` that is several torch kernels, so it also helps on a GPU."""

    @classmethod
    def on_accelerator(cls, module: Any) -> tuple[str, ...]:
        return cls.operators


class RmsNorm(_Fusing):
    operators = ("rms_norm",)

    def compute(self, module: Any, x: Tensor) -> Tensor | None:
        weight = _weight(module)
        return _rms_norm(x, weight, module.variance_epsilon) if _matches(weight, x) else None


class GemmaRmsNorm(_Fusing):
    operators = ("rms_norm",)

    def compute(self, module: Any, x: Tensor) -> Tensor | None:
        weight = _weight(module)
        return _rms_norm(x, weight.float() + 1, module.eps) if type(weight) in PLAIN else None


class TorchRmsNorm(Unary):
    operators = ("rms_norm",)

    @classmethod
    def objection(cls, module: Any) -> str | None:
        return "it has no weight" if module.weight is None else _spans_axes(module)

    def compute(self, module: Any, x: Tensor) -> Tensor | None:
        weight, eps = _weight(module), module.eps
        # torch's default `eps` for 16-bit dtypes depends on its version, so torch handles those.
        if eps is None and x.dtype in (torch.float32, torch.float64):
            eps = torch.finfo(x.dtype).eps
        return _rms_norm(x, weight, eps) if eps is not None and _matches(weight, x) else None


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor | None:
    try:
        return ops.rms_norm(x, weight, eps)
    except REFUSALS:
        return None


def _spans_axes(norm: Any) -> str | None:
    return "it normalises over several axes" if len(norm.normalized_shape) != 1 else None


class LayerNorm(Unary):
    operators = ("layer_norm",)

    @classmethod
    def objection(cls, module: Any) -> str | None:
        return _spans_axes(module)

    def compute(self, module: Any, x: Tensor) -> Tensor | None:
        weight, bias = _weight(module), _bias(module)
        if x.is_nested or x.shape[-1:] != module.normalized_shape:
            return None
        if not (_matches(weight, x) and _matches(bias, x)):
            return None
        try:
            return ops.layer_norm(x, weight, bias, module.eps)
        except REFUSALS:
            return None


class Convolution(Unary):
    @classmethod
    def objection(cls, module: Any) -> str | None:
        method = vars(module).get("_conv_forward", type(module)._conv_forward)
        if getattr(method, "__globals__", None) is not vars(nn.modules.conv):
            return "it has a _conv_forward of its own"
        return None if module.padding_mode == "zeros" else "it does not pad with zeros"

    def compute(self, module: Any, x: Tensor) -> Tensor | None:
        weight, bias = _weight(module), _bias(module)
        if x.is_nested or x.layout is not torch.strided or module.padding_mode != "zeros":
            return None
        if not (_matches(weight, x) and _matches(bias, x) and x.numel()):
            return None
        (name,) = self.operators
        # If either is channels-last, so is torch's result.
        if name == "conv2d" and any(map(_is_channels_last, (x, weight))):
            return None
        options = module.stride, module.padding, module.dilation, module.groups
        try:
            return getattr(ops, name)(x, weight, bias, *options)
        except REFUSALS:
            return None


def _is_channels_last(tensor: Tensor) -> bool:
    """Whether torch might take it for channels-last. A contiguous tensor can have such strides on
    its axes of size 1."""
    return not tensor.is_contiguous() or (tensor.ndim == 4 and tensor.stride(3) != 1)


class Conv1d(Convolution):
    operators = ("conv1d",)


class Conv2d(Convolution):
    operators = ("conv2d",)


class Activation(Unary):
    @staticmethod
    def name(module: Any) -> str | None:
        """Returns what a product's `activation` calls it, or `None` if it is unusual."""
        raise NotImplementedError

    def compute(self, module: Any, x: Tensor) -> Tensor | None:
        # Other layouts, such as channels-last, are left to torch, whose result keeps them.
        if x.layout is not torch.strided or not x.is_contiguous():
            return None
        name = self.name(module)
        try:
            if name == "silu":
                return ops.silu(x)
            return None if name is None else ops.gelu(x, "none" if name == "gelu" else "tanh")
        except REFUSALS:
            return None


class Silu(Activation):
    operators = ("silu",)

    @staticmethod
    def name(module: Any) -> str | None:
        return None if vars(module).get("inplace") else "silu"


def _runs_own(module: Any, method: str) -> bool:
    """Whether the module's `act` is its own method of this name. transformers' GELU modules call
    `act`, which other code may have replaced."""
    return bool(module.act == getattr(module, method, None))


class Gelu(Activation):
    operators = ("gelu",)

    @staticmethod
    def name(module: Any) -> str | None:
        state = vars(module)
        is_stock = state.get("act", _GELU) is _GELU or _runs_own(module, "_gelu_python")
        return _GELUS.get(state.get("approximate", "none")) if is_stock else None


class TanhGelu(Activation):
    operators = ("gelu",)

    @staticmethod
    def name(module: Any) -> str | None:
        act = vars(module).get("act")
        if type(act) is functools.partial:
            is_stock = (act.func, act.args, act.keywords) == (_GELU, (), {"approximate": "tanh"})
        else:
            is_stock = act is None or _runs_own(module, "_gelu_tanh_python")
        return "gelu_tanh" if is_stock else None


class NewGelu(TanhGelu, _Fusing):
    """GPT-2's GELU, whose `forward` spells out the formula in several of torch's kernels."""

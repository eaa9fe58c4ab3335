"""Our function for transformers' `AttentionInterface`, and the config view that selects it."""

# mypy: disable-error-code="no-any-return"
import functools
import inspect
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from infini import ops
from infini.integrations.acceleration import masks, originals, paging, pickles
from infini.integrations.acceleration.per_pass import PerPass
from infini.integrations.acceleration.replacement import (
    REFUSALS,
    Replacement,
    is_autocast,
    is_plain,
    is_unobserved,
)

NAME = "infini"
NAMES = {"sdpa": NAME, "paged|eager": "infini_paged_eager"}
"""Maps transformers' names of implementations to ours. Continuous batching turns `eager` into
`paged|eager`."""
OPERATORS = ("scaled_dot_product_attention", "flash_attn_with_kvcache")
ON_ACCELERATOR = OPERATORS[:1]
"""The operators used on an accelerator. Finding a mask's `Band` would wait for the device, so there
the kernel reads the mask itself."""
band_of = PerPass(masks.recognise)
_bias_of = PerPass(masks.as_bias)
_INTERFACE = originals.INTERFACE


class InterfaceOnly(Replacement):
    """Describes a module that keeps its `forward`, and reaches us through a `ConfigView`."""

    operators = OPERATORS

    @classmethod
    def on_accelerator(cls, module: Any) -> tuple[str, ...]:
        return ON_ACCELERATOR


class _Alias(str):
    """Our name, which finds our function in a dictionary. It also equals the name that it stands
    for, so a `forward` that is patched later still takes its branch for `sdpa`."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str) and str(self) in (str(other), NAMES.get(str(other)))

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


_ALIASES = {theirs: _Alias(ours) for theirs, ours in NAMES.items()}


class ConfigView:
    """A proxy for an attention module's `config`, which selects our attention in place of `sdpa`.

    The model's own config is left unchanged, because other models may share it and because it
    decides how masks are made.
    """

    viewed: Any

    def __init__(self, config: Any) -> None:
        from transformers import AttentionInterface, AttentionMaskInterface
        from transformers.masking_utils import sdpa_mask

        AttentionInterface.register(NAME, attention_forward)
        AttentionInterface.register(NAMES["paged|eager"], _paged_eager_forward)
        # Without this, a model whose own config names our attention would get no mask at all.
        AttentionMaskInterface.register(NAME, sdpa_mask)
        vars(self)["viewed"] = config

    @property
    def _attn_implementation(self) -> str:
        name: str = self.viewed._attn_implementation
        return name if torch.compiler.is_compiling() else _ALIASES.get(name, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The viewed config's class, so that `isinstance` treats the view as the config."""
        return type(self.viewed)

    def __eq__(self, other: object) -> bool:
        return bool(self.viewed == (other.viewed if type(other) is ConfigView else other))

    def __repr__(self) -> str:
        return repr(self.viewed)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.viewed, name)

    def __setattr__(self, name: str, value: object) -> None:
        if type(value) is _Alias:  # The caller is restoring a name that it read from this view.
            value = next(theirs for theirs, ours in _ALIASES.items() if ours is value)
        setattr(self.viewed, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickles.rebuild, ("attention config", self.viewed)


pickles.BUILDERS["attention config"] = ConfigView


def uses_interface(module: Any) -> bool:
    """Whether the module looks its attention up by its `config`, and treats our name as `sdpa`."""
    cls: Any = type(module)
    return _class_uses_interface(cls) and hasattr(
        vars(module).get("config"), "_attn_implementation"
    )


@functools.lru_cache(1024)
def _class_uses_interface(cls: type) -> bool:
    shared = getattr(sys.modules.get("transformers.modeling_utils"), _INTERFACE, None)
    if shared is None or hasattr(cls, "config_class"):  # A whole model also makes masks by it.
        return False
    methods = [
        inspect.unwrap(method)
        for base in cls.__mro__
        for name, method in vars(base).items()
        if inspect.isfunction(method) and name != "__init__"
    ]
    methods = [method for method in methods if inspect.isfunction(method)]
    return not any("sdpa" in _strings(method.__code__.co_consts) for method in methods) and any(
        {_INTERFACE, "config", "_attn_implementation"} <= set(method.__code__.co_names)
        and method.__globals__.get(_INTERFACE) is shared
        for method in methods
    )


def _strings(constants: Iterable[object]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, tuple | frozenset):
            yield from _strings(constant)
        elif inspect.iscode(constant):
            yield from _strings(constant.co_consts)


def attention_forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *others: Any,
    **keywords: Any,
) -> tuple[Tensor, Any]:
    """Computes attention, with the arguments and results of transformers' `sdpa` function."""
    if others:
        return original_sdpa(module, query, key, value, attention_mask, *others, **keywords)
    if deferred := keywords.pop(paging.DEFERRED, None):
        return deferred(module, query, key, value, keywords), None
    home = sys.modules.get(type(module).forward.__module__)
    own = getattr(home, "__dict__", {}).get(_INTERFACE)
    if own is not None and not originals.is_shared_interface(own):
        return own["sdpa"](module, query, key, value, attention_mask, **keywords)
    bias = keywords.get("position_bias")
    if is_unobserved() and _is_inference(query, key, value, attention_mask, bias):
        out = like_sdpa(module, query, key, value, attention_mask, keywords)
        if out is not None:
            return out, None
    return original_sdpa(module, query, key, value, attention_mask, **keywords)


def _paged_eager_forward(*arguments: Any, **keywords: Any) -> tuple[Tensor, Any]:
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    is_ours = paging.DEFERRED in keywords
    forward = attention_forward if is_ours else ALL_ATTENTION_FUNCTIONS["paged|eager"]
    return forward(*arguments, **keywords)


def original_sdpa(*arguments: Any, **keywords: Any) -> tuple[Tensor, Any]:
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    return ALL_ATTENTION_FUNCTIONS["sdpa"](*arguments, **keywords)


def _is_inference(*tensors: Any) -> bool:
    if torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in tensors):
        return False
    return is_plain(tensors[0]) and not is_autocast(tensors[0])


def is_stock_sdpa() -> bool:
    """Whether nobody has registered or patched in another function for the one that we replace."""
    registered = getattr(sys.modules["transformers.modeling_utils"], _INTERFACE)["sdpa"]
    return (
        getattr(registered, "__globals__", {}).get("__name__")
        == "transformers.integrations.sdpa_attention"
        and functional.scaled_dot_product_attention is torch._C._nn.scaled_dot_product_attention
    )


def is_usual(keywords: dict[str, Any]) -> bool:
    get = keywords.get
    if get("dropout") or get("output_attentions"):
        return False
    return get("softcap") is None and get("position_bias") is None


def like_sdpa(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, keywords: dict[str, Any]
) -> Tensor | None:
    if (bias := keywords.get("position_bias")) is not None:
        keywords = keywords | {"position_bias": None}
    if not (is_usual(keywords) and is_stock_sdpa()):
        return None
    is_causal = False
    if mask is None and query.shape[2] > 1:
        asked = keywords.get("is_causal")
        is_causal = bool(getattr(module, "is_causal", True) if asked is None else asked)
    scale = keywords.get("scaling")
    if bias is None:
        return _attend(module, query, key, value, mask, scale, is_causal, None)
    given = (bias,) if mask is None else (bias, mask)
    if not all(type(each) is Tensor and each.is_cpu for each in (query, key, value, *given)):
        return None
    if not query.ndim == key.ndim == value.ndim == 4:
        return None
    if query.shape[2] == 1:  # A decoding step has too few biases for them to be worth keeping.
        bias = masks.as_bias(*given)
    elif mask is not None or not bias.is_contiguous():
        bias = _bias_of(module, *given)
    if bias is None or bias.dtype is not query.dtype:
        return None
    return _run(query, key, value, bias, scale, is_causal, None)


def like_eager(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, keywords: dict[str, Any]
) -> Tensor | None:
    """Computes eager attention for a caller that has no use for the attention weights."""
    if keywords["dropout"] or not (is_plain(mask) and mask.is_floating_point()):
        return None
    return _attend(
        module, query, key, value, mask, keywords["scaling"], False, keywords.get("softcap")
    )


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    scale: float | None,
    is_causal: bool,
    softcap: float | None,
) -> Tensor | None:
    """Takes `[batch, heads, tokens, channels]`, and returns `[batch, tokens, heads, channels]`, or
    `None` to ask for the original."""
    if not (is_plain(query) and type(key) is type(value) is Tensor):
        return None
    if not query.ndim == key.ndim == value.ndim == 4:
        return None
    batch, _, length, _ = query.shape
    band = None
    if mask is not None:
        if not is_plain(mask) or mask.dtype not in (torch.bool, query.dtype):
            return None
        if mask.is_cpu:
            if mask.shape == (batch, 1, length, key.shape[2]):
                band = band_of(module, mask)
            # An additive mask that is not a band is left to the original code. If it lowers all of
            # a query's scores to the lowest float, rounding decides whether the query sees no key
            # or all of them.
            if band is None and mask.dtype is not torch.bool:
                return None
        elif softcap is not None:  # No operator takes both a mask tensor and a softcap.
            return None
    if band and not (
        key.shape == value.shape and len(key) == batch
    ):  # The band's operator refuses.
        if softcap is not None:
            return None
        band = None
    return _run(query, key, value, band or mask, scale, is_causal, softcap)


def _run(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: masks.Band | Tensor | None,
    scale: float | None,
    is_causal: bool,
    softcap: float | None,
) -> Tensor | None:
    batch, heads, length, _ = query.shape
    out = query.new_empty((batch, length, heads, value.shape[3]))
    attend, *arguments = call_of(
        query, key, value, mask, scale, out.transpose(1, 2), is_causal, softcap
    )
    try:
        attend(*arguments)
    except REFUSALS:
        return None
    return out


def call_of(
    query: Any,
    key: Tensor,
    value: Tensor,
    mask: masks.Band | Tensor | None,
    scale: float | None,
    out: Any,
    is_causal: bool = False,
    softcap: float | None = None,
) -> tuple[Any, ...]:
    """Returns an operator and its arguments. Heads come before tokens in all four tensors."""
    if not isinstance(mask, masks.Band):
        attend = ops.scaled_dot_product_attention
        return attend, query, key, value, mask, 0.0, is_causal, scale, True, out
    return (
        ops.flash_attn_with_kvcache,
        *(each.swapaxes(1, 2) for each in (query, key, value)),
        *(None, None, None, None),  # There are no new keys or values, and no rotary tables.
        *(mask.end, None, mask.begin, None, None),
        *(scale, mask.is_causal, (mask.window, -1), softcap or 0.0),
        *(False, 0, False),
        out.swapaxes(1, 2),
    )

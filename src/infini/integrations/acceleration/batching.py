"""Gives transformers' continuous batching a view of the model that needs no attention masks.

For `sdpa` and `eager` its manager keeps a mask with a column for every token of the cache. It goes
without only if the config names flash attention, which would also change every other use of that
config. So the manager alone is shown another name.
"""

import copy
import functools
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as hooks

from infini import ops
from infini.integrations.acceleration import attention, devices, originals, paging, pickles
from infini.integrations.acceleration.replacement import Replacement, is_unobserved

METHOD = "init_continuous_batching"
"""Every way into continuous batching leads through this method of the model."""
_MARK = "_infini_batching"
_OLDEST = (5, 24)
_SERVED = (
    *("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3", "gpt2"),
    *("granitemoehybrid", "qwen3_5", "qwen3_5_moe", "qwen3_next"),
    *("bert", "roberta", "xlm_roberta"),
)
"""The architectures that use their cache and their masks only as our paged attention expects."""


def install(module: nn.Module) -> None:
    home = getattr(getattr(type(module), METHOD, None), "__module__", "")
    if home.startswith("transformers.") and transformers_version() >= _OLDEST:
        vars(module)[_MARK] = InitContinuousBatching(module)


def transformers_version() -> tuple[int, ...]:
    import transformers

    return tuple(map(int, transformers.__version__.split(".")[:2]))


def uninstall(module: nn.Module) -> None:
    vars(module).pop(_MARK, None)


class InitContinuousBatching:
    """Marks a model as accelerated, and wraps transformers' `init_continuous_batching` to look for
    that mark. A method on the model itself would need a weak reference, which would let a temporary
    model be freed during the call. The wrapper changes nothing for other models."""

    def __init__(self, model: nn.Module | type[nn.Module]) -> None:
        self._class = model if isinstance(model, type) else type(model)
        owner = next((kind for kind in self._class.__mro__ if METHOD in vars(kind)), None)
        if owner and transformers_version() >= _OLDEST:
            stock = vars(owner)[METHOD]
            setattr(owner, METHOD, stock if hasattr(stock, _MARK) else _wrapped(stock))

    def __reduce__(self) -> tuple[Any, ...]:
        return pickles.rebuild, ("continuous batching", self._class)


pickles.BUILDERS["continuous batching"] = InitContinuousBatching


def _wrapped(stock: Any) -> Any:
    @functools.wraps(stock)
    def method(self: Any, *arguments: Any, **keywords: Any) -> Any:
        make = functools.partial(stock, self)
        if _MARK in vars(self):
            return _manager(self, make, *arguments, **keywords)
        return make(*arguments, **keywords)

    setattr(method, _MARK, True)
    return method


def _manager(
    model: Any,
    make: Any,
    generation_config: Any = None,
    continuous_batching_config: Any = None,
    *arguments: Any,
    **keywords: Any,
) -> Any:
    from transformers import ContinuousBatchingConfig

    config = continuous_batching_config
    route = _Route(model)
    can_serve = route.config._attn_implementation in ("eager", *attention.NAMES)
    if not (can_serve and route.is_clear() and all(hasattr(ops, op) for op in paging.OPERATORS)):
        return make(generation_config, config, *arguments, **keywords)
    generation = generation_config or model.generation_config
    config = config or getattr(generation, "continuous_batching_config", None)
    config = copy.copy(config or ContinuousBatchingConfig())
    config.auto_switch_to_flash = False  # Otherwise transformers fetches a kernel from the Hub.
    manager = make(generation_config, config, *arguments, **keywords)
    config = manager.continuous_batching_config
    is_compiled = config.varlen_compile_config or config.decode_compile_config
    # Compilation and CUDA graphs would both pad the batches.
    if not (is_compiled or any(config.cuda_graph_booleans)):
        manager.model = _ModelView(model, route)
    return manager


class _Route:
    """The modules through which the cache and the masks reach each layer's attention."""

    def __init__(self, model: Any) -> None:
        config = model.config.get_text_config()
        modules = dict(model.named_modules())
        found = {
            name: module
            for name, module in modules.items()
            if _has_view(module) and module.config.viewed is config
        }
        layers = {getattr(module, "layer_idx", None) for module in found.values()}
        self._is_whole = bool(found) and layers == set(range(config.num_hidden_layers))
        self._model, self.config, self._attentions = model, config, list(found.values())
        paths = [name.split(".") for name in found]
        names = {".".join(path[:end]) for path in paths for end in range(len(path) + 1)}
        self._modules = [
            modules[name] for name in names if type(modules[name]) is not nn.ModuleList
        ]
        self._links = [
            (modules[parent]._modules, child, modules[name])
            for name in names - {""}
            for parent, _, child in [name.rpartition(".")]
        ]

    def is_clear(self) -> bool:
        """Whether only our attention would see the cache and the masks. It is asked in each step,
        since hooks and modules may change."""
        return (
            self._is_whole
            and self._model.device.type == "cpu"
            and is_unobserved()
            and attention.is_stock_sdpa()
            and not hooks._global_forward_pre_hooks
            and all(children.get(name) is child for children, name, child in self._links)
            and all(map(_has_view, self._attentions))
            and all(map(_is_stock, self._modules))
        )


def _has_view(module: nn.Module) -> bool:
    is_served = type(module).__module__.rpartition(".modeling_")[2] in _SERVED
    return is_served and type(vars(module).get("config")) is attention.ConfigView


def _is_stock(module: nn.Module) -> bool:
    forward = devices.beneath_device_map(module)
    return (
        type(module).forward.__module__.startswith("transformers.models.")
        and not (module._forward_pre_hooks or originals.objection(module))
        and (isinstance(forward, Replacement) or devices.is_original(module, forward))
    )


class _MasklessConfig(attention.ConfigView):
    _attn_implementation = attention.NAME

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.viewed,)

    def get_text_config(self, *arguments: Any, **keywords: Any) -> Any:
        return _MasklessConfig(self.viewed.get_text_config(*arguments, **keywords))


class _ModelView:
    """A proxy for the model, which the continuous batching manager holds in its place."""

    _model: Any
    _route: _Route

    def __init__(self, model: Any, route: _Route) -> None:
        vars(self).update(_model=model, _route=route, config=_MasklessConfig(model.config))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._model, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._model, name, value)

    def __call__(self, *arguments: Any, **batch: Any) -> Any:
        kind = self._route.config._attn_implementation
        # The manager first calls the model with no batch, to learn its shapes.
        if "write_index" not in batch or "flash" in kind:
            return self._model(*arguments, **batch)
        step = paging.Step(batch)
        if kind in attention.NAMES and self._route.is_clear():
            # Any attention but ours would fail on this mask, where with none it would mix requests.
            changes = {"cache": step, "attention_mask": torch.empty(1, 1, 0, 0, device="cpu")}
        else:
            first, *others = step.masks.values()
            changes = {"attention_mask": step.masks if others else first}
        return self._model(**{**batch, **changes, "is_causal": False})

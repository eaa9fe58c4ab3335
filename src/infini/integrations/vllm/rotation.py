"""Rotary embedding for the models that vLLM runs through transformers' own code, such as Llama.

Their attention calls its module's `apply_rotary_pos_emb`, which is about ten of torch's operators.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from infini import ops
from infini.integrations.vllm import steps

_NAME = "apply_rotary_pos_emb"


def replace_rotations(model: torch.nn.Module) -> None:
    """Each module gets a copy of its `forward` that finds our function under that name. So
    transformers' own models in the same process stay as they are."""
    rotation_for = functools.cache(_Rotation)
    for module in model.modules():
        if not isinstance(module.forward, types.MethodType):
            continue
        innermost = inspect.unwrap(forward := module.forward.__func__)
        if not (inspect.isfunction(forward) and inspect.isfunction(innermost)):
            continue
        if _NAME in innermost.__code__.co_names and _NAME in innermost.__globals__:
            rotation = rotation_for(innermost.__globals__[_NAME])
            module.forward = types.MethodType(_rebound(forward, rotation), module)


def _rebound(function: Any, rotation: "_Rotation") -> types.FunctionType:
    """Copies the function, and through its closure any that it decorates."""
    inner, cells = getattr(function, "__wrapped__", None), function.__closure__
    if inner and cells:
        ours = types.CellType(_rebound(inner, rotation))
        cells = tuple(ours if cell == types.CellType(inner) else cell for cell in cells)
    names = function.__globals__ | {_NAME: rotation}
    copy = types.FunctionType(function.__code__, names, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class _Rotation:
    """Takes queries and keys of `[1, heads, tokens, size]`, and angles of `[1, tokens, width]`
    whose second half repeats the first."""

    def __init__(self, original: Callable[..., Any]) -> None:
        self._original = original
        self._pairings: dict[tuple[int, int], bool | None] = {}
        self._last: tuple[Any, ...] = (None, None)
        self._halves_repeat = True

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if keywords or not _are_usual(arguments):
            return self._original(*arguments, **keywords)
        query, key, cos, sin = arguments
        sizes = query.shape[3], cos.shape[2]
        if sizes not in self._pairings:
            self._pairings[sizes] = _pairing(self._original, *sizes)
        is_neox, (positions, table) = self._pairings[sizes], self._angles(cos, sin)
        if is_neox is None or not self._halves_repeat:
            return self._original(*arguments)
        return _rotated(query, key, positions, table, is_neox)

    def _angles(self, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        """Returns positions and their table. A step makes its angles once, for all its layers."""
        if self._last[0] is not cos or self._last[1] is not sin:
            table, repeat = torch.stack((cos[0], sin[0]), 1).chunk(2, dim=2)
            # A step that is being recorded cannot compare values, and goes by the earlier ones.
            if not steps.is_recording():
                self._halves_repeat &= torch.equal(table, repeat)
            self._last = cos, sin, torch.arange(len(table), device="cpu"), table.flatten(1)
        return self._last[2:]


def _are_usual(arguments: tuple[Any, ...]) -> bool:
    if [x.ndim if isinstance(x, Tensor) else None for x in arguments] != [4, 4, 3, 3]:
        return False
    query, key, cos, sin = arguments
    (batch, _, tokens, size), width = query.shape, cos.shape[2]
    return bool(
        (batch, tokens, size, query.dtype) == (key.shape[0], *key.shape[2:], key.dtype)
        and cos.shape == sin.shape == (batch, tokens, width)
        and batch == 1
        and width % 2 == 0
        and width <= size
    )


def _rotated(
    query: Tensor, key: Tensor, positions: Tensor, table: Tensor, is_neox: bool
) -> tuple[Tensor, Tensor]:
    by_token = [x[0].transpose(0, 1) for x in (query, key)]
    query, key = (x.clone(memory_format=torch.contiguous_format) for x in by_token)
    steps.run(ops.rotary_embedding, positions, query, key, table, query.shape[2], is_neox)
    return query.transpose(0, 1)[None], key.transpose(0, 1)[None]


def _pairing(rotate: Callable[..., Any], size: int, width: int) -> bool | None:
    """Returns the `is_neox` with which our kernel computes what `rotate` does, if one does."""
    generator = torch.Generator().manual_seed(0)
    query, key = torch.randn(
        2, 1, 3, 5, size, generator=generator, dtype=torch.float32, device="cpu"
    )
    table = torch.randn(5, width, generator=generator, dtype=torch.float32, device="cpu")
    cos, sin = (half.repeat(1, 1, 2) for half in table.chunk(2, dim=1))
    expected = rotate(query.clone(), key.clone(), cos, sin)
    for is_neox in (True, False):
        pairs = zip(
            _rotated(query, key, torch.arange(5, device="cpu"), table, is_neox),
            expected,
            strict=True,
        )
        if all(x.shape == y.shape and torch.allclose(x, y, atol=1e-4) for x, y in pairs):
            return is_neox
    return None

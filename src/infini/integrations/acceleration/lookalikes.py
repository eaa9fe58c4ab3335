"""Recognises the attention classes that transformers has copied from Llama's or Qwen3's."""

import importlib
import inspect
from typing import Any

from infini.integrations.acceleration import attention, blocks, originals

_ROTATION = ("apply_rotary_pos_emb", "rotate_half")


class Attention(blocks.Attention):
    @classmethod
    def on_accelerator(cls, module: Any) -> tuple[str, ...]:
        """Returns only the attention operator. On an accelerator, our rotary embedding needs a
        replacement of the model that makes the angles."""
        return attention.ON_ACCELERATOR


class NormedAttention(Attention):
    norms_heads = True


_ORIGINALS = {
    "Llama": Attention,
    "Mistral": Attention,
    "Qwen2": Attention,
    "Qwen3": NormedAttention,
}


def kind_of(cls: Any) -> type[Attention] | None:
    """Returns a replacement if `forward` and the rotation have the bytecode of an original."""
    if not cls.__module__.startswith("transformers.models.") or "forward" not in vars(cls):
        return None
    ours = _code_of(cls)
    for family, kind in _ORIGINALS.items() if ours else ():
        package = family.lower()
        home = importlib.import_module(f"transformers.models.{package}.modeling_{package}")
        if ours == _code_of(getattr(home, f"{family}Attention")):
            return kind
    return None


def _code_of(cls: Any) -> list[object] | None:
    forward = inspect.unwrap(cls.forward)
    if not (inspect.isfunction(forward) and _ROTATION[0] in forward.__code__.co_names):
        return None
    functions = [forward, *(originals.unwrapped(forward.__globals__.get(x))[-1] for x in _ROTATION)]
    if not all(map(inspect.isfunction, functions)):
        return None
    return list(map(_bytecode, functions))


def _bytecode(function: Any) -> object:
    code, doc = function.__code__, function.__doc__
    constants = [each for each in code.co_consts if doc is None or each is not doc]
    return code.co_code, code.co_names, code.co_varnames, constants, function.__defaults__

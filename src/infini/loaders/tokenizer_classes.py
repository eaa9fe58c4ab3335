"""What transformers' tokenizer classes do to a tokenizer.json.

A class rebuilds the tokenizer from its vocabulary, and so can lose the file's own rules for
normalising and splitting text. We keep those, because the model was trained with them.
"""

import json
from collections.abc import Mapping
from typing import Any

from tokenizers import Tokenizer

from infini.loaders.fields import Fields
from infini.loaders.gguf_bpe import TEKKEN_PATTERN
from infini.loaders.tokenizer_steps import Step, steps

_END, _LLAMAS = "<|endoftext|>", ("Llama", "CodeLlama")
_QWENS = ("Qwen2", "Qwen3_5")
_LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
DEFAULT_TOKENS: dict[str, Mapping[str, str | None]] = {
    **dict.fromkeys(_LLAMAS, _LLAMA_TOKENS),
    "GPT2": {"bos_token": _END, "eos_token": _END, "unk_token": _END, "pad_token": None},
    **{name: {"eos_token": _END, "unk_token": _END, "pad_token": _END} for name in _QWENS},
    "Gemma": {f"{role}_token": f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")},
}
"""The default special tokens of each class that we know. Other classes leave the file unchanged."""

_CLASS_OF_MODEL = {
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe"), "Qwen2"),
    **dict.fromkeys(("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"), "Qwen3_5"),
    **dict.fromkeys(("gemma3", "gemma3_text"), "Gemma"),
    **dict.fromkeys(("granite", "granitemoe", "granitemoehybrid"), ""),
    **dict.fromkeys(("ministral", "mistral", "mixtral", "phi3"), ""),
}
_MISNAMING = ("qwen2", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text")
"""transformers does not believe the class that the settings of these models name."""

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_PREPEND = {"type": "Prepend", "prepend": _SPACE}
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
_DECODERS: list[Step] = [
    {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
]
_STRIP = {"type": "Strip", "content": " ", "start": 1, "stop": 0}


def choose_class(tokenizer: Tokenizer, settings: Fields, config: dict[str, Any]) -> str:
    """Returns AutoTokenizer's choice: a key of `DEFAULT_TOKENS`, or "" for the file as it is."""
    stated = str(settings.get("tokenizer_class") or config.get("tokenizer_class") or "")
    name = stated.removesuffix("Fast").removesuffix("Tokenizer")
    model_type = str(config.get("model_type"))
    usual = _CLASS_OF_MODEL.get(model_type)
    remote = settings.get("auto_map")
    if not stated:
        name = usual or ""
    elif remote and (not isinstance(remote, dict) or remote.get("AutoTokenizer")):
        pass  # A folder with code of its own is taken at its word.
    elif usual == "" or model_type in _MISNAMING:
        name = usual or ""
    if name == "Llama" and _of_type(steps(tokenizer.pre_tokenizer), "ByteLevel"):
        return ""
    return name if name in DEFAULT_TOKENS else ""


def apply_class(name: str, tokenizer: Tokenizer, settings: Fields, config: dict[str, Any]) -> None:
    normalizers, splitters = steps(tokenizer.normalizer), steps(tokenizer.pre_tokenizer)
    if name in _LLAMAS and (_MARK_SPACES in normalizers or _of_type(splitters, "Metaspace")):
        prefixes = settings.flag("add_prefix_space", True)
        is_legacy = name == "Llama" and settings.flag("legacy")
        scheme = "never" if not prefixes else "always" if is_legacy else "first"
        if not _of_type(splitters, "Metaspace"):
            splitters.insert(0, {"type": "Metaspace", "replacement": _SPACE, "split": False})
        for step in _of_type(splitters, "Metaspace"):
            step["prepend_scheme"] = scheme
        normalizers = [step for step in normalizers if step not in (_PREPEND, _MARK_SPACES)]
        _install(tokenizer, "decoder", "decoders", _DECODERS + [_STRIP] * prefixes)
    elif name in ("GPT2", *_QWENS) and _of_type(splitters, "ByteLevel"):
        for step in _of_type(splitters, "ByteLevel"):
            step["add_prefix_space"] = settings.flag("add_prefix_space")
        if name in _QWENS and not normalizers:
            normalizers = [{"type": "NFC"}]
    elif _wants_tekken_pattern(tokenizer, settings, config) and _of_type(splitters[:1], "Split"):
        splitters[0]["pattern"] = {"Regex": TEKKEN_PATTERN}
    else:
        return
    _install(tokenizer, "normalizer", "normalizers", normalizers)
    _install(tokenizer, "pre_tokenizer", "pretokenizers", splitters)


def _wants_tekken_pattern(tokenizer: Tokenizer, settings: Fields, config: dict[str, Any]) -> bool:
    """Some of Mistral's files were converted with another model's pattern."""
    is_mistral = config.get("model_type") in ("mistral", "ministral")
    is_asked = is_mistral and settings.flag("fix_mistral_regex")
    return is_asked and tokenizer.get_vocab_size(with_added_tokens=False) > 100_000


def _of_type(sequence: list[Step], kind: str) -> list[Step]:
    return [step for step in sequence if step["type"] == kind]


def _install(tokenizer: Tokenizer, part: str, key: str, sequence: list[Step]) -> None:
    """The library reads JSON only as a whole tokenizer, so an empty one carries the part."""
    model = {"type": "BPE", "vocab": {}, "merges": []}
    carrier = {"model": model, part: {"type": "Sequence", key: sequence} if sequence else None}
    setattr(tokenizer, part, getattr(Tokenizer.from_str(json.dumps(carrier)), part))

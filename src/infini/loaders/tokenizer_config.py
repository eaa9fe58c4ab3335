"""Applies to a tokenizer.json what the folder's other files state, as transformers does.

transformers ignores `add_bos_token` and `add_eos_token` beside a tokenizer.json, and
`clean_up_tokenization_spaces` for any BPE.
"""

from typing import Any

from tokenizers import AddedToken, Tokenizer

from infini.core import memory
from infini.loaders.fields import Fields
from infini.loaders.files import ModelFiles
from infini.loaders.tokenizer_classes import DEFAULT_TOKENS, apply_class, choose_class

SETTINGS = "tokenizer_config.json"
_SPECIAL_TOKENS, _ADDED_TOKENS = "special_tokens_map.json", "added_tokens.json"
_DECODER, _EXTRA = "added_tokens_decoder", "extra_special_tokens"
_ADDITIONAL = "additional_special_tokens"
"""The older name of `_EXTRA`."""
_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_BYTES_TO_ADD = 400
"""The memory that one character of an added token needs. The library aborts if memory runs out."""

_Token = dict[str, Any]
"""The arguments of an `AddedToken`."""


def read_settings(model: ModelFiles) -> Fields:
    settings = Fields(model, SETTINGS, model.read_json(SETTINGS, required=False))
    settings.unset("fast_tokenizer_files")
    return settings


def configure(tokenizer: Tokenizer, model: ModelFiles, settings: Fields) -> dict[str, str]:
    """Returns the special tokens, by the names that a chat template has for them."""
    config = model.read_json("config.json", required=False)
    kind = choose_class(tokenizer, settings, config)
    apply_class(kind, tokenizer, settings, config)
    tokenizer.encode_special_tokens = settings.flag("split_special_tokens")

    defaults = {"pad_token": (tokenizer.padding or {}).get("pad_token")}
    special = _SpecialTokens(Fields(model, SETTINGS, {**defaults, **DEFAULT_TOKENS.get(kind, {})}))
    special.read(settings)
    present = {
        id: {"content": token.content} | {flag: getattr(token, flag) for flag in _FLAGS}
        for id, token in tokenizer.get_added_tokens_decoder().items()
    }
    if settings.get(_DECODER) is not None:  # It replaces the two older files.
        stated = _numbered_tokens(settings.nested(_DECODER))
    else:
        if not any(map(settings.get, _ROLES)):
            model.warn_if_in_doubt(_SPECIAL_TOKENS, "no special tokens from it")
        special.read(older := _optional(model, _SPECIAL_TOKENS), is_map=True)
        stated = _older_tokens(_optional(model, _ADDED_TOKENS), settings, older) | present

    named = {name: token["content"] for name, token in special.named.items() if token}
    roles = set(named.values())
    known = {token["content"] for token in (*present.values(), *stated.values())}
    tokens = [stated[id] for id in sorted(stated)]
    new = (token for token in special.all() if token["content"] not in known)
    tokens += {repr(token): token for token in new}.values()
    tokens = [token | {"special": True} if token["content"] in roles else token for token in tokens]
    if kind == "Qwen2":
        tokens += [{"content": token["content"], "special": True} for token in special.all()]
    characters = sum(len(token["content"]) for token in tokens)
    memory.require(characters * _BYTES_TO_ADD, "for the tokenizer")
    tokenizer.add_tokens([AddedToken(**token) for token in tokens])
    return named


class _SpecialTokens:
    """Collects the special tokens. Their order decides the ids of those not in the vocabulary."""

    def __init__(self, defaults: Fields) -> None:
        self.named: dict[str, _Token | None] = dict.fromkeys(_ROLES)
        self._extra: list[_Token] | None = None
        self._additional: list[_Token] = []
        self.read(defaults)

    def read(self, file: Fields, is_map: bool = False) -> None:
        def token(fields: Fields, key: str, value: object) -> _Token:
            return _token(fields, key, value) | ({"special": True} if is_map else {})

        def tokens(key: str) -> list[_Token]:
            file.require(isinstance(file.get(key, []), list), key, "a list of tokens")
            return [token(file, key, value) for value in file.get(key, [])]

        for key, value in file.values.items():
            is_token = isinstance(value, str) or (isinstance(value, dict) and "content" in value)
            if key in _ROLES or (key.endswith("_token") and is_token):
                self.named[key] = None if value is None else token(file, key, value)
        if isinstance(file.get(_EXTRA), dict):
            extra = file.nested(_EXTRA)
            self.named |= {key: token(extra, key, value) for key, value in extra.values.items()}
        elif _EXTRA in file.values:
            self._extra = [*(self._extra or ()), *tokens(_EXTRA)]
        if _ADDITIONAL in file.values:
            self._additional = tokens(_ADDITIONAL)
            if not is_map and not file.get(_EXTRA):
                self._extra = self._additional

    def all(self) -> list[_Token]:
        unnamed = self._additional if self._extra is None else self._extra
        return [*filter(None, self.named.values()), *unnamed]


def _token(fields: Fields, key: str, value: object) -> _Token:
    stated = value if isinstance(value, dict) else {"content": value, "special": True}
    flags = {flag: stated[flag] for flag in _FLAGS if stated.get(flag) is not None}
    is_valid = isinstance(stated.get("content"), str) and {*map(type, flags.values())} <= {bool}
    fields.require(is_valid, key, "a token: text, or an object with its content and boolean flags")
    return {"content": stated["content"], **flags}


def _optional(model: ModelFiles, name: str) -> Fields:
    return Fields(model, name, model.read_json(name, required=False))


def _numbered_tokens(decoder: Fields) -> dict[int, _Token]:
    for key in decoder.values:
        decoder.require(key.isdecimal() and len(key) < 10, key, "to be a token's id")
    return {int(key): _token(decoder, key, value) for key, value in decoder.values.items()}


def _older_tokens(ids: Fields, settings: Fields, older: Fields) -> dict[int, _Token]:
    """Returns the added tokens by id, from the older files. Only some ways to name a token make it
    special here, because transformers decides that before it has understood the others."""
    named = [
        _token(older, role, older.get(role))["content"] if older.get(role) else settings.get(role)
        for role in _ROLES
    ]
    for unnamed in (settings.get(_EXTRA) or settings.get(_ADDITIONAL), older.get(_EXTRA)):
        named += unnamed if isinstance(unnamed, list) else []
    special = {content for content in named if isinstance(content, str)}
    tokens = {}
    for content in ids.values:
        flags = {"special": content in special, "normalized": content not in special}
        tokens[ids.size(content, least=0)] = {"content": content, **flags}
    return tokens

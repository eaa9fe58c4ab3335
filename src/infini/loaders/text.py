"""Converts between text and tokens, with the model's tokenizer and chat template."""

import contextlib
import functools
import json
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tokenizers import Tokenizer

from infini.core import memory
from infini.loaders import gguf_bpe, gguf_tokenizer, template, tokenizer_config
from infini.loaders.detokenizer import Detokenizer, Vocabulary
from infini.loaders.files import DEFAULT_TEMPLATE, ModelError, ModelFiles
from infini.loaders.gguf import GgufFile

_TOKENIZER, _TEMPLATE = "tokenizer.json", "chat_template.jinja"
_GGUF_TOKENIZER, _GGUF_TEMPLATE = "tokenizer.ggml", "tokenizer.chat_template"
# The `tokenizers` library aborts when memory runs out, so memory is checked first. These are twice
# the bytes that it needs per character.
_BYTES_TO_READ, _BYTES_TO_ENCODE = 24, 400
_SURROGATE = re.compile("[\ud800-\udfff]")


class Text:
    end_tokens: frozenset[int]
    """The tokenizer's own end tokens. The model's configuration may name others."""

    def __init__(self, model: ModelFiles | GgufFile) -> None:
        self._model = model
        if isinstance(model, GgufFile):
            self._tokenizer = gguf_bpe.read_tokenizer(model)
            self.end_tokens = gguf_tokenizer.end_tokens(model)
        else:
            self._read_folder(model)
        self._vocabulary = Vocabulary(self._tokenizer, self._blaming_tokenizer)

    @property
    def has_chat_template(self) -> bool:
        return bool(self._template[1])

    def vocabulary(self) -> dict[str, int]:
        """Each token's id, added ones included."""
        return dict(self._tokenizer.get_vocab())

    def encode(self, prompt: str, enough: int = sys.maxsize) -> list[int]:
        """Returns the raw prompt's token ids, with the special tokens that the tokenizer adds. If a
        prefix already has more than `enough` tokens, only that prefix's ids may be returned."""
        length = 8 * enough
        while length < len(prompt):
            if len(ids := self.encode(prompt[:length])) > enough:
                return ids
            length *= 4
        return self._encode(prompt, add_special_tokens=True)

    def encode_chats(self, conversations: Sequence[Sequence[Mapping[str, Any]]]) -> list[list[int]]:
        """Returns each conversation's token ids in the chat template, up to the model's answer."""
        lines = [_serialize(index, messages) for index, messages in enumerate(conversations)]
        name, source = self._template
        if not source:
            raise self._model.error(name, "the model has no chat template; give it a raw prompt")
        model = self._model
        tokens = (
            gguf_tokenizer.special_tokens(model) if isinstance(model, GgufFile) else self._named
        )
        variables = {**tokens, "add_generation_prompt": True, "tools": None, "documents": None}
        try:
            chats = template.render(_default(source), variables, lines)
        except template.TemplateError as error:
            place = "" if error.index is None else f" on conversation {error.index}"
            problem = f"the chat template failed ({error}){place}; a raw prompt skips it"
            raise self._model.error(name, problem) from None
        return [self._encode(chat, add_special_tokens=False) for chat in chats]

    def detokenizer(self, prompt_ids: Sequence[int]) -> Detokenizer:
        """Returns a detokenizer for the tokens that follow this prompt."""
        return self._vocabulary.detokenizer(prompt_ids)

    def _read_folder(self, model: ModelFiles) -> None:
        if not model.find(_TOKENIZER) and not model.doubt(_TOKENIZER):
            remedy = "transformers' save_pretrained writes it from a tokenizer's other files"
            raise model.error(_TOKENIZER, f"there is no such file; {remedy}")
        source = model.read_text(_TOKENIZER)
        self._settings = tokenizer_config.read_settings(model)
        memory.require(len(source) * _BYTES_TO_READ, "for the tokenizer")
        with self._blaming_tokenizer("cannot be read"):
            self._tokenizer = tokenizer = Tokenizer.from_str(source)
        with self._blaming_tokenizer("cannot take the settings of the other files"):
            self._named = tokenizer_config.configure(tokenizer, model, self._settings)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        end = tokenizer.token_to_id(self._named.get("eos_token", ""))
        self.end_tokens = frozenset(() if end is None else (end,))

    @functools.cached_property
    def _template(self) -> tuple[str, object]:
        """Where the chat template is, and its source."""
        model = self._model
        if isinstance(model, GgufFile):
            source = model.metadata.get(_GGUF_TEMPLATE, "")
            if not isinstance(source, str):
                raise model.error(_GGUF_TEMPLATE, "needs text; a raw prompt skips it")
            return _GGUF_TEMPLATE, source
        self._settings.unset("sanitize_control_tokens")
        for name in (DEFAULT_TEMPLATE, _TEMPLATE):  # The first wins, as in transformers.
            if model.find(name):
                return name, model.read_text(name)
        if not (source := self._settings.get("chat_template")):
            model.warn_if_in_doubt(_TEMPLATE, "no chat template")
        return tokenizer_config.SETTINGS, source

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        memory.require(len(text) * _BYTES_TO_ENCODE, "to encode the prompt")
        # Python keeps a byte of an argument that it cannot decode as a lone surrogate.
        text = _SURROGATE.sub("\N{REPLACEMENT CHARACTER}", text)
        with self._blaming_tokenizer("cannot encode the prompt"):
            return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    @contextlib.contextmanager
    def _blaming_tokenizer(self, problem: str) -> Iterator[None]:
        try:
            yield
        except (KeyboardInterrupt, SystemExit, MemoryError, ModelError, Warning):
            raise
        except BaseException as error:  # A Rust panic in `tokenizers` is not an `Exception`.
            name = _GGUF_TOKENIZER if isinstance(self._model, GgufFile) else _TOKENIZER
            raise self._model.error(name, f"{problem}: {error}") from None


def _serialize(index: int, messages: object) -> str:
    subject = f"conversation {index} needs to be"
    if not isinstance(messages, list | tuple):
        raise TypeError(f"{subject} a list of messages, got {type(messages).__name__}")
    if not messages:
        raise ValueError(f"{subject} a list of messages, got an empty one")
    for message in messages:
        if not isinstance(message, Mapping):
            raise TypeError(f"{subject} a list of dicts, got a list with {type(message).__name__}")
    try:
        return json.dumps([dict(message) for message in messages])
    except (TypeError, ValueError, RecursionError) as error:
        raise TypeError(f"{subject} made of what JSON can hold: {error}") from None


def _default(templates: object) -> str:
    if isinstance(templates, list):
        entries = (entry for entry in templates if isinstance(entry, dict))
        templates = {str(entry.get("name")): entry.get("template") for entry in entries}
    source = templates.get("default") if isinstance(templates, dict) else templates
    if not isinstance(source, str):
        raise template.TemplateError("it needs to be text, or a list with one named 'default'")
    return source
